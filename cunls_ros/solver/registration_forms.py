"""Weighted least squares over a rotation, as a quadratic form. These functions accept arrays and traced values.

A model is a matrix [linear part, translation] with three rows (a pose) or two (a weak-perspective view), and every
residual is affine in its entries. The cost is then x' M x, where x is the flattened model followed by a 1, and M is the
moment matrix. Eliminating the translation leaves a quadratic form in the linear part followed by a 1.
"""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend.autodiff import differentiate_along, substitute
from cunls_ros.backend.trace import flatten, symbols
from cunls_ros.geometry import Array, skew
from cunls_ros.geometry.linearize import symmetrize
from cunls_ros.geometry.matrices import compute_determinant, invert_matrix

_SQUARINGS = 24  # separates eigenvalues that differ by a millionth


def append_one(values: Array) -> Array:
    return np.append(values, 1.0)


def eliminate_translation(moments: Array, ridge: float) -> tuple[Array, Array]:
    """Returns the form, and the map from its argument to the optimal translation, which `ridge` regularizes."""
    translation_indices = np.arange(3, len(moments), 4)
    rest = np.delete(np.arange(len(moments)), translation_indices)
    block = moments[np.ix_(translation_indices, translation_indices)]
    coupling = moments[np.ix_(translation_indices, rest)]
    size = np.trace(block)
    translation_map = -invert_matrix(block / size + ridge * np.eye(len(translation_indices))) @ coupling / size
    return moments[np.ix_(rest, rest)] + coupling.T @ translation_map, translation_map


def compute_linear_part(form: Array, rotation: Array) -> Array:
    """The rotation itself for a pose; for a view, its first two rows at their best scale."""
    if len(form) > rotation.size:
        return rotation
    rows = rotation[:2].ravel()
    return rotation[:2] * (-(form[-1, :-1] @ rows) / (rows @ form[:-1, :-1] @ rows))


def match_pixel_variance(form: Array, linear: Array) -> Array:
    """Rescales a view so that the projected shape has the variance of the pixels, which outliers cannot reduce."""
    if len(linear) == 3:
        return linear
    return linear * math.sqrt(form[-1, -1] / (linear.ravel() @ form[:-1, :-1] @ linear.ravel()))


def evaluate_form(form: Array, values: Array) -> Any:
    return append_one(values) @ (form @ append_one(values))


def quaternion_to_matrix(quaternion: Array) -> Array:
    """The rotation of a quaternion (w, x, y, z) of any length."""
    cross = skew(quaternion[1:])
    return np.eye(3) + (cross * quaternion[0] + cross @ cross) * (2 / (quaternion @ quaternion))


def get_spiral_rotation(index: Any, count: int) -> Array:
    """One of `count` evenly distributed rotations: Alexa's super-Fibonacci spiral."""
    fraction, angle = (index + 0.5) / count, 2 * math.pi * (index + 0.5)
    circles = (math.sqrt(fraction), angle / 2**0.5), (math.sqrt(1 - fraction), angle / 1.533751168755204)
    return quaternion_to_matrix(
        np.array([radius * function(phase) for radius, phase in circles for function in (math.sin, math.cos)])
    )


def solve_horn(form: Array) -> Array:
    """Horn's optimal rotation for a form that is linear on rotations, as it is for point-to-point matches."""
    C = -form[-1, :-1].reshape(3, 3)  # the cross-covariance
    axis = np.array([C[2, 1] - C[1, 2], C[0, 2] - C[2, 0], C[1, 0] - C[0, 1]])
    power = np.column_stack([[np.trace(C), *axis], np.vstack([axis, C + C.T - np.eye(3) * np.trace(C)])])
    # Repeated squaring leaves only the leading eigenvector, once a shift has made all eigenvalues positive.
    power = power + np.eye(4) * math.norm(power.ravel())
    for _ in range(_SQUARINGS):
        power = power @ power / np.trace(power) ** 2
    quaternion, largest = power[0], power[0, 0]
    for k in range(1, 4):
        quaternion = math.where(power[k, k] > largest, power[k], quaternion)
        largest = math.maximum(largest, power[k, k])
    return quaternion_to_matrix(quaternion)


def _bound_min_eigenvalue(matrix: Array) -> Any:
    """A lower bound on the eigenvalues of a symmetric 3x3 matrix, refined by Newton's method."""
    mean = np.trace(matrix) / 3
    centered = matrix - np.eye(3) * mean
    half_norm_sq, determinant = (centered * centered).sum() / 2, compute_determinant(centered)
    root = -math.sqrt(half_norm_sq * (4 / 3)) * 1.001
    for _ in range(4):
        root = (2 * root**3 + determinant) / (3 * root * root - half_norm_sq + 1e-30)
    return mean + root


def compute_newton_step(form: Array, rotation: Array) -> Array:
    """A damped Newton step of at most one radian, with quadratic convergence. It accepts only traced values."""
    step, zero, axes = symbols("step", 3), [0.0] * 3, np.eye(3).tolist()
    generator = skew(np.array(step))
    updated = rotation @ (np.eye(3) + generator + generator @ generator / 2)
    cost = flatten(evaluate_form(form, compute_linear_part(form, updated)))
    derivatives = [differentiate_along(cost, step, axis)[0] for axis in axes]
    gradient = np.array(substitute(derivatives, step, zero))
    hessian = symmetrize(
        np.array([substitute(differentiate_along(derivatives, step, axis), step, zero) for axis in axes])
    )
    damping = math.maximum(-_bound_min_eigenvalue(hessian), 0.0) + math.norm(gradient) + 1e-9
    return -invert_matrix(hessian + np.eye(3) * damping) @ gradient
