"""The host side of the fixed-lag smoother: its keyframes, and a launch that runs until the next frame."""

import ctypes
import math as python_math
import weakref
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cunls_ros import math
from cunls_ros.backend import Buffer, Target
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, pose_field
from cunls_ros.config import MAX_KEYFRAMES, Config
from cunls_ros.geometry import Array
from cunls_ros.odometry import smoother_kernel
from cunls_ros.odometry.landmarks import Calibration
from cunls_ros.odometry.motion import MotionFactorData, MotionSegment
from cunls_ros.odometry.smoother_kernel import CALIBRATION_TANGENT, MAX_LANDMARKS, RESULT_SIZE, STATE_TANGENT, Keyframe
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_table import SmootherTrack, Track
from cunls_ros.sensors.rig import Rig


@dataclass(frozen=True)
class SmootherConfig:
    max_iterations: int = 8
    step_tolerance_sq: float = 2e-5  # rad^2 and m^2, summed over the camera poses
    max_tilt_correction_rad: float = 0.4  # beyond this, the first prior constrains tilt instead of yaw

    # The body is stationary if all keyframes in the window are within these bounds.
    max_stationary_speed: float = 0.05  # m/s, far above the noise at rest
    max_stationary_rotation_rad: float = 5e-4
    max_stationary_translation_m: float = 2e-3
    zero_motion_sigma_rad: float = 1e-5  # of the factor that is then added
    zero_motion_sigma_m: float = 5e-5
    max_linearization_offset: float = 5e-3  # rad and m: stationary keyframes this close share a linearization point

    # A result has diverged if its position correction or a bias exceeds these bounds.
    max_correction_sigmas: float = 10.0
    max_correction_m: float = 3.0  # added in quadrature
    max_gyro_bias: float = 1.0  # rad/s
    max_accel_bias: float = 10.0  # m/s^2


_SMOOTHER = SmootherConfig()
_MARGINAL_SIZE = CALIBRATION_TANGENT + STATE_TANGENT
kernels = KernelGroup()


class CameraPose(Record):
    world_T_left = pose_field()


class SmootherResult(NamedTuple):
    """The result for the newest keyframe. Its arrays and records are valid until the next launch."""

    state: NavState
    camera: CameraPose
    position_correction: Array
    initial_state: NavState  # before smoothing
    initial_calibration: Calibration  # before smoothing
    has_large_tilt_error: bool  # the window started with a tilt error that its first prior cannot absorb
    track_rows: Array
    track_values: Array  # for those rows, the first fields of `SmootherTrack`

    @property
    def variance_ratios(self) -> Array:
        return self.track_values[SmootherTrack.variance_ratio.first]


class _Marginal(Record):
    covariance = field(_MARGINAL_SIZE, _MARGINAL_SIZE)  # of the calibration and the newest state


class _StateCorrection(Record):
    """The smoother's change to the newest keyframe."""

    position = field(3)
    speed = field()  # after the change
    divergence_score = field()  # below 1 for a valid result


def _invert_positive_definite(matrix: Array) -> Array:
    """Raises LinAlgError if `matrix` is not positive definite."""
    inverse_factor = np.linalg.inv(np.linalg.cholesky(matrix))
    return inverse_factor.T @ inverse_factor


@kernels.once
def _initialize_keyframe(
    newest: Keyframe,
    previous: Keyframe,
    state: NavState,
    segment: MotionSegment,
    previous_segment: MotionSegment,
    calibration: Calibration,
) -> None:
    factor_size = len(MotionFactorData.default)
    newest.values[:] = Keyframe.default.tolist()
    newest.values[:factor_size], newest.time_offset_s = segment.values[:factor_size], calibration.time_offset_s
    newest.pose = newest.first_pose = state.pose
    newest.velocity = newest.first_velocity = state.velocity
    newest.bias = newest.first_bias = state.bias
    newest.has_imu, newest.angular_velocity = segment.is_inertial, segment.angular_velocity
    previous.motion = math.where(previous_segment.is_inertial, previous_segment.motion, previous.motion)
    previous.bias_sigmas = math.where(previous_segment.is_inertial, previous_segment.bias_sigmas, previous.bias_sigmas)
    # A one-sided rate would share its noise with one segment, and the time offset would drift to cancel that noise.
    gyro_integral = segment.start_gyro_integral + previous_segment.end_gyro_integral
    centered_rate = gyro_integral[1:] / gyro_integral[0] - previous.bias[:3]
    previous.angular_velocity = math.where(segment.is_inertial, centered_rate, previous.angular_velocity)
    previous.has_imu |= segment.is_inertial


@kernels.once
def _read_result(
    newest: Keyframe, marginal: _Marginal, initial: NavState, state: NavState, correction: _StateCorrection
) -> None:
    state.pose, state.velocity, state.bias = newest.pose, newest.velocity, newest.bias
    state.covariance = marginal.covariance[-STATE_TANGENT:, -STATE_TANGENT:]
    correction.position, correction.speed = newest.pose[:3, 3] - initial.pose[:3, 3], math.norm(newest.velocity)
    bound_sq = _SMOOTHER.max_correction_sigmas**2 * initial.covariance[3:6, 3:6].trace() + _SMOOTHER.max_correction_m**2
    position_score = correction.position @ correction.position / bound_sq
    bias_score = np.square(newest.bias / np.repeat([_SMOOTHER.max_gyro_bias, _SMOOTHER.max_accel_bias], 3)).sum()
    correction.divergence_score = position_score + bias_score + math.where(abs(state.values.sum()) < np.inf, 0.0, 1.0)


class FixedLagSmoother:
    """Keyframes are indexed by age, the newest first.

    Between `launch_update` and `collect_result`, only the kernel may access the mapped memory.
    """

    def __init__(self, rig: Rig, config: Config, target: Target, gates: Array) -> None:
        """`gates` holds chi-squared thresholds, indexed by degrees of freedom. This builds the kernel for `target`."""
        self._config, self._target, self._stream = config, target, target.create_stream()
        self._kernel = target.load_kernel(smoother_kernel.generate_source())
        self._buffers = [target.allocate(smoother_kernel.WORKSPACE_BYTES)]
        self._arguments = smoother_kernel.Arguments(
            workspace=self._buffers[0].address,
            tolerance=_SMOOTHER.step_tolerance_sq,
            max_iterations=_SMOOTHER.max_iterations,
        )
        self._keyframe_values = self._allocate_mapped("keyframes", MAX_KEYFRAMES, len(Keyframe.default))
        self._keyframes = list(map(Keyframe, self._keyframe_values))
        self._poses = self._keyframe_values[:, Keyframe.fields["pose"].span].reshape(-1, 4, 4)
        self._track_values = self._allocate_mapped("tracks", len(SmootherTrack.default), MAX_LANDMARKS)
        self._track_values[:, 0] = SmootherTrack.default  # index 0 represents every track that has ended
        self._marginal = _Marginal(self._allocate_mapped("marginal", _MARGINAL_SIZE**2))
        self._refined_calibration = self._allocate_mapped("calibration", len(Calibration.default))
        self._camera, self._correction = CameraPose(self._allocate_mapped("camera", 16)), _StateCorrection()
        self._rig_calibration = Calibration(
            body_T_left=rig.body_T_left,
            time_offset_s=rig.time_offset_s,
            right_T_left=rig.right_T_left,
            huber_sigmas=config.huber_sigmas,
            gates=gates[:6],
            gate_scale=1 if config.reject_outliers else np.inf,
            gate_sigmas=NormalDist().inv_cdf(config.inlier_quantile),
        )
        self.calibration, self._initial_calibration, self.keyframe_count = Calibration(), Calibration(), 0
        self.reset_calibration()
        weakref.finalize(self, self._release_buffers, target, self._stream, self._buffers).atexit = False

    @staticmethod
    def _release_buffers(target: Target, stream: int, buffers: list[Buffer]) -> None:
        """Waits first, because a launch may still be running when the smoother is destroyed."""
        target.wait(stream)
        buffers.clear()

    def _allocate_mapped(self, argument_name: str, *shape: int) -> Array:
        self._buffers.append(buffer := self._target.allocate_mapped(8 * python_math.prod(shape)))
        setattr(self._arguments, argument_name, buffer.address)
        return buffer.array.view(np.float64).reshape(shape)

    @property
    def is_full(self) -> bool:
        return self.keyframe_count == self._config.keyframes

    def reset_calibration(self) -> None:
        """Restores the rig's calibration and its prior."""
        config, self.calibration.values[:] = self._config, self._rig_calibration.values
        sigmas = config.extrinsic_sigma_rad, config.extrinsic_sigma_m, config.time_offset_sigma_s
        self._calibration_covariance = np.diag(np.maximum(np.repeat(sigmas, [3, 3, 1]) * config.use_imu, 1e-6) ** 2)

    def start_window(self, state: NavState) -> None:
        """Replaces the window with one keyframe, whose prior is `state`. The calibration is kept."""
        self._target.wait(self._stream)
        information = self._marginal.covariance  # the kernel reads the first prior from this buffer
        self.keyframe_count, information[:], self._refined_calibration[:] = 1, 0, self.calibration.values
        information[:-STATE_TANGENT, :-STATE_TANGENT] = _invert_positive_definite(self._calibration_covariance)
        information[-STATE_TANGENT:, -STATE_TANGENT:] = _invert_positive_definite(state.covariance)
        self._arguments.first_rotation[:] = state.pose[:3, :3].ravel().tolist()
        self._keyframe_values[0] = Keyframe.default
        _initialize_keyframe(self._keyframes[0], Keyframe(), state, MotionSegment(), MotionSegment(), self.calibration)

    def add_keyframe(self, state: NavState, segment: MotionSegment, previous_segment: MotionSegment) -> None:
        """`state` is the initial value. An inertial `previous_segment` replaces the segment before `segment`."""
        self.keyframe_count += not self.is_full
        self._keyframe_values[1:] = self._keyframe_values[:-1]
        _initialize_keyframe(self._keyframes[0], self._keyframes[1], state, segment, previous_segment, self.calibration)

    def add_zero_motion_factor(self) -> None:
        """Adds the factor between the two oldest keyframes, if the body is stationary throughout the window."""
        if self._correction.speed > _SMOOTHER.max_stationary_speed or not self._is_window_stationary():
            return
        sigmas = np.repeat([_SMOOTHER.zero_motion_sigma_rad, _SMOOTHER.zero_motion_sigma_m], 3)
        self._keyframes[self.keyframe_count - 2].zero_motion_weights = 1 / sigmas
        # Noise between first estimates would act as acceleration, and make tilt appear separable from the bias.
        newest, previous = self._keyframes[:2]
        if np.abs(newest.pose - previous.first_pose).max() < _SMOOTHER.max_linearization_offset:
            newest.first_pose, newest.first_velocity = previous.first_pose, 0
            newest.is_pose_frozen = newest.is_velocity_bias_frozen = True

    def _is_window_stationary(self) -> bool:
        poses = self._poses[1 : self.keyframe_count]
        squares = np.square(poses[:-1, :3] - poses[-1, :3])
        return bool(
            squares[:, :, 3].sum(axis=1).max() < _SMOOTHER.max_stationary_translation_m**2
            and squares[:, :, :3].sum(axis=(1, 2)).max() / 2 < _SMOOTHER.max_stationary_rotation_rad**2
        )

    def launch_update(self, table: Track) -> None:
        """Starts the kernel, which updates the landmarks from `table`, optimizes, and computes the next prior."""
        rows, arguments = table.is_smoother_input.nonzero()[0], self._arguments
        if len(rows) >= MAX_LANDMARKS:
            rows = rows[(table.column[rows] < 0).argsort(kind="stable")[: MAX_LANDMARKS - 1]]
        self._rows = rows
        self._track_values[:, 1 : len(rows) + 1] = table.values[: len(self._track_values)].take(rows, axis=1)
        arguments.keyframe_count, arguments.track_count = self.keyframe_count, len(rows) + 1
        arguments.should_marginalize = self.is_full
        self._target.get_current_stream()  # makes the GPU's context current in a new thread
        self._kernel.launch(ctypes.addressof(arguments), stream=self._stream)

    def collect_result(self, initial_state: NavState) -> SmootherResult | None:
        """Waits for the kernel, and updates `calibration`.

        Returns None if the result is not finite or is too far from the newest keyframe's `initial_state`.
        """
        self._target.wait(self._stream)
        _read_result(self._keyframes[0], self._marginal, initial_state, state := NavState(), self._correction)
        if not self._correction.divergence_score < 1:
            return None
        self._initial_calibration.values[:] = self.calibration.values
        self.calibration.values[:] = self._refined_calibration
        self._calibration_covariance[:] = self._marginal.covariance[:-STATE_TANGENT, :-STATE_TANGENT]
        return SmootherResult(
            state,
            self._camera,
            self._correction.position,
            initial_state,
            self._initial_calibration,
            not self.is_full and self._has_large_tilt_correction(),
            self._rows,
            self._track_values[:RESULT_SIZE, 1 : len(self._rows) + 1],
        )

    def _has_large_tilt_correction(self) -> bool:
        cosine = self._poses[self.keyframe_count - 1, 2, :3] @ self._arguments.first_rotation[6:]
        return bool(cosine < python_math.cos(_SMOOTHER.max_tilt_correction_rad))
