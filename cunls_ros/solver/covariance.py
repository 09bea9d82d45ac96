"""The covariance of a solution, from the factored system in the kernel's result record."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cunls_ros.backend import rowwise
from cunls_ros.geometry import Manifold
from cunls_ros.solver.determinacy import MIN_REMAINING_INFORMATION
from cunls_ros.solver.interface import LAST_SUCCESS, MAX_RECORDED_COSTS, Header
from cunls_ros.solver.noise import Noise, compute_variance_bound
from cunls_ros.solver.state_map import StateMap
from cunls_ros.solver.tracing import expand_state

_SKEW = np.cross(np.eye(3)[:, None], np.eye(3)).transpose(0, 2, 1).reshape(3, 9)


@functools.cache
def _get_lower_indices(dimension: int) -> tuple[Any, Any, Any]:
    rows, columns = np.tril_indices(dimension, -1)
    return rows, columns, (rows + 1) * (rows + 2) // 2 + columns + 1


def _compute_root(records: Any, first: int, states: StateMap, variance: Any, is_centered: bool) -> Any:
    """The square roots of the covariances of the solutions that start at this offset of the records."""
    dimension, first = states.dimension, first + states.ambient_size
    inverse = records[:, first + (dimension + 1) * (dimension + 2) // 2 :][:, :dimension]
    rows, columns, entries = _get_lower_indices(dimension)
    lower = np.tile(np.eye(dimension), (len(records), 1, 1))
    lower[:, rows, columns] = np.nan_to_num(records[:, first + entries] * inverse[:, rows])
    lower[records[:, Header.TERMINATION] > LAST_SUCCESS] = np.eye(dimension)
    root = np.linalg.inv(lower) * np.sqrt(inverse * variance[:, None])[:, None]
    if is_centered:  # a rotation about the local origin is a rotation and a translation about the true origin
        root[:, 3:] += (records[:, Header.ORIGIN_X : Header.ORIGIN_X + 3] @ _SKEW).reshape(-1, 3, 3) @ root[:, :3]
    return root


def _remove_high_leverage(records: Any, states: StateMap, root: Any) -> Any:
    """The square roots of the covariances that the other rows give."""
    rows, columns = np.tril_indices(states.sampled_dimension)
    remaining = np.tile(np.eye(states.dimension), (len(records), 1, 1))
    remaining[:, rows, columns] = records[:, -MAX_RECORDED_COSTS - len(rows) : -MAX_RECORDED_COSTS]
    values, vectors = np.linalg.eigh(np.nan_to_num(remaining))
    return root @ vectors / np.sqrt(np.maximum(values, MIN_REMAINING_INFORMATION))[:, None]


@functools.cache
def _compile_offset(manifold: Manifold) -> Callable[..., Any]:
    """Compiles local(x, retract(other, step)) for rows of ambient coordinates."""
    return rowwise(
        lambda x, other, step: manifold.local(
            expand_state(manifold, x), manifold.retract(expand_state(manifold, other), step)
        )
    )


def _compute_alternative_moments(records: Any, states: StateMap, variance: Any, root: Any, is_centered: bool) -> Any:
    """The second moment of the alternative solution about the returned one; zero if they are the same minimum."""
    dimension, ambient_size, first = states.dimension, states.ambient_size, len(Header)
    second = first + ambient_size + dimension + (dimension + 1) * (dimension + 2) // 2
    other_root = _compute_root(records, second, states, variance, is_centered).swapaxes(1, 2)
    steps = np.concatenate([np.zeros_like(other_root[:, :1]), other_root, -other_root], axis=1)
    x, other = (records[:, offset : offset + ambient_size].repeat(steps.shape[1], axis=0) for offset in (first, second))
    offsets = _compile_offset(states.manifolds[0])(x, other, steps.reshape(-1, dimension)).reshape(steps.shape)
    mean, deviations = offsets[:, :1], offsets[:, 1:] - offsets[:, :1]
    is_distinct = np.square(np.linalg.pinv(root) @ mean.swapaxes(1, 2)).sum(axis=(1, 2), keepdims=True) > 1
    # The alternative lies at two standard deviations.
    return np.where(is_distinct, mean.swapaxes(1, 2) @ mean / 4 + deviations.swapaxes(1, 2) @ deviations / 2, 0)


def compute_covariances(records: Any, states: StateMap, noise: Noise, is_centered: bool) -> Any:
    """One matrix per record, in the layout's order of the tangent coordinates."""
    with np.errstate(all="ignore"):  # the record of a failed solve may hold any values
        scale = (1 + records[:, Header.EXTRA_COVARIANCE]) * (1 + records[:, Header.COPY_COUNT])
        variance = compute_variance_bound(records, noise) * scale
        is_solved = records[:, Header.TERMINATION] <= LAST_SUCCESS
        root = _compute_root(records, len(Header), states, variance, is_centered)
        if (has_unsupported_rows := is_solved & (records[:, Header.HAS_UNSUPPORTED_ROWS] > 0)).any():
            root[has_unsupported_rows] = _remove_high_leverage(
                records[has_unsupported_rows], states, root[has_unsupported_rows]
            )
        covariance, is_tied = root @ root.swapaxes(1, 2), is_solved & (records[:, Header.HAS_ALTERNATIVE] > 0)
        if is_tied.any():
            tied = records[is_tied], states, variance[is_tied], root[is_tied]
            covariance[is_tied] += _compute_alternative_moments(*tied, is_centered)
        return covariance
