"""Rigid motions and similarities, as homogeneous matrices. A tangent is rotation, translation, then log scale."""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.geometry.manifold import Array, Group, Manifold
from cunls_ros.geometry.matrices import compute_orthogonal_axes
from cunls_ros.geometry.rotations import SO2, SO3, Rotations


def make_homogeneous(linear: Array, translation: Array) -> Array:
    return np.vstack([np.column_stack([linear, translation]), np.eye(len(linear) + 1)[-1]])


def transform(a_T_b: Array, point: Array) -> Array:
    """Transforms a point from frame b to frame a."""
    return a_T_b[:-1, :-1] @ point + a_T_b[:-1, -1]


class Rigid(Group):
    def __init__(self, name: str, rotations: Rotations, scale_dimension: int = 0) -> None:
        self._rotations, self._size = rotations, rotations.shape[0]
        super().__init__(name, self._size + 1, rotations.dimension + self._size + scale_dimension)

    @property
    def ambient_size(self) -> int:
        return self._size * (self._size + 1)

    def _split_tangent(self, tangent: Array) -> tuple[Array, Array]:
        tangent, split = np.asarray(tangent), self._rotations.dimension
        return tangent[:split], tangent[split : split + self._size]

    def exp(self, tangent: Array) -> Array:
        rotation_vector, translation = self._split_tangent(tangent)
        return make_homogeneous(
            self._rotations.exp(rotation_vector), self._rotations.left_jacobian(rotation_vector) @ translation
        )

    def log(self, value: Array) -> Array:
        rotation_vector = self._rotations.log(value[:-1, :-1])
        return np.concatenate(
            [rotation_vector, self._rotations.inverse_left_jacobian(rotation_vector) @ value[:-1, -1]]
        )

    def inverse(self, value: Array) -> Array:
        linear = self._invert_linear(value[:-1, :-1])
        return make_homogeneous(linear, -(linear @ value[:-1, -1]))

    def between(self, first: Array, second: Array) -> Array:
        linear = self._invert_linear(first[:-1, :-1])
        return make_homogeneous(linear @ second[:-1, :-1], linear @ (second[:-1, -1] - first[:-1, -1]))

    def _invert_linear(self, linear: Array) -> Array:
        return linear.T

    def advance(self, value: Array, step: Array) -> Array:
        rotation_vector, translation = self._split_tangent(step)
        rotation = self._rotations.advance(value[:-1, :-1], rotation_vector)
        return make_homogeneous(rotation, value[:-1, -1] + (value[:-1, :-1] + rotation) @ (translation / 2))

    def normalize(self, value: Array) -> Array:
        return make_homogeneous(self._rotations.normalize(value[:-1, :-1]), value[:-1, -1])

    def get_error(self, values: Array) -> str | None:
        if np.abs(values[:, -1] - self.identity()[-1]).max(initial=0) > 1e-6:
            return f"its last row is not {self.identity()[-1]} (is it transposed?)"
        return self._get_linear_error(values[:, :-1, :-1])

    def _get_linear_error(self, linear: Array) -> str | None:
        return self._rotations.get_error(linear)


class Similarity(Rigid):
    def __init__(self, name: str, rotations: Rotations) -> None:
        super().__init__(name, rotations, scale_dimension=1)

    def _get_scale(self, linear: Array) -> Any:
        return math.sqrt((linear * linear).sum() / self._size)

    def _compute_left_jacobian(self, rotation_vector: Array, log_scale: Any) -> Array:
        """The left Jacobian of the linear part, as coefficients of I, W and W^2 for W = hat(rotation_vector).

        Scaling and squaring (a series for 1/16 of the tangent, doubled four times) is smooth, whereas the closed form
        needs four cases.
        """
        squared, one = math.dot(rotation_vector, rotation_vector), np.array([1.0, 0.0, 0.0])

        def multiply(x: Array, y: Array) -> Array:  # W^3 is -squared W
            first = x[0] * y[1] + x[1] * y[0] - squared * (x[1] * y[2] + x[2] * y[1])
            return np.array([x[0] * y[0], first, x[0] * y[2] + x[2] * y[0] + x[1] * y[1] - squared * x[2] * y[2]])

        generator, mean = np.array([log_scale, 1.0, 0.0]) / 16, one
        for k in range(12, 1, -1):
            mean = one + multiply(generator, mean) / k
        end = one + multiply(generator, mean)
        for _ in range(4):
            mean, end = multiply(mean, one + end) / 2, multiply(end, end)
        return mean

    def _apply_polynomial(self, coefficients: Any, rotation_vector: Array, vector: Array) -> Array:
        W = self._rotations.hat(rotation_vector)
        return vector * coefficients[0] + W @ (vector * coefficients[1] + W @ vector * coefficients[2])

    def exp(self, tangent: Array) -> Array:
        rotation_vector, translation = self._split_tangent(tangent)
        linear = self._rotations.exp(rotation_vector) * math.exp(tangent[-1])
        return make_homogeneous(
            linear,
            self._apply_polynomial(
                self._compute_left_jacobian(rotation_vector, tangent[-1]), rotation_vector, translation
            ),
        )

    def log(self, value: Array) -> Array:
        scale = self._get_scale(value[:-1, :-1])
        rotation_vector, log_scale = self._rotations.log(value[:-1, :-1] / scale), math.log(scale)
        (c, a, b) = self._compute_left_jacobian(rotation_vector, log_scale)
        squared = math.dot(rotation_vector, rotation_vector)
        in_plane = c - b * squared
        size = in_plane * in_plane + a * a * squared
        inverse = 1 / c, -a / size, (a * a - b * in_plane) / (c * size)
        return np.array(
            [*rotation_vector, *self._apply_polynomial(inverse, rotation_vector, value[:-1, -1]), log_scale]
        )

    def _invert_linear(self, linear: Array) -> Array:
        return linear.T / self._get_scale(linear) ** 2

    def advance(self, value: Array, step: Array) -> Array:
        updated = super().advance(value, step)
        return make_homogeneous(updated[:-1, :-1] * math.exp(step[-1]), updated[:-1, -1])

    def normalize(self, value: Array) -> Array:
        scale = self._get_scale(value[:-1, :-1])
        return make_homogeneous(self._rotations.normalize(value[:-1, :-1] / scale) * scale, value[:-1, -1])

    def _get_linear_error(self, linear: Array) -> str | None:
        scales = np.sqrt((linear * linear).sum((1, 2), keepdims=True) / self._size)
        return self._rotations.get_error(linear / scales) if scales.all() else "its scale is zero"


class _UnitBaseline(Manifold):
    """A pose with a unit translation, as two views determine it. A tangent is rotation (3), then direction (2)."""

    shape, dimension = (4, 4), 5

    @property
    def ambient_size(self) -> int:
        return SE3.ambient_size

    def _apply_step(self, rotation: Array, direction: Array, step: Array) -> Array:
        updated = direction + np.asarray(step[3:]) @ compute_orthogonal_axes(direction)
        return make_homogeneous(rotation, updated / math.norm(updated))

    def retract(self, value: Array, step: Array) -> Array:
        return self._apply_step(SO3.retract(value[:3, :3], step[:3]), value[:3, 3], step)

    def advance(self, value: Array, step: Array) -> Array:
        return self._apply_step(SO3.advance(value[:3, :3], step[:3]), value[:3, 3], step)

    def local(self, origin: Array, value: Array) -> Array:
        direction_step = compute_orthogonal_axes(origin[:3, 3]) @ value[:3, 3] / (origin[:3, 3] @ value[:3, 3])
        return np.concatenate([SO3.local(origin[:3, :3], value[:3, :3]), direction_step])

    def normalize(self, value: Array) -> Array:
        return make_homogeneous(SO3.normalize(value[:3, :3]), value[:3, 3] / math.norm(value[:3, 3]))

    def get_error(self, values: Array) -> str | None:
        return SE3.get_error(values) if values[:, :3, 3].any(axis=1).all() else "its translation is zero"

    def __repr__(self) -> str:
        return "UnitSE3"


UnitSE3 = _UnitBaseline()
SE2, SE3 = Rigid("SE2", SO2), Rigid("SE3", SO3)
Sim2, Sim3 = Similarity("Sim2", SO2), Similarity("Sim3", SO3)
