"""Converts the estimator's state to a continuous output, and adds the uncertainty that the smoother does not model."""

import math
from dataclasses import dataclass

import numpy as np

from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, pose_field
from cunls_ros.factors.imu import PreintegratedImu
from cunls_ros.geometry import Array
from cunls_ros.geometry.linearize import symmetrize
from cunls_ros.odometry.motion import MotionSegment
from cunls_ros.odometry.state import PRIOR, NavState


@dataclass(frozen=True)
class OutputConfig:
    max_jump_m: float = 0.01  # a larger position correction is applied gradually
    correction_time_constant_s: float = 0.5
    min_range_significance_sq: float = 10.0  # sigmas^2: below this mean, the inverse ranges do not determine the speed
    tilt_sigma_per_speed: float = 0.03  # rad per m/s of the resulting speed sigma
    yaw_sigma_per_tilt: float = 0.1  # ratio: the first pose defines yaw only as accurately as its tilt is known
    untracked_rate_sigma: float = 0.1  # rad/s, before the first consensus
    object_velocity_error: float = 0.1  # sigma of a dynamic object's velocity, as a fraction of its speed


OUTPUT = OutputConfig()
kernels = KernelGroup()


class _OutputOffsets(Record):
    origin = field(3)  # kept out of the estimator, so that large map coordinates lose no precision
    pivot = field(3)
    drift_covariance = field(4, 4)  # from earlier windows: of the yaw about the pivot, and of the pivot
    pending_correction, pending_fraction = field(3), field()
    unobserved_speed_sigma, unobserved_position_sigma = field(), field()  # while all landmarks are far
    ambiguity_velocity_sigma, ambiguity_position_sigma = field(3), field(3)  # the background may be a dynamic object
    untracked_s = field()  # the trajectory will start wherever the body is at the first consensus

    def compute_drift_covariance(self, pose: Array) -> Array:
        """`drift_covariance` in the right tangent of `pose`."""
        x, y, _ = pose[:3, 3] - self.pivot
        yaw_jacobian = np.concatenate([pose[2, :3], x * pose[1, :3] - y * pose[0, :3]])
        J = np.column_stack([yaw_jacobian, np.vstack([np.zeros((3, 3)), pose[:3, :3].T])])
        return J @ self.drift_covariance @ J.T


class OutputState(Record):
    """A state in the user's world frame."""

    pose, covariance, velocity_covariance = pose_field(), field(6, 6), field(3, 3)
    vectors = field(4, 3)  # the velocity, angular velocity, gyro bias and accelerometer bias
    angular_velocity_variance = field()
    translation = field(3)  # from the estimator's world frame to the user's
    checksum = field()  # finite if all other fields are


def _compute_ambiguity_covariance(sigma: Array) -> Array:
    """The covariance of an error along the vector `sigma`, whose direction is slightly uncertain."""
    return np.outer(sigma, sigma) + np.eye(3) * (OUTPUT.object_velocity_error**2 * sigma @ sigma)


@kernels.once
def _compute_output(state: NavState, segment: MotionSegment, offsets: _OutputOffsets, output: OutputState) -> None:
    lag, R = offsets.pending_correction * offsets.pending_fraction, state.pose[:3, :3]
    output.translation, output.pose = offsets.origin - lag, state.pose
    output.pose[:3, 3] += output.translation

    lag_in_body, speed_sigma = np.concatenate([np.zeros(3), lag @ R]), offsets.unobserved_speed_sigma
    unobserved = np.repeat([speed_sigma * OUTPUT.tilt_sigma_per_speed, offsets.unobserved_position_sigma], 3)
    untracked = np.repeat([OUTPUT.untracked_rate_sigma, PRIOR.speed_sigma], 3) * offsets.untracked_s
    unmodeled = np.outer(lag_in_body, lag_in_body) + np.diag(unobserved**2 + untracked**2)
    unmodeled[:3, :3] += np.outer(R[2], R[2]) * (state.tilt_variance * OUTPUT.yaw_sigma_per_tilt**2)
    unmodeled[3:, 3:] += _compute_ambiguity_covariance(offsets.ambiguity_position_sigma @ R)
    output.covariance = symmetrize(state.covariance[:6, :6] + offsets.compute_drift_covariance(state.pose) + unmodeled)
    output.velocity_covariance = state.compute_velocity_covariance() + np.eye(3) * speed_sigma**2
    output.velocity_covariance += _compute_ambiguity_covariance(offsets.ambiguity_velocity_sigma)
    output.vectors = np.array([state.velocity, segment.angular_velocity, state.bias[:3], state.bias[3:]])
    output.angular_velocity_variance = segment.angular_velocity_variance + state.covariance[9:12, 9:12].trace() / 3
    output.checksum = output.values[:-1].sum()


class OutputFilter:
    """Times are seconds since the first frame."""

    def __init__(self, origin: Array) -> None:
        self._offsets, self._correction_time_s = _OutputOffsets(origin=origin), 0.0

    def add_window_covariance(self, state: NavState) -> None:
        """Keeps the yaw and position covariance of a window that ends at `state`."""
        offsets, J = self._offsets, np.zeros((4, 6))
        J[0, :3], J[1:, 3:] = state.pose[2, :3], state.pose[:3, :3]
        offsets.drift_covariance = J @ (state.covariance[:6, :6] + offsets.compute_drift_covariance(state.pose)) @ J.T
        offsets.pivot = state.pose[:3, 3]

    def add_far_range_covariance(self, period_s: float, mean_significance_sq: float) -> None:
        """`mean_significance_sq` is the mean square of the inliers' inverse ranges, in sigmas.

        Noise gives a far landmark a finite range, so it appears to constrain the position. If all landmarks are far,
        the smoother's covariance is therefore too small. An uncertainty of speed and tilt compensates for that.
        """
        weight = max(1 / max(mean_significance_sq - 1, 1) - 1 / OUTPUT.min_range_significance_sq, 0)
        self._offsets.unobserved_speed_sigma = speed_sigma = PRIOR.speed_sigma * weight
        self._offsets.unobserved_position_sigma += speed_sigma * period_s

    def add_unaided_covariance(self, position: Array, segment: MotionSegment) -> None:
        """Adds the covariance of a constant-velocity `segment` that ends at `position`."""
        (x, y, _), covariance = position - self._offsets.pivot, PreintegratedImu.from_row(segment.motion).covariance
        self._offsets.drift_covariance += np.outer([1, y, -x, 0], [1, y, -x, 0]) * covariance[2, 2]
        self._offsets.drift_covariance[1:, 1:] += covariance[3:6, 3:6]

    def set_ambiguity(self, velocity_sigma: Array, position_sigma: Array) -> None:
        """Each sigma is the error from a wrong choice of the background, times the square root of its probability."""
        self._offsets.ambiguity_velocity_sigma, self._offsets.ambiguity_position_sigma = velocity_sigma, position_sigma

    def commit_ambiguity(self) -> None:
        """Ends the ambiguity, and keeps its position uncertainty as drift."""
        self._offsets.drift_covariance[1:, 1:] += _compute_ambiguity_covariance(self._offsets.ambiguity_position_sigma)
        self.set_ambiguity(np.zeros(3), np.zeros(3))

    def smooth_correction(self, now_s: float, correction: Array) -> None:
        """Applies a large position `correction` gradually, so that a controller sees no step."""
        if correction @ correction > OUTPUT.max_jump_m**2:
            remainder = self._offsets.pending_correction * self._get_pending_fraction(now_s)
            self._offsets.pending_correction, self._correction_time_s = remainder + correction, now_s

    def _get_pending_fraction(self, now_s: float) -> float:
        return math.exp((self._correction_time_s - now_s) / OUTPUT.correction_time_constant_s)

    def compute_output(self, now_s: float, state: NavState, segment: MotionSegment, has_tracked: bool) -> OutputState:
        offsets = self._offsets  # the next two fields are arguments of the kernel, not state
        offsets.pending_fraction, offsets.untracked_s = self._get_pending_fraction(now_s), now_s * (not has_tracked)
        _compute_output(state, segment, offsets, output := OutputState())
        return output
