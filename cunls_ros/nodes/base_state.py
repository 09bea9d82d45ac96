"""Converts the IMU's state in the world frame to the base's state in the odom frame, in ROS's conventions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cunls_ros.odometry import Estimate

type Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class BaseState:
    odom_T_base: Array
    pose_covariance: Array  # x, y, z, then rotations about the odom frame's fixed axes
    twist: Array  # linear then angular, in the base frame
    twist_covariance: Array


def _make_skew_matrix(vector: Array) -> Array:
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def _propagate_covariance(jacobian: Array, covariance: Array) -> Array:
    result = jacobian @ covariance @ jacobian.T
    return np.asarray((result + result.T) / 2)


def convert_to_ros_covariance(a_T_b: Array, covariance: Array, lever_arm: Array) -> Array:
    """ROS's covariance of a frame fixed at `lever_arm` in b, from that of a_T_b's right tangent, rotation first."""
    rotation, jacobian = a_T_b[:3, :3], np.zeros((6, 6))
    jacobian[:3, :3] = -rotation @ _make_skew_matrix(lever_arm)
    jacobian[:3, 3:] = jacobian[3:, :3] = rotation
    return _propagate_covariance(jacobian, covariance)


def convert_to_tangent_covariance(a_T_b: Array, covariance: Array) -> Array:
    """The inverse of `convert_to_ros_covariance` with a zero lever arm."""
    jacobian = np.zeros((6, 6))
    jacobian[:3, 3:] = jacobian[3:, :3] = a_T_b[:3, :3].T
    return _propagate_covariance(jacobian, covariance)


def transform_covariance(a_T_b: Array, covariance: Array) -> Array:
    """Maps the covariance of a tangent vector in frame b to frame a, with the adjoint of a_T_b."""
    adjoint = np.zeros((6, 6))
    adjoint[:3, :3] = adjoint[3:, 3:] = a_T_b[:3, :3]
    adjoint[3:, :3] = _make_skew_matrix(a_T_b[:3, 3]) @ a_T_b[:3, :3]
    return _propagate_covariance(adjoint, covariance)


def compute_body_velocity(body_T_frame: Array, twist: Array, covariance: Array) -> tuple[Array, Array]:
    """The body's velocity in its own axes, and its covariance, from another frame's twist in ROS's order."""
    rotation = body_T_frame[:3, :3]
    jacobian = np.hstack([rotation, _make_skew_matrix(body_T_frame[:3, 3]) @ rotation])
    return jacobian @ twist, _propagate_covariance(jacobian, covariance)


def compute_base_state(estimate: Estimate, odom_T_world: Array, body_T_base: Array) -> BaseState:
    odom_T_body = odom_T_world @ estimate.world_T_body
    base_R_body, lever_arm = body_T_base[:3, :3].T, body_T_base[:3, 3]
    # The twist is linear in the body's velocity (in the world) and its angular velocity.
    jacobian, covariance = np.zeros((6, 6)), estimate.angular_velocity_variance * np.eye(6)
    jacobian[:3, :3] = base_R_body @ estimate.world_T_body[:3, :3].T
    jacobian[:3, 3:] = -base_R_body @ _make_skew_matrix(lever_arm)
    jacobian[3:, 3:] = base_R_body
    covariance[:3, :3] = estimate.velocity_covariance
    return BaseState(
        odom_T_body @ body_T_base,
        convert_to_ros_covariance(odom_T_body, estimate.covariance, lever_arm),
        jacobian @ np.concatenate([estimate.velocity, estimate.angular_velocity]),
        _propagate_covariance(jacobian, covariance),
    )
