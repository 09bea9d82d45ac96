"""The layouts of observations and landmarks, and the traced measurement model that RANSAC and the smoother share.

An observation holds the five values that `project_into_rig` predicts, then their whitening, which is 0 if unmeasured.
A landmark is a ray from a fixed origin and an inverse range along it, so points at infinity are not singular.
"""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend.records import Record, field, pose_field
from cunls_ros.factors.rig_projection import project_into_rig
from cunls_ros.geometry import SE3, Array, Manifold, transform
from cunls_ros.geometry.linearize import compute_jacobian

OBSERVATION_SIZE, WEIGHTS = 14, slice(5, 14)
POINT_SIZE, ORIGIN, RAY, INVERSE_RANGE, VARIANCE = 8, slice(0, 3), slice(3, 6), 6, 7
UNKNOWN_INVERSE_RANGE, UNKNOWN_VARIANCE = 0.3, 0.25  # 1/m and 1/m^2: any range from 0.5 m to infinity
MATCH_VARIANCE_SCALE = 2.0  # a match has the noise of its observation and that of its landmark's observation


class Calibration(Record):
    """The rig's calibration as refined by the smoother, and the robust loss and gates for reprojection errors."""

    body_T_left = pose_field()
    time_offset_s = field()
    right_T_left = pose_field()
    huber_sigmas = field()
    gates = field(6)  # chi-squared thresholds, indexed by degrees of freedom
    gate_scale = field(default=1.0)  # infinite if outlier rejection is off
    gate_sigmas = field()  # the same quantile of the standard normal distribution

    def get_gate(self, dimension: Any) -> Any:
        return sum(math.where(dimension == k, self.gates[k], 0.0) for k in range(2, 6))


class _InverseRangePoints(Manifold):
    """The tangent is the inverse range, then two rotations of the ray."""

    shape, dimension = (POINT_SIZE,), 3

    def retract(self, value: Array, step: Array) -> Array:
        x, y, z = value[RAY]
        sign = math.sign(z)
        k = -1 / (sign + z)
        basis = np.array([[1 + sign * x * x * k, sign * x * y * k, -sign * x], [x * y * k, sign + y * y * k, -y]])
        ray = value[RAY] + step[1:] @ basis
        return np.array([*value[ORIGIN], *ray, value[INVERSE_RANGE] + step[0], value[VARIANCE]])


POINTS = _InverseRangePoints()


def compute_reprojection_error(world_T_left: Array, right_T_left: Array, point: Array, observation: Array) -> Array:
    """The five whitened errors of an observation."""
    direction = point[RAY] + (point[ORIGIN] - world_T_left[:3, 3]) * point[INVERSE_RANGE]
    error = project_into_rig(direction @ world_T_left[:3, :3], point[INVERSE_RANGE], right_T_left) - observation[:5]
    left, depth, right = observation[5:9].reshape(2, 2), observation[9], observation[10:].reshape(2, 2)
    return np.array([*left @ error[:2], depth * error[2], *right @ error[3:]])


def compute_match_error(pose: Array, calibration: Calibration, point: Array, observation: Array) -> tuple[Array, Array]:
    """A match's whitened error at a body pose, and its change for one sigma of the landmark's inverse range."""
    error = compute_reprojection_error(pose @ calibration.body_T_left, calibration.right_T_left, point, observation)
    error = error / np.sqrt(MATCH_VARIANCE_SCALE)
    return error, compute_jacobian(error, (POINTS, point))[:, 0] * math.sqrt(point[VARIANCE])


def compute_match_products(pose: Array, calibration: Calibration, point: Array, observation: Array) -> Array:
    """[error, J]' [error, J] (7x7), where J is the Jacobian by `pose`, with the landmark's range marginalized."""
    error, range_error = compute_match_error(pose, calibration, point, observation)
    rows = np.column_stack([error, compute_jacobian(error, (SE3, pose))])
    projected = range_error @ rows
    return rows.T @ rows - np.outer(projected, projected / (1 + range_error @ range_error))


def transform_landmark(a_T_b: Array, point: Array) -> Array:
    """Transforms a landmark from frame b to frame a."""
    return np.array([*transform(a_T_b, point[ORIGIN]), *a_T_b[:3, :3] @ point[RAY], *point[INVERSE_RANGE:]])
