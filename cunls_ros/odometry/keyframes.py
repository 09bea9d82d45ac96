"""The frame loop's only interface to the smoother, and the rule for choosing keyframes."""

from dataclasses import dataclass

import numpy as np

from cunls_ros.config import Config
from cunls_ros.odometry.frame_time import FrameTime
from cunls_ros.odometry.motion import MotionModel, MotionSegment
from cunls_ros.odometry.pose_solver import PoseResult
from cunls_ros.odometry.smoother import FixedLagSmoother, SmootherResult
from cunls_ros.odometry.smoother_kernel import MAX_OBSERVED
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_table import Track
from cunls_ros.odometry.track_updates import TrackStats


@dataclass(frozen=True)
class KeyframeConfig:
    """Conditions for a keyframe besides Config.keyframe_interval_s."""

    min_window_fraction: float = 0.6  # of the inliers; with fewer in the window, the frame becomes a keyframe
    sufficient_window_count: int = MAX_OBSERVED // 2  # unless this many are in the window
    max_coast_s: float = 0.3  # a consensus after a longer time without one becomes a keyframe, to correct the velocity
    max_staleness_s: float = 2e-4  # a segment whose last reading was extrapolated further is preintegrated again


KEYFRAMES = KeyframeConfig()


class KeyframeManager:
    """Smoothing is asynchronous: `start_window` and `add_keyframe` launch it, and `collect_result` waits for it."""

    state: NavState  # of the newest keyframe: from RANSAC until the smoother's result is collected

    def __init__(self, smoother: FixedLagSmoother, model: MotionModel, config: Config) -> None:
        self._smoother, self._model, self._config = smoother, model, config
        self.calibration = smoother.calibration
        self.time = FrameTime(0, 0, 0.0, 0.0)  # of the newest keyframe
        self.previous_imu_time_ns = 0  # of the keyframe before it; IMU samples since then may be read again
        self.has_pending_result = False
        self._segment: MotionSegment | None = None  # between those two keyframes
        self._consecutive_consensus_count = 0

    def reset_calibration(self) -> None:
        self._smoother.reset_calibration()

    def is_keyframe_due(self, time: FrameTime, stats: TrackStats) -> bool:
        age_s = (time.imu_time_ns - self.time.imu_time_ns) * 1e-9
        min_window_count = min(KEYFRAMES.min_window_fraction * stats.inlier_count, KEYFRAMES.sufficient_window_count)
        return bool(age_s >= self._config.keyframe_interval_s or stats.window_inlier_count < min_window_count)

    def start_window(self, time: FrameTime, state: NavState, table: Track) -> None:
        """Discards all keyframes, and starts with the prior `state`. The tracks in `table` must have been reset."""
        self._smoother.start_window(state)
        self._segment, self._consecutive_consensus_count, self.previous_imu_time_ns = None, 0, time.imu_time_ns
        self._launch_update(time, state, table)

    def add_keyframe(self, time: FrameTime, result: PoseResult, table: Track) -> None:
        """RANSAC's state is only the initial value, so that no measurement is counted twice."""
        smoother, segment, previous = self._smoother, result.prediction.segment, self._segment
        # The previous segment may have been preintegrated before its last samples arrived or the biases converged.
        if (
            previous
            and previous.is_inertial
            and (previous.staleness_s > KEYFRAMES.max_staleness_s or not smoother.is_full)
        ):
            interval_ns = self.previous_imu_time_ns, self.time.imu_time_ns
            previous = self._model.preintegrate_imu(*interval_ns, time.stamp_ns, self.state.bias) or previous
        smoother.add_keyframe(result.state, segment, previous or MotionSegment())
        if segment.is_inertial:
            self._model.adapt_noise(segment)
        self._segment, self.previous_imu_time_ns = segment, self.time.imu_time_ns
        self._consecutive_consensus_count = self._consecutive_consensus_count + 1 if result.has_consensus else 0
        is_window_tracked = smoother.is_full and self._consecutive_consensus_count >= smoother.keyframe_count
        if self._config.hold_standstill and is_window_tracked:
            smoother.add_zero_motion_factor()
        self._launch_update(time, result.state, table)

    def _launch_update(self, time: FrameTime, state: NavState, table: Track) -> None:
        self._smoother.launch_update(table)
        self.time, self.state, self.has_pending_result = time, state, True

    def collect_result(self) -> SmootherResult | None:
        """Returns None if the smoother diverged. Raises LinAlgError if it diverged at the first keyframe."""
        self.has_pending_result = False
        if result := self._smoother.collect_result(self.state):
            self.state = result.state
        elif self._smoother.keyframe_count == 1:
            raise np.linalg.LinAlgError("the smoother diverged at its first keyframe")
        return result
