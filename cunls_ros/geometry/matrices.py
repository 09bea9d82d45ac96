"""Small-matrix algebra without pivots or branches, so that it can be traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.geometry.manifold import Array


def skew(v: Array) -> Array:
    """The matrix of the cross product with `v`."""
    return np.array([[0.0, -v[2], v[1]], [v[2], 0.0, -v[0]], [-v[1], v[0], 0.0]])


def normalize_vector(vector: Array) -> Array:
    return vector / math.norm(vector)


def select_longest(rows: Array) -> Array:
    best, size = rows[0], rows[0] @ rows[0]
    for row in rows[1:]:
        best, size = math.where(row @ row > size, row, best), math.maximum(size, row @ row)
    return best


def compute_orthogonal_axes(unit: Array) -> Array:
    """Two orthonormal rows that are perpendicular to a unit 3-vector, from a Householder reflection."""
    reflection = np.array([unit[0], unit[1], unit[2] + math.sign(unit[2])])
    return np.eye(3)[:2] - np.outer(reflection[:2], reflection / (1 + abs(unit[2])))


def _get_minor(matrix: Array, row: int, column: int) -> Array:
    return np.delete(np.delete(matrix, row, 0), column, 1)


def compute_determinant(matrix: Array) -> Any:
    if len(matrix) == 1:
        return matrix[0, 0]
    return sum((-1) ** j * matrix[0, j] * compute_determinant(_get_minor(matrix, 0, j)) for j in range(len(matrix)))


def compute_adjugate(matrix: Array) -> Array:
    indices = range(len(matrix))
    return np.array(
        [[(-1) ** (i + j) * compute_determinant(_get_minor(matrix, j, i)) for j in indices] for i in indices]
    )


def invert_matrix(matrix: Array) -> Array:
    cofactors = compute_adjugate(matrix)
    return cofactors / (matrix[0] @ cofactors[:, 0])


def evaluate_polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
    """coefficients[0] + coefficients[1] x + ..."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def get_quadrature_rule(count: int) -> list[tuple[float, float]]:
    """Gauss-Legendre nodes and weights for integrals from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))
