"""The Gaussian navigation state, its propagation along a motion segment, and its measurement updates."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, pose_field
from cunls_ros.factors.imu import PreintegratedImu
from cunls_ros.geometry import SE3, SO3, Array, Vector, make_homogeneous, skew
from cunls_ros.geometry.linearize import compute_jacobian, convert_to_tangents, symmetrize, whiten
from cunls_ros.odometry.motion import MotionSegment


@dataclass(frozen=True)
class PriorConfig:
    """Standard deviations of a state that no match has constrained yet."""

    speed_sigma: float = 3.0  # m/s
    unknown_tilt_sigma: float = 1.0  # rad, without an accelerometer reading
    aligned_tilt_sigma: float = 0.3  # rad, after gravity alignment with a reading of 1 g
    max_tilt_sigma_scale: float = 1.9  # factor on aligned_tilt_sigma for a reading far from 1 g
    min_alignment_accel_g: float = 0.4  # a smaller reading does not indicate the direction of gravity
    gyro_bias_sigma: float = 0.05  # rad/s
    accel_bias_sigma: float = 0.15  # m/s^2
    gauge_sigma: float = 2e-4  # rad and m, of the first pose, which defines yaw and position


PRIOR = PriorConfig()
kernels = KernelGroup()


def compute_tilt_sigma(accel_norm_g: Any) -> float:
    """The tilt sigma after gravity alignment. It grows with |accel_norm_g - 1|, which indicates acceleration."""
    if accel_norm_g > PRIOR.min_alignment_accel_g:
        return PRIOR.aligned_tilt_sigma * min(1 + 2 * abs(accel_norm_g - 1), PRIOR.max_tilt_sigma_scale)
    return PRIOR.unknown_tilt_sigma


class NavState(Record):
    pose = pose_field()
    velocity = field(3)  # in the world frame
    bias = field(6)
    covariance = field(15, 15)  # of the pose's right tangent, the velocity and the biases

    @property
    def tilt_variance(self) -> Any:
        up, rotation_covariance = self.pose[2, :3], self.covariance[:3, :3]
        return (rotation_covariance.trace() - up @ rotation_covariance @ up) / 2

    def compute_velocity_covariance(self) -> Array:
        """The covariance in world axes, excluding the part that is caused by the uncertainty of the rotation."""
        to_relative = np.hstack([skew(self.velocity) @ self.pose[:3, :3], np.eye(3, 12, 3)])
        return symmetrize(to_relative @ self.covariance @ to_relative.T)

    def fuse_body_velocity(self, measured: Array, sqrt_information: Array) -> "NavState":
        """Returns the state after a Kalman update with the data of a `BodyVelocity` factor."""
        R = self.pose[:3, :3]
        H = sqrt_information @ np.hstack([skew(self.velocity @ R), np.zeros((3, 3)), R.T, np.zeros((3, 6))])
        cross_covariance = self.covariance @ H.T
        gain = np.linalg.solve(H @ cross_covariance + np.eye(3), cross_covariance.T).T
        step = gain @ sqrt_information @ (measured - self.velocity @ R)
        return NavState(
            pose=SE3.advance(self.pose, step[:6]),
            velocity=self.velocity + step[6:9],
            bias=self.bias + step[9:],
            covariance=self.covariance - gain @ cross_covariance.T,
        )

    def align_to_gravity(self, up_in_body: Array, sigma: float) -> "NavState":
        """Returns a state with unknown biases, rotated by the smallest angle that maps `up_in_body` to the z axis."""
        up = self.pose[:3, :3] @ up_in_body
        axis = math.cross(up, (0.0, 0.0, 1.0))
        axis_norm = np.linalg.norm(axis)
        rotation = SO3.exp((axis / axis_norm if axis_norm > 1e-9 else np.eye(3)[0]) * np.arctan2(axis_norm, up[2]))
        covariance = np.diag(np.repeat([sigma, PRIOR.gyro_bias_sigma, PRIOR.accel_bias_sigma], [9, 3, 3]) ** 2)
        return NavState(pose=make_homogeneous(rotation @ self.pose[:3, :3], self.pose[:3, 3]), covariance=covariance)

    def fix_gauge(self, keep_velocity: bool = False) -> "NavState":
        """Returns the prior of a new window: yaw and position are fixed. The velocity is unknown unless it is kept."""
        up = self.pose[2, :3]
        projection = np.diag(np.repeat([1.0, 0.0, keep_velocity, 1.0], [3, 3, 3, 6]))
        projection[:3, :3] -= np.outer(up, up)
        sigmas = np.repeat([PRIOR.gauge_sigma, 0.0 if keep_velocity else PRIOR.speed_sigma, 0.0], [6, 3, 6])
        return self.replace(covariance=projection @ self.covariance @ projection.T + np.diag(sigmas**2))


class _RotationVector(Record):
    vector = field(3)


@kernels.once
def _log_relative_rotation(first: NavState, second: NavState, result: _RotationVector) -> None:
    result.vector = SO3.local(first.pose[:3, :3], second.pose[:3, :3])


def compute_relative_rotation(first: NavState, second: NavState) -> Array:
    """The rotation vector from `first` to `second`. It is a kernel because `SO3.local` is slow on NumPy arrays."""
    _log_relative_rotation(first, second, result := _RotationVector())
    return cast(Array, result.vector)


class RelativeCovariance(Record):
    """The covariances of a segment relative to its start pose. They do not grow with drift, so gates stay tight."""

    start_covariance = field(9, 9)  # of the start velocity and biases; a tilt error acts as an accelerometer bias
    covariance = field(6, 6)  # of the end pose
    cross_covariance = field(6, 15)  # between that relative pose and the absolute end state
    start_tilt_variance = field()


class PoseUpdate(Record):
    """A pose and velocity, with the information that the matches provide about the pose."""

    pose = pose_field()
    velocity = field(3)
    information = field(21)  # lower triangle


@kernels.once
def _propagate_state(start: NavState, segment: MotionSegment, end: NavState, relative: RelativeCovariance) -> None:
    motion, R, covariance = PreintegratedImu.from_row(segment.motion), start.pose[:3, :3], symmetrize(start.covariance)
    pose, velocity = motion.predict(start.pose, start.velocity, start.bias)
    inputs = [(SE3, start.pose), (Vector(3), start.velocity), (Vector(6), start.bias)]
    inputs += [(SO3, motion.rotation), (Vector(3), motion.position), (Vector(3), motion.velocity)]
    jacobians = [
        convert_to_tangents(pose, compute_jacobian(pose, *inputs)),
        compute_jacobian(velocity, *inputs),
        np.eye(6, 24, 9),
    ]
    F, G = np.hsplit(np.concatenate(jacobians), [15])
    noise = G @ motion.covariance @ G.T + np.diag([*np.zeros(9), *segment.bias_sigmas**2])
    end.pose, end.velocity, end.bias = pose, velocity, start.bias
    end.covariance = symmetrize(F @ covariance @ F.T + noise)

    rotation_jacobian = np.vstack([skew(start.velocity) @ R, np.zeros((3, 3)), skew(-motion.gravity @ R)])
    to_relative = np.column_stack([rotation_jacobian, np.eye(9, 12, 3)])
    cross_covariance, F_relative = covariance @ to_relative.T, F[:6, 6:]
    relative.start_covariance = symmetrize(to_relative @ cross_covariance)
    relative.start_tilt_variance = start.tilt_variance
    # To second order, a tilt error also reduces the component of gravity along the estimated vertical.
    vertical_error = motion.gravity @ R * (start.tilt_variance / PRIOR.aligned_tilt_sigma)
    relative.start_covariance[6:, 6:] += np.outer(vertical_error, vertical_error)
    relative.covariance = symmetrize(F_relative @ relative.start_covariance @ F_relative.T + noise[:6, :6])
    relative.cross_covariance = (F @ cross_covariance @ F_relative.T + noise[:, :6]).T


def _whiten_columns(covariance: Array, columns: Array) -> Array:
    return np.column_stack([whiten(covariance, column) for column in columns.T])


@kernels.once
def _update_state(end: NavState, relative: RelativeCovariance, update: PoseUpdate, posterior: NavState) -> None:
    information = np.zeros((6, 6), object)
    information[np.tril_indices(6)] = update.information
    sqrt_covariance = _whiten_columns(relative.covariance, relative.covariance)
    before = _whiten_columns(relative.covariance, relative.cross_covariance)
    after = _whiten_columns(np.eye(6) + sqrt_covariance @ symmetrize(information) @ sqrt_covariance.T, before)
    posterior.pose, posterior.velocity, posterior.bias = update.pose, update.velocity, end.bias
    # The update implies a correction of the start pose. Until the smoother applies it, it counts as an error.
    step = SE3.local(end.pose, update.pose)
    pending = np.concatenate([whiten(relative.covariance, step) @ before[:, :6] - step, np.zeros(9)])
    posterior.covariance = symmetrize(end.covariance - before.T @ before + after.T @ after + np.outer(pending, pending))


class Prediction:
    """The state `start`, propagated along `segment` to `end`."""

    def __init__(self, start: NavState, segment: MotionSegment) -> None:
        self.start, self.segment, self.end, self.relative = start, segment, NavState(), RelativeCovariance()
        _propagate_state(start, segment, self.end, self.relative)

    def compute_posterior(self, update: PoseUpdate) -> NavState:
        _update_state(self.end, self.relative, update, posterior := NavState())
        return posterior
