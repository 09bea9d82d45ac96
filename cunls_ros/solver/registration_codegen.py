"""Generates the C++ of the weighted global solver that kernels/registration runs."""

from typing import Any

import numpy as np

from cunls_ros.backend import codegen
from cunls_ros.backend.autodiff import differentiate_along, substitute
from cunls_ros.backend.trace import Scalar, flatten, get_identity, symbols
from cunls_ros.geometry import SO3
from cunls_ros.geometry.linearize import symmetrize
from cunls_ros.solver import registration_forms as forms
from cunls_ros.solver.batch_type import BatchType
from cunls_ros.solver.program import Program

START_COUNT = 32
MAX_SUBSET_SIZE = 1024  # the maximum number of rows per batch in the search
PRUNING_BYTES = MAX_SUBSET_SIZE * (MAX_SUBSET_SIZE // 8 + 2 * 6 * 8)  # Graph in kernels/registration/clique.h


def _make_symbol_array(name: str, *shape: int) -> Any:
    return np.array(symbols(name, int(np.prod(shape))), object).reshape(shape)


def _generate_moments(index: int, batch_type: BatchType, ambient_size: int) -> str:
    """Generates a row's distinct moment terms, and the function that adds their sums to the moment matrix."""
    residual, x = batch_type.linearize().value, symbols("x", ambient_size)
    columns = [differentiate_along(residual, x, axis) for axis in np.eye(ambient_size).tolist()]
    affine = np.array([*columns, substitute(residual, x, [0.0] * ambient_size)], object)
    entries = flatten(affine @ affine.T)
    distinct = {get_identity(entry): entry for entry in entries if get_identity(entry) != get_identity(0.0)}
    sums = dict(zip(distinct, symbols("sums", len(distinct)), strict=True))
    added: list[Scalar] = flatten(
        _make_symbol_array("moments", len(entries)) + [sums.get(get_identity(e), 0.0) for e in entries]
    )
    return (
        f"template <> struct Moments<BatchType{index}> {{\n"
        + codegen.generate_constants(TERMS=len(distinct))
        + codegen.generate_function("compute_terms", ["row", "shared"], {"out": list(distinct.values())})
        + codegen.generate_function("add", ["moments", "sums"], {"out": added})
        + "};\n"
    )


def _generate_model(rows: int, has_closed_form: bool, ridge: float) -> str:
    """Generates the stages of the weighted solve, for a model with this many rows."""
    moments = symmetrize(_make_symbol_array("moments", 4 * rows + 1, 4 * rows + 1))
    rotation = _make_symbol_array("rotation", 3, 3)
    reduced, translation_map = forms.eliminate_translation(moments, ridge)
    form = symmetrize(_make_symbol_array("form", *reduced.shape))
    # The scale of the cost. A shape's points and its pixels may have very different units.
    size = np.trace(reduced) if rows == 3 else reduced[-1, -1]
    members = codegen.generate_constants(LINEAR=3 * rows, FORM=reduced.size, MOMENTS=moments.size)
    members += codegen.generate_function(
        "eliminate_translation", ["moments"], {"out": flatten([symmetrize(reduced) / size, size])}
    )
    linear = _make_symbol_array("linear", rows, 3)
    model = np.column_stack([linear, translation_map @ forms.append_one(linear)])
    outputs = {"model": flatten(model), "cost": flatten(forms.evaluate_form(moments, model))}
    members += codegen.generate_function("recover_translation", ["moments", "linear"], outputs)
    if has_closed_form:
        return members + codegen.generate_function("solve", ["form"], {"out": flatten(forms.solve_horn(form))})
    step, result = forms.compute_newton_step(form, rotation), forms.compute_linear_part(form, SO3.normalize(rotation))
    functions = {
        "get_start": (["index"], forms.get_spiral_rotation(symbols("index", 1)[0], START_COUNT)),
        "take_newton_step": (["form", "rotation"], [SO3.advance(rotation, step), step @ step]),
        "match_pixel_variance": (["form", "linear"], forms.match_pixel_variance(form, linear)),
        "evaluate_rotation": (["form", "rotation"], [result, forms.evaluate_form(form, result)]),
    }
    return members + "".join(
        codegen.generate_function(name, inputs, {"out": flatten(values)})
        for name, (inputs, values) in functions.items()
    )


def generate_registration_skeleton(program: Program) -> str:
    batch_types, ambient_size = [batch_type for batch_type, _ in program.batch_types], program.capacity[1]
    is_point_to_point = len(batch_types) == 1 and len(batch_types[0].residual.outputs) == 3
    model = _generate_model(ambient_size // 4, is_point_to_point, 1e-13 if program.is_double else 1e-7)
    return (
        codegen.generate_constants(
            START_COUNT=START_COUNT, MAX_SUBSET_SIZE=MAX_SUBSET_SIZE, PRUNING_BYTES=PRUNING_BYTES
        )
        + "template <class BatchType> struct Moments;\n"
        + "".join(_generate_moments(index, batch_type, ambient_size) for index, batch_type in enumerate(batch_types))
        + f"struct Model {{\n{model}}};\n"
        + f'#include "registration/{"clique" if is_point_to_point else "restarts"}.h"\n'
        + '#include "registration/search.h"\n'
    )
