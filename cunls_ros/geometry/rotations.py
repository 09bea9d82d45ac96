"""Rotations in 2-D and 3-D."""

from abc import abstractmethod
from math import factorial
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.geometry.manifold import Array, Group
from cunls_ros.geometry.matrices import evaluate_polynomial, skew

# Below this squared angle the closed forms lose precision in float32, and the series are exact in float64.
_MAX_SERIES_ANGLE_SQ = 0.25
_COTANGENT_SERIES = (1 / 12, 1 / 720, 1 / 30240, 1 / 1209600, 1 / 47900160, 691 / 1307674368000)
ORTHONORMAL_TOLERANCE = 1e-2  # accepts poses printed with three decimals


def _compute_coefficient(order: int, squared_angle: Any) -> Any:
    """sin(a) / a, (1 - cos(a)) / a^2 and (a - sin(a)) / a^3, for order 1, 2 and 3."""
    angle = math.sqrt(math.maximum(squared_angle, _MAX_SERIES_ANGLE_SQ))
    remainder = (math.sin(angle), 1 - math.cos(angle), angle - math.sin(angle))[order - 1]
    series = evaluate_polynomial(-squared_angle, [1 / factorial(2 * k + order) for k in range(7)])
    return math.where(squared_angle < _MAX_SERIES_ANGLE_SQ, series, remainder / angle**order)


class Rotations(Group):
    @abstractmethod
    def hat(self, tangent: Array) -> Array:
        """The skew-symmetric matrix of a tangent."""

    def _evaluate_quadratic(self, tangent: Array, first: Any, second: Any) -> Array:
        W = self.hat(tangent)
        return self.identity() + W * first + W @ W * second

    def exp(self, tangent: Array) -> Array:
        squared = math.dot(tangent, tangent)
        return self._evaluate_quadratic(tangent, _compute_coefficient(1, squared), _compute_coefficient(2, squared))

    def left_jacobian(self, tangent: Array) -> Array:
        """The mean of exp(s * tangent) for s from 0 to 1. The right Jacobian is that of -tangent."""
        squared = math.dot(tangent, tangent)
        return self._evaluate_quadratic(tangent, _compute_coefficient(2, squared), _compute_coefficient(3, squared))

    def inverse_left_jacobian(self, tangent: Array) -> Array:
        squared = math.dot(tangent, tangent)
        angle = math.sqrt(math.maximum(squared, _MAX_SERIES_ANGLE_SQ))
        closed = (1 - angle / 2 * math.cos(angle / 2) / math.sin(angle / 2)) / angle**2
        second = math.where(squared < _MAX_SERIES_ANGLE_SQ, evaluate_polynomial(squared, _COTANGENT_SERIES), closed)
        return self._evaluate_quadratic(tangent, -0.5, second)

    def inverse(self, value: Array) -> Array:
        return value.T

    def advance(self, value: Array, step: Array) -> Array:
        scale = 1 / (1 + math.dot(step, step) / 4)  # the Cayley map, which needs no sine
        return value @ self._evaluate_quadratic(step, scale, scale / 2)

    def normalize(self, value: Array) -> Array:
        return value @ (1.5 * self.identity() - 0.5 * value.T @ value)

    def get_error(self, values: Array) -> str | None:
        if np.abs(values @ values.swapaxes(-1, -2) - self.identity()).max(initial=0) > ORTHONORMAL_TOLERANCE:
            return "its rotation is not orthonormal"
        return "its rotation is a reflection" if (np.linalg.det(values) < 0).any() else None


class _Rotations2d(Rotations):
    def hat(self, tangent: Array) -> Array:
        return np.array([[0.0, -tangent[0]], [tangent[0], 0.0]])

    def log(self, value: Array) -> Array:
        return np.array([math.atan2(value[1, 0] - value[0, 1], value[0, 0] + value[1, 1])])


class _Rotations3d(Rotations):
    def hat(self, tangent: Array) -> Array:
        return skew(tangent)

    def log(self, value: Array) -> Array:
        R, trace = value, value[0, 0] + value[1, 1] + value[2, 2]
        axis = np.array([R[2, 1] - R[1, 2], R[0, 2] - R[2, 0], R[1, 0] - R[0, 1]])
        # Every row of 4 q q' is a multiple of the quaternion q. The one with the largest diagonal is safe at any angle.
        rows = np.column_stack([axis, R + R.T + np.eye(3) * (1 - trace)])
        quaternion, largest = np.array([1 + trace, *axis]), 1 + trace
        for k, row in enumerate(rows):
            quaternion, largest = math.where(row[k + 1] > largest, row, quaternion), math.maximum(largest, row[k + 1])
        w, vector = quaternion[0], quaternion[1:]
        squared = math.dot(vector, vector)
        is_small = squared < 1e-3 * w * w
        series_w, vector_norm = math.where(is_small, w, 1.0), math.sqrt(math.where(is_small, 1.0, squared))
        series = evaluate_polynomial(-squared / (series_w * series_w), (1, 1 / 3, 1 / 5, 1 / 7, 1 / 9)) / series_w
        return vector * (2 * math.where(is_small, series, math.sign(w) * math.atan2(vector_norm, abs(w)) / vector_norm))


SO2 = _Rotations2d("SO2", 2, 1)
SO3 = _Rotations3d("SO3", 3, 3)
