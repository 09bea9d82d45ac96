"""The state machine that decides whether the IMU is used."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from cunls_ros.odometry.state import NavState, Prediction, compute_relative_rotation


class ImuState(Enum):
    ACCEPTED = auto()
    BIAS_RESET = auto()  # ignored briefly so that the biases are estimated again; not a fault
    REJECTED = auto()  # ignored because it conflicts with vision
    IMPLAUSIBLE = auto()  # ignored because the accelerometer's norm is far from gravity


class ImuEvent(Enum):
    POSE_MISMATCH = auto()  # the vision-only pose replaced the inertial one
    BIAS_DRIFT = auto()  # one pose error explains the apparent motion of all mature tracks
    GYRO_MISMATCH = auto()  # the gyro of an ignored IMU still conflicts with vision
    VISION_FAULT = auto()  # a dynamic object caused the mismatch


@dataclass(frozen=True)
class ImuHealthConfig:
    initial_backoff_s: float = 0.25  # duration of a first rejection
    max_backoff_s: float = 8.0
    backoff_reset_s: float = 3.0  # a rejection this soon after the end of the previous one lasts twice as long
    min_accel_norm_g: float = 0.4  # detects readings in g, and readings with gravity removed
    max_accel_norm_g: float = 5.0
    accel_time_constant_s: float = 0.5  # of the low-pass filter on the accelerometer's norm
    initial_accel_time_constant_s: float = 0.05  # the same before initialization
    gyro_variance_scale: float = 4.0  # on the predicted rotation's covariance, in the test against vision
    vision_sigma_rad: float = 3e-3  # of the vision-only rotation, in that test


_HEALTH = ImuHealthConfig()


class ImuHealth:
    """Events set deadlines, so the state is a function of time. Times are seconds since the first frame."""

    def __init__(self, gravity: float) -> None:
        self._gravity = self._accel_norm = gravity
        self._rejection_end_s = self._bias_reset_end_s = -math.inf
        self._backoff_s = _HEALTH.initial_backoff_s

    def get_state(self, now_s: float) -> ImuState:
        is_plausible = _HEALTH.min_accel_norm_g < self._accel_norm / self._gravity < _HEALTH.max_accel_norm_g
        if is_plausible and now_s >= self._rejection_end_s:
            return ImuState.ACCEPTED
        if now_s < self._bias_reset_end_s:
            return ImuState.BIAS_RESET
        return ImuState.REJECTED if is_plausible else ImuState.IMPLAUSIBLE

    def handle_event(self, event: ImuEvent, now_s: float) -> None:
        """The transition function."""
        match event:
            case ImuEvent.POSE_MISMATCH | ImuEvent.BIAS_DRIFT:
                is_repeated = now_s < self._rejection_end_s + _HEALTH.backoff_reset_s
                backoff_s = 2 * self._backoff_s if is_repeated else _HEALTH.initial_backoff_s
                self._backoff_s = min(backoff_s, _HEALTH.max_backoff_s)
                self._rejection_end_s = now_s + self._backoff_s
                is_bias_reset = event is ImuEvent.BIAS_DRIFT and not is_repeated
                self._bias_reset_end_s = self._rejection_end_s if is_bias_reset else -math.inf
            case ImuEvent.GYRO_MISMATCH:
                self._rejection_end_s = now_s + self._backoff_s
            case ImuEvent.VISION_FAULT:
                self._rejection_end_s = -math.inf

    def update_accel_norm(self, accel_norm: float, period_s: float, is_initialized: bool) -> None:
        time_constant_s = _HEALTH.accel_time_constant_s if is_initialized else _HEALTH.initial_accel_time_constant_s
        self._accel_norm += (accel_norm - self._accel_norm) * min(period_s / time_constant_s, 1)


def compute_gyro_chi2(inertial: Prediction, visual: NavState) -> float:
    """The chi-squared value (3 degrees of freedom) of the rotation from the IMU's prediction to the visual state."""
    error = compute_relative_rotation(inertial.end, visual)
    covariance = _HEALTH.gyro_variance_scale * inertial.relative.covariance[:3, :3]
    return float(error @ np.linalg.solve(covariance + np.eye(3) * _HEALTH.vision_sigma_rad**2, error))
