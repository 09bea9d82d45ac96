"""The estimator's state machine, and the `Status` that it reports."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from cunls_ros.config import Config
from cunls_ros.odometry.estimate import Status
from cunls_ros.odometry.frame_time import FrameTime


class EstimatorState(Enum):
    WAITING = auto()  # for the first consensus in this window; never initialized
    INITIALIZING = auto()  # tilt, velocity and biases are converging for the first time
    RUNNING = auto()  # initialized; it tracks or coasts
    LOST = auto()  # restarted after initialization, and waiting for a consensus
    REINITIALIZING = auto()


class EstimatorEvent(Enum):
    CONSENSUS = auto()  # a frame had inliers
    CONVERGED = auto()  # frames with depth were tracked for initialization_s
    RESTART = auto()  # the window and all tracks were reset


_TRANSITIONS = {
    (EstimatorState.WAITING, EstimatorEvent.CONSENSUS): EstimatorState.INITIALIZING,
    (EstimatorState.INITIALIZING, EstimatorEvent.CONVERGED): EstimatorState.RUNNING,
    (EstimatorState.INITIALIZING, EstimatorEvent.RESTART): EstimatorState.WAITING,
    (EstimatorState.RUNNING, EstimatorEvent.RESTART): EstimatorState.LOST,
    (EstimatorState.LOST, EstimatorEvent.CONSENSUS): EstimatorState.REINITIALIZING,
    (EstimatorState.REINITIALIZING, EstimatorEvent.CONVERGED): EstimatorState.RUNNING,
    (EstimatorState.REINITIALIZING, EstimatorEvent.RESTART): EstimatorState.LOST,
}


def get_next_estimator_state(state: EstimatorState, event: EstimatorEvent) -> EstimatorState:
    """A state without a transition for `event` is unchanged."""
    return _TRANSITIONS.get((state, event), state)


@dataclass(frozen=True)
class TrackingConfig:
    initialization_s: float = 0.5  # of frames whose inliers have depth
    imu_verification_s: float = 1.0  # vision detects an IMU fault from a blackout within this time after its end


_TRACKING = TrackingConfig()


class TrackingMonitor:
    """Holds the state and the timers of its events. Times are seconds since the first frame."""

    def __init__(self, config: Config) -> None:
        self._config, self.state = config, EstimatorState.WAITING
        self.has_min_inliers = False  # in the last frame
        self._last_consensus_s: float | None = None
        self._remaining_initialization_s = _TRACKING.initialization_s
        self._unaided_duration_s, self._recovery_time_s = 0.0, -math.inf

    @property
    def has_tracked(self) -> bool:
        """Whether any frame had a consensus."""
        return self._last_consensus_s is not None

    @property
    def has_tracked_in_window(self) -> bool:
        return self.state not in (EstimatorState.WAITING, EstimatorState.LOST)

    @property
    def is_initialized(self) -> bool:
        return self.state is EstimatorState.RUNNING

    @property
    def was_initialized(self) -> bool:
        return self.state not in (EstimatorState.WAITING, EstimatorState.INITIALIZING)

    def get_coast_duration_s(self, now_s: float) -> float:
        return 0.0 if self._last_consensus_s is None else now_s - self._last_consensus_s

    def get_unaided_duration_s(self, now_s: float) -> float:
        """The duration of recent coasting during which vision may have missed an IMU fault."""
        return self._unaided_duration_s if now_s < self._recovery_time_s + _TRACKING.imu_verification_s else 0.0

    def get_status(self, now_s: float, is_frame_current: bool) -> Status:
        """`is_frame_current` states that the last frame's inliers are still valid at `now_s`."""
        if self.state is EstimatorState.LOST or self.get_coast_duration_s(now_s) > self._config.lost_after_s:
            return Status.LOST
        if self.state is not EstimatorState.RUNNING:
            return Status.INITIALIZING
        return Status.TRACKING if is_frame_current and self.has_min_inliers else Status.COASTING

    def record_frame(self, time: FrameTime, inlier_count: int, has_depth: bool) -> None:
        """`inlier_count` is zero for a frame without a consensus. `has_depth` refers to the inliers."""
        self.has_min_inliers, now_s = inlier_count >= self._config.min_inliers, time.elapsed_s
        if not inlier_count:
            return
        if (gap_s := self.get_coast_duration_s(now_s) - time.period_s) > time.period_s:
            self._unaided_duration_s, self._recovery_time_s = self.get_unaided_duration_s(now_s) + gap_s, now_s
        self._last_consensus_s = now_s
        if not self.is_initialized:
            self.state = get_next_estimator_state(self.state, EstimatorEvent.CONSENSUS)
            self._remaining_initialization_s -= time.period_s * has_depth
            if self._remaining_initialization_s <= 0:
                self.state = get_next_estimator_state(self.state, EstimatorEvent.CONVERGED)

    def record_restart(self) -> None:
        self.state = get_next_estimator_state(self.state, EstimatorEvent.RESTART)
        self._remaining_initialization_s = _TRACKING.initialization_s

    def clear_unaided_duration(self) -> None:
        """Records that the output covariance now includes that duration."""
        self._unaided_duration_s = 0.0
