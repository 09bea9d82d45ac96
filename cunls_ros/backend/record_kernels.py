"""Compiles Python functions that read and assign fields of records and tables, where NumPy's overhead dominates."""

import ctypes
import functools
import inspect
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from cunls_ros.backend import codegen
from cunls_ros.backend.cache import disk_cached
from cunls_ros.backend.cpu import CpuKernel
from cunls_ros.backend.devices import CPU
from cunls_ros.backend.records import Record, Table
from cunls_ros.backend.trace import Scalar, flatten, get_identity, sort_topologically, symbols

_MAX_RECORDS = 6
_get_address = operator.attrgetter("address")


class Arguments(ctypes.Structure):
    _fields_ = (
        ("step", ctypes.c_int),
        ("rows", ctypes.c_int),
        ("stride", ctypes.c_int),
        *((f"block{index}", ctypes.c_void_p) for index in range(_MAX_RECORDS)),
    )


class _ScalarFields:
    """The scalar fields of a traced record. Flags are returned as conditions."""

    def __init__(self, record: Record) -> None:
        self._values, self._flags = record.values, {each.first for each in record.fields.values() if each.is_flag}

    def __getitem__(self, index: int) -> Any:
        return flatten(self._values[index])[0] > 0 if index in self._flags else self._values[index]


def trace_record[R: Record](record_type: type[R], name: str) -> R:
    """A record, or one row of a table, whose values are the inputs name[0], name[1], ... of a generated function."""
    record = object.__new__(record_type)
    record.values, record.views = np.array(symbols(name, len(record_type.default)), object), {}
    for each in record_type.fields.values():
        record.values[each.span][each.constant] = each.default[each.constant].tolist()
    record.numbers = _ScalarFields(record)
    return record


class _Write(NamedTuple):
    block: int
    offset: int
    value: Scalar


def _generate_array(name: str, numbers: list[int]) -> str:
    return f"static constexpr short {name}[] = {{{''.join(f'{each}, ' for each in numbers)}-1}};\n"


def _generate_step(number: int, function: Callable[..., None], loop: str, settings: tuple[Any, ...]) -> str:
    function = functools.partial(function, *settings)
    record_types = [
        parameter.annotation for parameter in inspect.signature(function, eval_str=True).parameters.values()
    ]
    names = [f"block{index}" for index in range(_MAX_RECORDS)]
    records = [trace_record(record_type, name) for record_type, name in zip(record_types, names, strict=False)]
    before = [flatten(record.values) for record in records]
    function(*records)
    writes = [
        _Write(block, index, value)
        for block, record in enumerate(records)
        for index, value in enumerate(flatten(record.values))
        if get_identity(value) != get_identity(before[block][index])
    ]
    used_nodes = {node.serial for node in sort_topologically(write.value for write in writes)}
    return (
        f"template <> struct Step<{number}> {{\nstatic constexpr Loop LOOP = {loop};\n"
        + codegen.generate_constants(
            WIDTH=len(before[0]), OUTPUTS=len(writes), TABLE_OUTPUTS=sum(write.block == 0 for write in writes)
        )
        + _generate_array("READ", [index for index, value in enumerate(before[0]) if get_identity(value) in used_nodes])
        + _generate_array("BLOCK", [write.block for write in writes])
        + _generate_array("INDEX", [write.offset for write in writes])
        + codegen.generate_function("evaluate", names, {"result": [write.value for write in writes]})
        + "};\n"
    )


@disk_cached
def _generate_source(steps: list[Any]) -> str:
    header = (
        codegen.generate_structures(Arguments)
        + codegen.generate_constants(STEPS=len(steps))
        + '#include "cpu/record_kernels.h"\n'
    )
    return header + "".join(_generate_step(number, *each) for number, each in enumerate(steps))


class KernelGroup:
    """Functions that compile as one build. Each parameter is annotated with its `Record`; a `Table` comes first.

    A function is traced once, so whatever changes between calls must be a field.
    """

    def __init__(self, *settings: Any) -> None:
        """`settings` are passed to each function before its records, and are compile-time constants."""
        self._settings, self._kernel = settings, cast(CpuKernel, None)
        self._steps: list[Any] = []

    def build(self) -> CpuKernel:
        """Compiles the group. The first call of any of its functions does this too."""
        self._kernel = self._kernel or cast(CpuKernel, CPU.load_kernel(_generate_source(self._steps)))
        return self._kernel

    def _add[**P](self, function: Callable[P, None], loop: str) -> Callable[P, None]:
        number, blocks = len(self._steps), len(inspect.signature(function).parameters) - len(self._settings)
        self._steps.append((function, loop, self._settings))
        pack = struct.Struct(f"3i{blocks}P{8 * (_MAX_RECORDS - blocks)}x").pack  # much faster than Arguments(...)

        @functools.wraps(function)
        def step(first: Table, *others: Record) -> None:
            arguments = pack(number, first.used, first.rows, first.address, *map(_get_address, others))
            (self._kernel or self.build()).run(arguments, 1, 1)

        return cast(Callable[P, None], step)

    def once[**P](self, function: Callable[P, None]) -> Callable[P, None]:
        return self._add(function, "ONCE")

    def for_each_row[**P](self, function: Callable[P, None]) -> Callable[P, None]:
        """Runs in SIMD lanes, padding rows included. A record field that it assigns receives the sum over the rows."""
        return self._add(function, "EACH_ROW")

    def sequential[**P](self, function: Callable[P, None]) -> Callable[P, None]:
        """Runs on a table's rows in order. Each call sees the records as the previous call left them."""
        return self._add(function, "SEQUENTIAL")
