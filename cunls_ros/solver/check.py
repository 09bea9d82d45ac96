"""Compares a batch's exact Jacobian with a numeric one, in float64."""

import math
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.backend.arrays import to_host
from cunls_ros.backend.autodiff import evaluate
from cunls_ros.backend.trace import flatten, sort_topologically, symbols
from cunls_ros.factors.base import Batch, GenericBatch
from cunls_ros.solver.jacobians import DIFFERENCES, Differences, Linearization
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.tracing import trace_manifold

_MAX_CHUNK_VALUES = 10**7


class JacobianCheck(NamedTuple):
    """Residuals are (rows, m) and Jacobians (rows, m, the states' tangents in order)."""

    ok: bool
    max_error: float  # relative to the row's largest entry; infinite if only one of the Jacobians is finite
    residuals: Any
    analytic: Any
    numeric: Any

    def __bool__(self) -> bool:
        return self.ok


def check_jacobians(
    batch: Batch | GenericBatch, *states: Any, tolerance: float = 1e-5, method: str = "central", step: float = 1e-6
) -> JacobianCheck:
    """Takes a batch and its states as `Problem.add` does. Rows whose residual is not finite are skipped."""
    if method not in DIFFERENCES:
        raise ValueError(f"method must be one of {', '.join(DIFFERENCES)}, got {method!r}")
    if not step > 0:
        raise ValueError(f"step must be positive, got {step}")
    term = Problem().add(batch, *states)
    manifolds = [trace_manifold(manifold) for manifold in term.factor.manifolds]
    columns = []
    for selection, manifold in zip(term.selections, manifolds, strict=True):
        values = to_host(selection.states.array, "states").reshape(len(selection.states), -1)[
            :, : manifold.ambient_size
        ]
        columns.append(values if selection.index is None else values[np.atleast_1d(selection.index)])
    columns += [
        to_host(a, "data").reshape(-1, math.prod(s)) for a, s in zip(term.batch.arrays, term.batch.shapes, strict=True)
    ]
    (rows,) = np.broadcast_shapes(*(column.shape[:1] for column in columns))

    inputs = [symbols(f"column{k}", column.shape[1]) for k, column in enumerate(columns)]
    exact, approximate = (
        Linearization(
            lambda values: term.trace(*values, *inputs[len(manifolds) :]),
            inputs[: len(manifolds)],
            manifolds,
            differences,
        )
        for differences in (None, Differences(method, step))
    )
    direction = symbols("direction", exact.dimension)
    outputs = exact.value + exact.differentiate(direction) + approximate.differentiate(direction)
    table = np.hstack([np.broadcast_to(column, (rows, column.shape[1])) for column in columns]).astype(np.float64)
    result = np.empty((rows, len(outputs), exact.dimension))
    chunk = max(1, _MAX_CHUNK_VALUES // (len(sort_topologically(outputs)) * exact.dimension + 1))
    for first in range(0, rows, chunk):
        values = [*table[first : first + chunk].T[:, :, None], *np.eye(exact.dimension)]
        for k, output in enumerate(evaluate(outputs, flatten([inputs, direction]), values)):
            result[first : first + chunk, k] = output
    residuals, analytic, numeric = np.split(result, 3, axis=1)
    residuals = residuals[:, :, 0]
    is_usable = np.isfinite(residuals).all(axis=1)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(numeric[is_usable]).max(axis=(1, 2), keepdims=True), 1e-3)
        errors = np.nan_to_num(np.abs(analytic - numeric)[is_usable] / scale, nan=np.inf, posinf=np.inf)
    max_error = float(errors.max()) if is_usable.any() else math.inf
    return JacobianCheck(max_error <= tolerance, max_error, residuals, analytic, numeric)
