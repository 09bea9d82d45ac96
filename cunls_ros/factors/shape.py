"""The weak-perspective projection of a 3-D shape: a rotation, a projection along z, a scale and an image shift."""

import numpy as np

from cunls_ros import math
from cunls_ros.factors.base import factor
from cunls_ros.geometry import SO3, Array, Manifold


class _WeakPerspectiveView(Manifold):
    """The 2x4 matrix [scale * rotation[:2], shift]. A tangent is rotation (on the right), shift, then log scale."""

    shape, dimension = (2, 4), 6

    def get_scale(self, value: Array) -> Array:
        return math.sqrt((value[..., :3] * value[..., :3]).sum(axis=(-2, -1)) / 2)

    def _apply_step(self, value: Array, rotation: Array, step: Array) -> Array:
        return np.column_stack([value[:, :3] @ rotation * math.exp(step[5]), value[:, 3] + step[3:5]])

    def retract(self, value: Array, step: Array) -> Array:
        return self._apply_step(value, SO3.exp(step[:3]), step)

    def advance(self, value: Array, step: Array) -> Array:
        return self._apply_step(value, SO3.advance(np.eye(3), step[:3]), step)

    def local(self, origin: Array, value: Array) -> Array:
        first, second = (view[:, :3] / self.get_scale(view) for view in (origin, value))
        rotation = SO3.local(*(np.array([*rows, math.cross(*rows)]) for rows in (first, second)))
        return np.array([*rotation, *(value - origin)[:, 3], math.log(self.get_scale(value) / self.get_scale(origin))])

    def normalize(self, value: Array) -> Array:
        rows = value[:, :3]
        return np.column_stack([1.5 * rows - rows @ rows.T @ rows / (2 * self.get_scale(value) ** 2), value[:, 3]])

    def __repr__(self) -> str:
        return "WeakPerspectiveView"


WeakPerspectiveView = _WeakPerspectiveView()


@factor(WeakPerspectiveView, shapes=((3,), (2,)), is_match=True)
def WeakPerspective(image_T_shape: Array, points: Array, pixels: Array) -> Array:
    return image_T_shape[:, :3] @ points + image_T_shape[:, 3] - pixels
