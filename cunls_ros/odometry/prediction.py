"""Predicts a frame's state from the last keyframe, and the state at any later time from the last frame."""

import functools
from dataclasses import dataclass

import numpy as np

from cunls_ros.config import Config
from cunls_ros.odometry.frame_time import FrameTime
from cunls_ros.odometry.keyframes import KeyframeManager
from cunls_ros.odometry.motion import MOTION, MotionModel, MotionSegment
from cunls_ros.odometry.propagation import AngularRate, ImuPropagator
from cunls_ros.odometry.state import NavState, Prediction


@dataclass(frozen=True)
class PredictionConfig:
    velocity_gate_scale: float = 4.0  # on the chi-squared gate of a body velocity; a larger error is wheel slip
    min_step_ns: int = 1000  # between states, even if the estimated time offset decreases


_PREDICTION = PredictionConfig()


class MotionPredictor:
    def __init__(
        self, model: MotionModel, keyframes: KeyframeManager, config: Config, gate: float, initial_state: NavState
    ) -> None:
        """`gate` is the chi-squared threshold for 3 degrees of freedom."""
        self._model, self._keyframes, self._config = model, keyframes, config
        self._velocity_gate = _PREDICTION.velocity_gate_scale * gate
        self.propagator = ImuPropagator(0, initial_state, 0)  # holds the last frame's state
        self.angular_rate = AngularRate(initial_state, initial_state, 0.0)

    def compute_imu_time_ns(self, stamp_ns: int, is_first_frame: bool = False) -> int:
        time_ns = stamp_ns + round(self._keyframes.calibration.time_offset_s * 1e9)
        return time_ns if is_first_frame else max(time_ns, self.propagator.time_ns + _PREDICTION.min_step_ns)

    def predict_first_frame(self) -> Prediction:
        return Prediction(self.propagator.state, self._model.predict_constant_velocity(1e-6))

    def predict_with_imu(self, time: FrameTime) -> Prediction | None:
        """Returns None if IMU samples are missing or saturated."""
        start, begin_ns = self._keyframes.state, self._keyframes.time.imu_time_ns
        segment = self._model.preintegrate_imu(begin_ns, time.imu_time_ns, time.stamp_ns, start.bias)
        return Prediction(start, segment) if segment else None

    def predict_without_imu(self, time: FrameTime, is_imu_rejected: bool) -> Prediction:
        """`is_imu_rejected` states that samples exist but are ignored, so the biases may have jumped."""
        start, duration_s = self._keyframes.state, (time.imu_time_ns - self._keyframes.time.imu_time_ns) * 1e-9
        has_bias_jump = is_imu_rejected and start.covariance[-1, -1] < MOTION.bias_jump_sigma[1] ** 2
        rate = self.angular_rate.compute_mean_rate(duration_s)
        prediction = Prediction(start, self._model.predict_constant_velocity(duration_s, rate, has_bias_jump))
        return self.add_body_velocity(time, prediction)

    def add_body_velocity(self, time: FrameTime, prediction: Prediction) -> Prediction:
        """Adds the latest measurement to `prediction.segment` if it passes the gate. Returns `prediction`."""
        if measurement := self._model.find_body_velocity(self._keyframes.time.stamp_ns, time.stamp_ns):
            end, segment, (velocity, covariance) = prediction.end, prediction.segment, measurement
            R = end.pose[:3, :3]
            error = end.velocity @ R - velocity
            error_covariance = covariance + R.T @ end.compute_velocity_covariance() @ R
            if error @ np.linalg.solve(error_covariance, error) < self._velocity_gate:
                segment.has_body_velocity, segment.body_velocity = True, velocity
                segment.body_velocity_weights = np.linalg.inv(np.linalg.cholesky(covariance))
        return prediction

    def set_smoothed_state(self, state: NavState) -> None:
        """Replaces the last frame's state with the smoother's."""
        self.propagator = self.propagator.replace_state(state)

    def record_frame(self, time: FrameTime, state: NavState, has_inliers: bool, coast_duration_s: float) -> None:
        if has_inliers:
            self.angular_rate = AngularRate(self.propagator.state, state, 1 / time.period_s)
        else:
            self.angular_rate = self.angular_rate.apply_decay(time.period_s)
        hold_ns = time.imu_time_ns + round((self._config.max_coast_s - coast_duration_s) * 1e9)
        self.propagator = ImuPropagator(time.imu_time_ns, state, hold_ns)

    def extrapolate_state(self, stamp_ns: int, is_imu_accepted: bool) -> tuple[NavState, MotionSegment]:
        """Dead reckoning from the last frame to `stamp_ns`."""
        time_ns, imu = self.compute_imu_time_ns(stamp_ns), self._model.imu
        cache_limit_ns = min(stamp_ns, int(imu.stamps_ns[-1]) if len(imu) else 0) if self._config.use_imu else time_ns
        create_segment = functools.partial(self._create_segment, stamp_ns, is_imu_accepted)
        return self.propagator.propagate_to(time_ns, create_segment, cache_limit_ns)

    def _create_segment(self, horizon_ns: int, is_imu_accepted: bool, begin_ns: int, end_ns: int) -> MotionSegment:
        model, start = self._model, self.propagator
        if is_imu_accepted and (segment := model.preintegrate_imu(begin_ns, end_ns, horizon_ns, start.state.bias)):
            return segment
        rate = self.angular_rate.compute_rate((begin_ns - start.time_ns) * 1e-9)
        return model.predict_constant_velocity((end_ns - begin_ns) * 1e-9, rate)
