"""Jacobians through retractions, and whitening, for traced code."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cunls_ros import math
from cunls_ros.backend.autodiff import differentiate_along, differentiate_at_zero
from cunls_ros.backend.trace import Scalar, flatten, reshape_scalars
from cunls_ros.geometry.manifold import Array, Manifold

# Maps a flattened value and a tangent direction to the derivative of that value.
type RetractionDerivative = Callable[[list[Scalar], Sequence[Scalar]], Sequence[Scalar]]


def symmetrize(matrix: Array) -> Array:
    """Mirrors the lower triangle, so that a trace never computes the upper one."""
    return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)


def differentiate_retraction(manifold: Manifold, value: Array, direction: Sequence[Scalar]) -> list[Scalar]:
    """The derivative of the flattened `manifold.advance(value, step)` along `direction`, at a zero step."""
    value = reshape_scalars(flatten(value), manifold.shape)
    return differentiate_at_zero(lambda step: flatten(manifold.advance(value, np.array(step))), direction)


def differentiate_on_manifolds(
    outputs: Sequence[Scalar], states: Iterable[tuple[RetractionDerivative, list[Scalar], Sequence[Scalar]]]
) -> list[Scalar]:
    """The directional derivative of `outputs`. A state is its retraction's derivative, symbols and direction."""
    inputs: list[Scalar] = []
    derivatives: list[Scalar] = []
    for differentiate, value, direction in states:
        inputs += value
        derivatives += differentiate(value, direction)
    return differentiate_along(outputs, inputs, derivatives)


def compute_jacobian(outputs: Array, *states: tuple[Manifold, Array]) -> Array:
    """The Jacobian of `outputs`, in a new last axis, with respect to the tangents of states that are trace inputs."""
    flat, columns = flatten(outputs), []
    for manifold, value in states:
        derivative, axes = functools.partial(differentiate_retraction, manifold), np.eye(manifold.dimension).tolist()
        columns += [differentiate_on_manifolds(flat, [(derivative, flatten(value), axis)]) for axis in axes]
    return np.array(columns, object).T.reshape(*np.shape(outputs), len(columns))


def convert_to_tangents(rotation: Array, jacobians: Array) -> Array:
    """Derivatives of a rotation (3, 3, n) or of a pose (4, 4, n), as right tangents (3, n) or (6, n)."""
    x, y, z = rotation[:3, :3].T
    rotation_rows = np.array([z @ jacobians[:3, 1], x @ jacobians[:3, 2], y @ jacobians[:3, 0]])
    return (
        rotation_rows if len(jacobians) == 3 else np.concatenate([rotation_rows, rotation[:3, :3].T @ jacobians[:3, 3]])
    )


def whiten(covariance: Array, error: Array) -> Array:
    """L^-1 error, where L L' is the covariance."""
    remainder, error, whitened = np.asarray(covariance), np.asarray(error), []
    while len(error):
        scale = 1 / math.sqrt(remainder[0, 0])
        column = remainder[1:, 0] * scale
        whitened.append(error[0] * scale)
        remainder, error = remainder[1:, 1:] - np.outer(column, column), error[1:] - column * whitened[-1]
    return np.array(whitened)
