"""The geometric and photometric models of the image kernel. Their Jacobians come from automatic differentiation."""

import functools
from typing import Annotated, Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend.autodiff import differentiate_at_zero
from cunls_ros.backend.records import Record, field
from cunls_ros.backend.trace import Scalar
from cunls_ros.frontend.motion_prediction import MotionPrediction, transform_ray
from cunls_ros.frontend.tracing import Number, TracedFunction, Vector2, Vector3
from cunls_ros.geometry import Array, Vector
from cunls_ros.geometry.linearize import compute_jacobian
from cunls_ros.geometry.matrices import normalize_vector

RAY_TABLE_STEP_PX = 8  # between the entries of a camera's lookup table of rays
RayPair = Annotated[Any, (2, 3)]


class RayJacobian(Record):
    """A pixel's ray, and its derivatives with respect to the pixel's coordinates."""

    ray, grad_x, grad_y = field(3), field(3), field(3)


def _differentiate_by_pixel(outputs: Array, ray: RayJacobian) -> Array:
    """The derivatives of a function of `ray.ray`: one row for each pixel coordinate."""
    return np.array([ray.grad_x, ray.grad_y]) @ compute_jacobian(outputs, (Vector(3), ray.ray)).T


def interpolate_bilinear(top: Array, bottom: Array, fraction: Array) -> Any:
    """`top` and `bottom` each hold a left and a right value."""
    upper, lower = (left + (right - left) * fraction[0] for left, right in (top, bottom))
    return upper + (lower - upper) * fraction[1]


def interpolate_ray(top: RayPair, bottom: RayPair, fraction: Vector2) -> Any:
    """The `RayJacobian` of a pixel between four entries of the lookup table."""
    ray = interpolate_bilinear(top, bottom, fraction)
    return normalize_vector(ray), compute_jacobian(ray, (Vector(2), fraction)).T / RAY_TABLE_STEP_PX


def predict_ray(
    prediction: MotionPrediction, previous: RayJacobian, inverse_range: Number, residual_flow: Vector3
) -> Any:
    """A track's `RayJacobian` in the current frame, with respect to its previous pixel, at constant range."""
    point = transform_ray(prediction.current_T_previous, previous.ray, inverse_range)
    scale = 1 / math.norm(point)
    return point * scale + residual_flow * prediction.interval_ratio, _differentiate_by_pixel(point, previous) * scale


def triangulate_match(right: RayJacobian, rotated_ray: Vector3, baseline: Vector3) -> Any:
    """The right pixel's squared distance from the epipolar curve in px^2, and the inverse range in 1/m.

    `rotated_ray` is the left ray in the right camera's frame, and `baseline` is the translation of right_T_left.
    """
    residual = math.cross(baseline, rotated_ray) @ right.ray
    gradient, normal = _differentiate_by_pixel(residual, right), math.cross(right.ray, baseline)
    return residual**2 / (gradient @ gradient), math.cross(rotated_ray, right.ray) @ normal / (normal @ normal)


def predict_intensity(
    photometric_basis: Array, gradient: Array, position: Array, parameters: list[Scalar]
) -> list[Scalar]:
    """A template pixel's intensity for small changes of the translation (2), warp (4), gain and offset.

    `photometric_basis` is the pixel's intensity and 1. `position` is relative to the template's center.
    """
    translation, warp, (gain, offset) = np.split(np.array(parameters), [2, 6])
    intensity = photometric_basis[0] + gradient @ (translation + warp.reshape(2, 2) @ position)
    return [(1 + gain) * intensity + offset * photometric_basis[1]]


def compute_template_jacobian(photometric_basis: Vector2, gradient: Vector2, position: Vector2) -> Any:
    # The basis has 1 as an input because traced code cannot convert a literal to the image kernel's SIMD type.
    model = functools.partial(predict_intensity, photometric_basis, gradient, position)
    return [differentiate_at_zero(model, axis) for axis in np.eye(8).tolist()]


KERNEL_FUNCTIONS: list[TracedFunction] = [interpolate_ray, predict_ray, triangulate_match, compute_template_jacobian]
