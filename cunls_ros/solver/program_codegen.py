"""Generates the C++ source of a program's kernel."""

import functools

import numpy as np

from cunls_ros.backend import codegen
from cunls_ros.backend.trace import Scalar, flatten, symbols
from cunls_ros.geometry import SE3
from cunls_ros.solver import determinacy, interface, significance, step_control
from cunls_ros.solver.batch_codegen import generate_batch_members
from cunls_ros.solver.batch_type import BatchType
from cunls_ros.solver.gnc import GNC_LOSSES, generate_gnc_source
from cunls_ros.solver.program import MAX_LANE_SAMPLE, MAX_TEAM_SAMPLE, Program
from cunls_ros.solver.tracing import TracedManifold, expand_state

_MIN_BUFFER_SIZE = 2048  # float64 values of shared memory for the Jacobians of column-parallel rows
_MAX_DOUBLE_LANES = 8


def _generate_retraction(name: str, manifolds: tuple[TracedManifold, ...]) -> str:
    updated: list[Scalar] = []
    tangent_offset = 0
    for manifold in manifolds:
        updated += manifold.advance(
            symbols("x", manifold.ambient_size, len(updated)), symbols("step", manifold.dimension, tangent_offset)
        )
        tangent_offset += manifold.dimension
    return codegen.generate_function(name, ["x", "step"], {"out": updated})


def _generate_origin_conversions(frames: int) -> str:
    """Generates the conversions of a pose a_T_b to and from the local origins of b and, with two frames, of a."""
    pose, origins = expand_state(SE3, symbols("x", SE3.ambient_size)), np.array(symbols("origins", 6), object)
    translation = np.zeros((4, 4), object)
    translation[:3, 3] = pose[:3, :3] @ origins[:3] - (origins[3:] if frames == 2 else 0)
    conversions = {"to_local": pose + translation, "to_world": pose - translation}
    return "".join(
        codegen.generate_function(name, ["x", "origins"], {"out": flatten(T[:3])}) for name, T in conversions.items()
    )


def _get_rows(batch_type: BatchType, row_count: int) -> list[Scalar]:
    """The symbols of the data of consecutive rows in the arrays `rows` and `shared`."""
    width = batch_type.get_width(is_shared=False)
    return flatten(
        [batch_type.get_symbols("rows", index * width)[: len(batch_type.shared)] for index in range(row_count)]
    )


def _get_sample_capacity(program: Program) -> int:
    if program.closed_form:
        return len(program.closed_form.sizes) // len(program.batch_types[0][0].shared)
    return MAX_LANE_SAMPLE if program.lane_states else MAX_TEAM_SAMPLE


def _generate_declarations(program: Program) -> str:
    variant = program.variant
    batch_types = [batch_type for batch_type, _ in program.batch_types]
    closed_form = program.closed_form
    sampled = [batch_type for batch_type in batch_types if batch_type.is_sampled]
    lane_ambient_size = sum(manifold.ambient_size for manifold in program.lane_states)
    tables = [
        len(batch_type.residual.outputs) * (batch_type.tangent_size + _MAX_DOUBLE_LANES) for batch_type in batch_types
    ]
    text = f'#include "solver/description.h"\nusing Real = {"double" if program.is_double else "float"};\n'
    text += f"#define CLOSED_FORM {int(bool(closed_form))}\n#define HAS_AMBIGUITY {int(bool(program.ambiguity))}\n"
    text += f"#define CHECKED_DIMENSION {program.checked_dimension}\n" + interface.generate_declarations(
        program.arguments_type
    )
    text += codegen.generate_constants(
        MAX_D=program.capacity[0],
        MAX_AMBIENT_SIZE=program.capacity[1],
        FIXED_LAYOUT=bool(program.fixed_sizes),
        LANE_DIMENSION=sum(manifold.dimension for manifold in program.lane_states),
        LANE_AMBIENT_SIZE=lane_ambient_size,
        MAX_SAMPLE=_get_sample_capacity(program),
        SOLUTIONS=len(closed_form.outputs) // lane_ambient_size if closed_form else 1,
        MAX_SAMPLED_WIDTH=max((batch_type.get_width(is_shared=False) for batch_type in sampled), default=0),
        BUFFER_SIZE=max(_MIN_BUFFER_SIZE, *tables),
        MAX_FACTOR_TANGENT_SIZE=max(batch_type.tangent_size for batch_type in batch_types),
        SHARED_CELLS=sum(batch_type.get_width(is_shared=True) * count for batch_type, count in program.batch_types),
        HAS_ALWAYS_ON=not all(batch_type.is_sampled for batch_type in batch_types),
        IS_CENTERED=bool(batch_types[0].frames),
        HAS_MATCHES=any(batch_type.is_match for batch_type in sampled),
        ONLY_MATCHES=all(batch_type.is_match for batch_type in sampled),
        AMBIGUOUS_STATE_COUNT=len(program.ambiguity.outputs) // program.capacity[1] if program.ambiguity else 0,
        IS_STRICT=program.is_strict,
        HAS_POINTS=program.angle_count == 3 and all(batch_type.point_array is not None for batch_type in batch_types),
        IS_DAMPED=variant.is_damped,
    )
    if closed_form and program.has_copies and not (program.is_double or program.is_strict):
        text += "#define LAUNCH_BOUNDS THREADS, 2\n"  # two problems at a time on each multiprocessor
    return text


def _generate_type_list(name: str, members: list[str]) -> str:
    """Generates the structs name0, name1, ... and the list of them."""
    structs = "".join(f"struct {name}{index} {{\n{each}}};\n" for index, each in enumerate(members))
    return structs + f"using {name}s = List<{', '.join(f'{name}{index}' for index in range(len(members)))}>;\n"


def _generate_batch_types(program: Program) -> str:
    needs_directional = program.variant.skeleton == "ransac" and not program.lane_states
    members, first = [], 0
    for batch_type, count in program.batch_types:
        members.append(
            codegen.generate_constants(FIRST_TERM=first, END_TERM=first + count)
            + generate_batch_members(batch_type, needs_directional)
        )
        first += count
    return _generate_type_list("BatchType", members)


def _generate_state_groups(program: Program) -> str:
    members = [
        codegen.generate_constants(INDEX=index, AMBIENT_SIZE=manifold.ambient_size, DIMENSION=manifold.dimension)
        + codegen.generate_function(
            "normalize", ["x"], {"out": manifold.normalize(symbols("x", manifold.ambient_size))}
        )
        + _generate_retraction("advance", (manifold,))
        for index, manifold in enumerate(program.state_groups)
    ]
    return _generate_type_list("StateGroup", members)


def _generate_minimal_solvers(program: Program) -> str:
    text, sampled = "", [batch_type for batch_type, _ in program.batch_types if batch_type.is_sampled]
    if program.closed_form:
        states = program.closed_form(_get_rows(sampled[0], _get_sample_capacity(program)))
        text += codegen.generate_function("solve_closed_form", ["rows", "shared"], {"out": states})
    if program.ambiguity:
        row_count = (len(program.ambiguity.sizes) - 1) // len(sampled[0].shared)
        states = program.ambiguity(symbols("x", program.capacity[1]), _get_rows(sampled[0], row_count))
        text += codegen.generate_constants(AMBIGUITY_SIZE=row_count)
        text += codegen.generate_function("solve_ambiguity", ["x", "rows", "shared"], {"out": states})
    return text


@functools.cache
def generate_kernel_source(program: Program) -> str:
    variant = program.variant
    text = (
        _generate_declarations(program)
        + generate_gnc_source(GNC_LOSSES[variant.gnc_loss])
        + step_control.generate_source(program.is_double)
        + _generate_batch_types(program)
        + _generate_state_groups(program)
        + _generate_origin_conversions(len(program.batch_types[0][0].frames))
        + _generate_minimal_solvers(program)
        + significance.generate_source()
        + determinacy.generate_source(program.checked_dimension, program.angle_count, program.is_strict)
    )
    if variant.skeleton == "ransac":
        text += _generate_retraction("advance_lane_states", program.lane_states)
        text += f'#include "solver/{"lane" if program.lane_states else "team"}_search.h"\n'
    return text + (
        variant.generate_skeleton(program) if variant.generate_skeleton else f'#include "solver/{variant.skeleton}.h"\n'
    )
