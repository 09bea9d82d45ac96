"""Decides which of two motions is the static background when no mature track exists: at the start or after a blackout.

Cameras and an IMU cannot distinguish an object at constant velocity from the background. RANSAC chooses the larger
group. The probability of a wrong choice is added to the covariance, and the two are swapped if the evidence reverses.
"""

import math
from dataclasses import dataclass

import numpy as np

from cunls_ros.odometry.dynamic_objects import DynamicObjectTracker
from cunls_ros.odometry.frame_time import FrameTime
from cunls_ros.odometry.motion import MotionModel
from cunls_ros.odometry.output import OUTPUT, OutputFilter
from cunls_ros.odometry.propagation import ImuPropagator
from cunls_ros.odometry.state import NavState, Prediction
from cunls_ros.odometry.track_updates import TRACKS


@dataclass(frozen=True)
class BackgroundConfig:
    comparison_s: float = 1.0  # an object that appears later has entered a view of the background
    min_observation_s: float = 0.12  # until the object's velocity is known
    absence_log_odds_rate: float = 6.0  # 1/s, while only the object is visible
    imu_variance_scale: float = 1.5  # on the velocity covariance of dead reckoning
    max_velocity_change: float = 0.5  # fraction; an object whose velocity changes more is not the background


_BACKGROUND = BackgroundConfig()


class BackgroundSelector:
    """Log-odds are in favor of the hypothesis that the dynamic object is the background."""

    def __init__(self, objects: DynamicObjectTracker, model: MotionModel, output: OutputFilter) -> None:
        self._objects, self._model, self._output = objects, model, output
        self.is_active = False
        self.imu_reference: ImuPropagator | None = None

    def start_comparison(self, now_s: float, imu_reference: ImuPropagator | None) -> None:
        """Starts at a consensus without mature tracks. `imu_reference` holds the state before it, if that is known."""
        self.is_active, self.imu_reference = True, imu_reference
        self._comparison_end_s, self._last_update_s = now_s + _BACKGROUND.comparison_s, now_s
        self._log_odds = self._max_log_size_ratio = -math.inf
        self._initial_velocity, self._displacement = np.zeros(3), np.zeros(3)  # of the object

    def update_log_odds(self, time: FrameTime, state: NavState, has_consensus: bool) -> NavState | None:
        """If the object is the background, swaps the two and returns the state that replaces `state`."""
        objects, now_s = self._objects, time.elapsed_s
        if not (is_comparing := now_s < self._comparison_end_s):
            self.imu_reference = None
        if not objects.has_object:
            self._output.commit_ambiguity()
            self._displacement[:], self.is_active = 0, is_comparing
            return None
        velocity, imu_state = objects.velocity.copy(), self._propagate_reference(time)
        period_s, self._last_update_s = now_s - self._last_update_s, now_s
        self._displacement += velocity * period_s
        max_velocity_change = _BACKGROUND.max_velocity_change * np.linalg.norm(self._initial_velocity)
        if is_comparing:
            self._compare_motions(state, imu_state)
        elif np.linalg.norm(velocity - self._initial_velocity) > max_velocity_change:
            self._log_odds = -math.inf
        elif objects.last_detection_s == now_s and not has_consensus:
            self._log_odds += _BACKGROUND.absence_log_odds_rate * period_s
        has_imu_evidence = imu_state and now_s > objects.first_detection_s + _BACKGROUND.min_observation_s
        if self._log_odds > (0 if has_imu_evidence else TRACKS.log_odds_threshold):
            return self._swap_background(now_s, state, imu_state)
        sqrt_probability = math.sqrt((1 + math.tanh(self._log_odds / 2)) / 2)
        self._output.set_ambiguity(velocity * sqrt_probability, self._displacement * sqrt_probability)
        return None

    def _propagate_reference(self, time: FrameTime) -> NavState | None:
        if not (reference := self.imu_reference):
            return None
        segment = self._model.preintegrate_imu(reference.time_ns, time.imu_time_ns, time.stamp_ns, reference.state.bias)
        return Prediction(reference.state, segment).end if segment else None

    def _compare_motions(self, state: NavState, imu_state: NavState | None) -> None:
        """Sets the log-odds from the two groups' sizes, and from their consistency with dead reckoning."""
        self._initial_velocity = velocity = self._objects.velocity.copy()
        self._max_log_size_ratio = log_ratio = max(self._max_log_size_ratio, self._objects.log_size_ratio)
        self._log_odds = log_ratio * (1 + abs(log_ratio) / 2)  # a small group is rarely the background
        if imu_state:
            covariance = _BACKGROUND.imu_variance_scale * imu_state.compute_velocity_covariance()
            covariance += state.compute_velocity_covariance()
            covariance += np.eye(3) * (OUTPUT.object_velocity_error**2 * velocity @ velocity)
            innovation = state.velocity - imu_state.velocity
            self._log_odds += np.linalg.solve(covariance, velocity) @ (innovation - velocity / 2)

    def _swap_background(self, now_s: float, state: NavState, imu_state: NavState | None) -> NavState:
        output, velocity = self._output, self._objects.velocity.copy()
        # Dead reckoning corrects a short error. A longer one would cause a large step, so it stays in the covariance.
        corrected = imu_state or state.replace(velocity=state.velocity - velocity)
        output.smooth_correction(now_s, corrected.pose[:3, 3] - state.pose[:3, 3])
        output.set_ambiguity(velocity, self._displacement * (not imu_state))
        output.commit_ambiguity()
        output.add_window_covariance(corrected)
        self._objects.swap_background()
        self._log_odds, self._initial_velocity, self._displacement = -self._log_odds, -velocity, np.zeros(3)
        self._comparison_end_s, self.imu_reference = now_s, None
        return corrected.fix_gauge(keep_velocity=True)
