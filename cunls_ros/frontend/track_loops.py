"""Compiles traced functions into host loops over the track table.

A `KernelGroup` call runs one function on a float64 table. The tracks are float32 structures that the GPU also accesses,
and a frame has time for only a few calls, so a call here runs a whole stage: a sequence of steps.
"""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from cunls_ros.backend import CPU, Buffer, codegen
from cunls_ros.backend.records import Record
from cunls_ros.frontend.structures import declare_fields
from cunls_ros.frontend.tracing import Number, TracedFunction, generate_traced_function, get_parameter_types
from cunls_ros.frontend.tracks import TrackState, TrackStructure, generate_track_declarations

_MAX_RECORDS = 8
_UNLIMITED_SAMPLE_SIZE = 2**30


class Arguments(ctypes.Structure):
    _fields_ = (
        *declare_fields(ctypes.c_int, "stage slot_count"),
        *declare_fields(ctypes.c_void_p, "tracks context"),
        ("records", ctypes.c_void_p * _MAX_RECORDS),
    )


class Step(NamedTuple):
    statement: str  # C++
    functions: tuple[TracedFunction, ...]  # that the statement calls


def _get_output_type(function: TracedFunction) -> Any:
    return next(iter(get_parameter_types(function).values()))


def _format_argument(argument: Any) -> str:
    if isinstance(argument, set):
        return str(sum(1 << state for state in argument))
    return str(argument.__name__ if callable(argument) else argument)


def call_loop(name: str, *arguments: Any) -> Step:
    """Calls a C++ loop. An argument is a traced function, a record type, a set of track states or an integer."""
    functions = tuple(each for each in arguments if callable(each) and not isinstance(each, type))
    return Step(f"{name}({', '.join(['arguments', *map(_format_argument, arguments)])});", functions)


def update_record(function: TracedFunction) -> Step:
    """Calls `function` once. It assigns fields of its first parameter."""
    return Step(f"{function.__name__}({_get_output_type(function).__name__});", (function,))


def update_tracks(function: TracedFunction, states: set[TrackState]) -> Step:
    """Calls `function` for each track in `states`. It assigns fields of its first parameter, the track."""
    return call_loop("update_tracks", states, function)


def sum_over_tracks(
    function: TracedFunction, states: set[TrackState], sample_size: int = _UNLIMITED_SAMPLE_SIZE
) -> Step:
    """`function` assigns all fields of its first parameter, which receives their sums over a sample of tracks."""
    output_type = _get_output_type(function)
    return call_loop(f"sum_over_tracks<{len(output_type.default)}>", states, sample_size, function, output_type)


def min_over_tracks(function: TracedFunction, states: set[TrackState]) -> Step:
    """`function` assigns the only field of its first parameter, which receives the minimum, or infinity."""
    return call_loop("min_over_tracks", states, function, _get_output_type(function))


def repeat_steps(count: int, *steps: Step) -> Step:
    body = " ".join(step.statement for step in steps)
    functions = tuple(function for step in steps for function in step.functions)
    return Step(f"NO_UNROLL for (int iteration = 0; iteration < {count}; ++iteration) {{ {body} }}", functions)


def _generate_closure(function: TracedFunction, record_types: Collection[type[Record]]) -> str:
    """A lambda that binds the parameters in `record_types`. The loop passes the others, and then the result."""
    parameters, arguments = [], []
    for name, annotation in get_parameter_types(function).items():
        if annotation in record_types:
            arguments.append(annotation.__name__)
        else:
            parameters.append(f"double {name}" if annotation == Number else f"auto {name}")
            arguments.append(f"&{name}" if annotation == Number else name)
    return (
        f"const auto {function.__name__} = [&]({', '.join([*parameters, 'auto* result'])}) INLINED "
        f"{{ traced::{function.__name__}({', '.join(arguments)}, result); }};\n"
    )


def generate_source(
    stages: Mapping[Any, Sequence[Step]], record_types: Collection[type[Record]], declarations: str = ""
) -> str:
    """The source of a `TrackKernel`. `declarations` is C++ that defines additional loops for `call_loop`."""
    functions = dict.fromkeys(function for steps in stages.values() for step in steps for function in step.functions)
    return "".join(
        [
            generate_track_declarations(),
            codegen.generate_structures(Arguments),
            '#include "tracker/track_loops.h"\n',
            declarations,
            *map(generate_traced_function, functions),
            "FUNCTION void run(const Arguments& arguments, Scratch&, int, int) {\n",
            *(
                f"double* const {name} = static_cast<double*>(arguments.records[{index}]);\n"
                for index, name in enumerate(sorted(record_type.__name__ for record_type in record_types))
            ),
            *(_generate_closure(function, record_types) for function in functions),
            *(
                f"if (arguments.stage == {stage:d}) {{ {' '.join(step.statement for step in steps)} }}\n"
                for stage, steps in stages.items()
            ),
            "}\n",
        ]
    )


class TrackKernel:
    """A compiled `generate_source` result, bound to a track table and to one record for each of its `record_types`."""

    def __init__(
        self, source: str, tracks: Buffer, records: Collection[Record], context: ctypes.Structure | None = None
    ) -> None:
        """`context` holds the data of the additional loops."""
        self._buffers = tracks, records, context  # keeps the addresses valid
        self._arguments = Arguments(
            slot_count=tracks.array.nbytes // ctypes.sizeof(TrackStructure),
            tracks=tracks.address,
            context=None if context is None else ctypes.addressof(context),
            records=tuple(record.address for record in sorted(records, key=lambda record: type(record).__name__)),
        )
        self._address, self._launch = ctypes.addressof(self._arguments), CPU.load_kernel(source).launch

    def run_stage(self, stage: IntEnum) -> None:
        self._arguments.stage = stage
        self._launch(self._address)
