"""Generates the C++ struct of a batch type: its constants, its residual and its derivatives."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cunls_ros.backend import codegen
from cunls_ros.backend.trace import apply, flatten, symbols
from cunls_ros.solver.batch_type import BatchType
from cunls_ros.solver.layout import Access


def _square_scalar(value: Any) -> Any:
    """Squares `value`. If it is a quotient by a square root, the root is canceled."""
    match getattr(value, "operation", None):
        case "negate":
            return _square_scalar(value.arguments[0])
        case "select" if any(isinstance(branch, float) for branch in value.arguments[1:]):
            return apply("select", value.arguments[0], *map(_square_scalar, value.arguments[1:]))
        case "multiply":
            for numerator, scale in itertools.permutations(value.arguments):
                if getattr(scale, "operation", None) == "reciprocal" and scale.arguments[0].operation == "sqrt":
                    squared = scale.arguments[0].arguments[0]
                    return numerator * numerator * apply("select", squared < 0, math.nan, 1 / squared)
    return value * value


def _sum_squares(values: Any) -> Any:
    return sum(map(_square_scalar, flatten(values)))


def _generate_type_list(name: str, template: str, rows: Sequence[tuple[int, ...]]) -> str:
    items = ", ".join(f"{template}<{', '.join(str(int(value)) for value in row)}>" for row in rows)
    return f"using {name} = List<{items}>;\n"


@functools.cache
def generate_batch_members(batch_type: BatchType, needs_directional: bool) -> str:
    """The members of the struct. `needs_directional` adds the directional derivative to a row-parallel type."""
    linearization, inputs = batch_type.linearize(), ["x", "row", "shared"]
    value, tangent_size = linearization.value, linearization.dimension
    columns = [
        (index, offset, *column, 3 * batch_type.frames.index(index) if index in batch_type.frames else -1)
        for index, (column, offset) in enumerate(zip(batch_type.columns, batch_type.get_offsets(), strict=True))
    ]
    slots, ambient_size, column = [], 0, 1
    for index, manifold in enumerate(batch_type.free_manifolds):
        lane_slot = batch_type.lane_slots[index] if batch_type.lane_slots else (-1, -1)
        slots.append((index, ambient_size, manifold.ambient_size, column, manifold.dimension, *lane_slot))
        ambient_size, column = ambient_size + manifold.ambient_size, column + manifold.dimension
    square, scale = symbols("square", 1), symbols("scale", 1)
    loss = batch_type.loss(square, scale)
    widths, is_match = batch_type.data_widths, batch_type.is_match
    text = f"using Number = {'double' if batch_type.is_precise else 'Real'};\n" + codegen.generate_constants(
        RESIDUALS=len(value),
        TANGENT_SIZE=tangent_size,
        AMBIENT_SIZE=ambient_size,
        SLOTS=len(slots),
        WIDTH=batch_type.get_width(is_shared=False),
        SHARED=batch_type.get_width(is_shared=True),
        DATA_WIDTH=sum(widths),
        MATCH_WIDTH=widths[0] if is_match else 0,
        MATCH_END=sum(widths[:2]) if is_match else 0,
        POINT_OFFSET=0 if batch_type.point_array is None else batch_type.get_offsets()[batch_type.point_array],
        WHITENING_COLUMN=len(batch_type.shared) if batch_type.whitening else -1,
        LINK_COLUMN=len(batch_type.columns) - 1 if batch_type.is_linked else -1,
        IS_SAMPLED=batch_type.is_sampled,
        IS_COLUMN_PARALLEL=batch_type.is_column_parallel,
        IS_LINKED=batch_type.is_linked,
        HAS_GATHER=bool({Access.ROW_CONSTANT, Access.EITHER} & set(batch_type.access)),
        IS_IN_LANES=bool(batch_type.lane_slots),
        HAS_LOSS=loss[0] is not square[0],
    )
    text += _generate_type_list("Columns", "Column", columns) + _generate_type_list("StateSlots", "StateSlot", slots)
    text += codegen.generate_function("compute_loss", ["square", "scale"], {"out": loss})
    if not batch_type.is_column_parallel:
        text += codegen.generate_function(
            "linearize", inputs, {"out": flatten([value, linearization.compute_columns()])}
        )
    if batch_type.is_column_parallel or needs_directional:
        derivative = linearization.differentiate(symbols("direction", tangent_size))
        text += codegen.generate_function("compute_directional", [*inputs, "direction"], {"out": value + derivative})
    if batch_type.is_sampled:
        # A nonzero Jacobian has a nonzero derivative along a generic direction. A single residual needs two directions.
        directions = (
            np.cos(np.outer((1.1, 2.7)[: 1 + (len(value) == 1)], np.arange(1, tangent_size + 1))) / tangent_size
        )
        jacobian_norm_sq = _sum_squares([linearization.differentiate(direction) for direction in directions.tolist()])
        for name, outputs in (
            ("compute_square", [_sum_squares(value)]),
            ("evaluate_with_jacobian_norm", [_sum_squares(value), jacobian_norm_sq]),
        ):
            text += codegen.generate_function(name, inputs, {"out": outputs}, inline=not batch_type.is_column_parallel)
    return text
