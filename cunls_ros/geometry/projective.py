"""Projective maps, as matrices of determinant 1. A tangent is a traceless matrix by rows, without its last entry."""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.geometry import matrices
from cunls_ros.geometry.manifold import Array, Group


class SpecialLinear(Group):
    def __init__(self, size: int) -> None:
        super().__init__(f"SL{size}", size, size * size - 1)

    def _hat(self, tangent: Array) -> Array:
        return np.array([*tangent, -sum(tangent[:: self.shape[0] + 1])]).reshape(self.shape)

    def _evaluate_taylor_series(self, generator: Array, order: int) -> Array:
        value = self.identity()
        for k in range(order, 0, -1):
            value = self.identity() + generator @ value / k
        return value

    def exp(self, tangent: Array) -> Array:
        value = self._evaluate_taylor_series(self._hat(tangent) / 32, 8)
        for _ in range(5):
            value = value @ value
        return value

    def log(self, value: Array) -> Array:
        """By quadrature of X (I + s X)^-1: exact to 1e-9 for rotations up to 2.3 rad and scale factors up to 15."""
        X = value - self.identity()
        # Faddeev and LeVerrier give the adjugate and the determinant of I + s X as polynomials in s.
        numerators, determinant, compute_adjugate = [], [1.0], self.identity()
        for k in range(1, self.shape[0] + 1):
            numerators.append(X @ compute_adjugate)
            determinant.append(np.trace(numerators[-1]) / k)
            compute_adjugate = self.identity() * determinant[-1] - numerators[-1]
        terms = [
            (node, weight / matrices.evaluate_polynomial(node, determinant))
            for node, weight in matrices.get_quadrature_rule(24)
        ]
        return np.ravel(
            sum(N * sum(coefficient * node**k for node, coefficient in terms) for k, N in enumerate(numerators))
        )[:-1]

    def inverse(self, value: Array) -> Array:
        return matrices.invert_matrix(value)

    def advance(self, value: Array, step: Array) -> Array:
        return self.normalize(value @ self._evaluate_taylor_series(self._hat(step), 2))

    def normalize(self, value: Array) -> Array:
        determinant: Any = matrices.compute_determinant(value)
        return value / (math.cbrt(determinant) if self.shape[0] == 3 else math.sqrt(math.sqrt(determinant)))

    def get_error(self, values: Array) -> str | None:
        """Any scale is accepted if the value can be normalized to a determinant of 1."""
        determinants = np.linalg.det(values)
        if (determinants == 0).any():
            return "it is singular"
        return "its determinant is negative" if self.shape[0] % 2 == 0 and (determinants < 0).any() else None


SL3, SL4 = SpecialLinear(3), SpecialLinear(4)
