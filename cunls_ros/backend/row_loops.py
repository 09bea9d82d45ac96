"""Compiles a Python function of one row into a float64 CPU loop, where NumPy's overhead dominates."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cunls_ros.backend import codegen
from cunls_ros.backend.devices import CPU
from cunls_ros.backend.trace import flatten, reshape_scalars, symbols

type Shape = tuple[int, ...]


class Arguments(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("rows", ctypes.c_int64))


def _make_symbols(name: str, shapes: tuple[Shape, ...]) -> list[Any]:
    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
    return [
        reshape_scalars(symbols(name, math.prod(s), end - math.prod(s)), s) for s, end in zip(shapes, ends, strict=True)
    ]


def _generate_widths(name: str, shapes: Sequence[Shape]) -> str:
    return f"constexpr int {name}[] = {{{''.join(f'{math.prod(shape)}, ' for shape in shapes)}0}};\n"


class _Loop:
    """A compiled loop. Its buffer holds the shared values, then each input array, then each output array."""

    def __init__(self, function: Callable[..., Any], shared: tuple[Shape, ...], rows: tuple[Shape, ...]) -> None:
        results = function(*_make_symbols("shared", shared), *_make_symbols("row", rows))
        self._has_single_result = not isinstance(results, tuple)
        shapes = [np.shape(result) for result in ([results] if self._has_single_result else results)]
        outputs = flatten(results)
        ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
        self._results, self._width = list(zip([0, *ends], ends, shapes, strict=False)), len(outputs)
        sizes = {"SHARED": sum(map(math.prod, shared)), "INPUTS": sum(map(math.prod, rows)), "OUTPUTS": len(outputs)}
        self.source = (
            codegen.generate_structures(Arguments)
            + codegen.generate_constants(**sizes)
            + _generate_widths("INPUT_WIDTHS", rows)
            + _generate_widths("OUTPUT_WIDTHS", shapes)
            + codegen.generate_function("evaluate", ["shared", "row"], {"result": outputs})
            + '#include "cpu/rows.h"\n'
        )
        self._kernel = CPU.load_kernel(self.source)

    def __call__(self, arrays: list[Any], count: int) -> Any:
        output_buffer = np.empty(count * self._width)
        values = np.concatenate([*arrays, output_buffer], axis=None, dtype=np.float64)
        arguments = Arguments(values.__array_interface__["data"][0], count)
        self._kernel.launch(ctypes.addressof(arguments))
        outputs = values[len(values) - len(output_buffer) :]
        results = [outputs[a * count : b * count].reshape(count, *shape) for a, b, shape in self._results]
        return results[0] if self._has_single_result else tuple(results)


def rowwise(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Applies `function` to each row of its arrays; the first `shared` arguments are common to all rows.

    It returns an array or a tuple of arrays, and so does the result, with the rows first. The function is traced once
    for each set of shapes, so whatever changes between calls must be an argument.
    """
    build = functools.cache(functools.partial(_Loop, function))

    @functools.wraps(function)
    def apply_to_rows(*arguments: Any) -> Any:
        arrays = list(map(np.asarray, arguments))
        shapes = [array.shape for array in arrays]
        if len(counts := {shape[0] for shape in shapes[shared:]}) > 1:
            raise ValueError(f"the arrays must have the same number of rows, got {sorted(counts)}")
        return build(tuple(shapes[:shared]), tuple([shape[1:] for shape in shapes[shared:]]))(arrays, *counts)

    return apply_to_rows
