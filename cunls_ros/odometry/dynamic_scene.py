"""The frame loop's only interface to the detection of dynamic objects and the selection of the background."""

from typing import NamedTuple

from cunls_ros.odometry.background_selection import BackgroundSelector
from cunls_ros.odometry.dynamic_objects import DynamicObjectTracker
from cunls_ros.odometry.estimator_state import TrackingMonitor
from cunls_ros.odometry.frame_time import FrameTime
from cunls_ros.odometry.imu_health import ImuEvent
from cunls_ros.odometry.landmarks import Calibration
from cunls_ros.odometry.motion import MotionModel
from cunls_ros.odometry.output import OutputFilter
from cunls_ros.odometry.pose_solver import PoseResult
from cunls_ros.odometry.propagation import ImuPropagator
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_manager import TrackManager
from cunls_ros.odometry.track_updates import ObjectPresence


class SceneUpdate(NamedTuple):
    imu_event: ImuEvent | None = None
    restart_state: NavState | None = None  # the prior of a new window, if the pose had followed a dynamic object


_NO_CHANGE = SceneUpdate()


class DynamicScene:
    """Labels tracks through `tracks`, writes `presence`, and adds the background's ambiguity to `output`."""

    def __init__(
        self,
        tracks: TrackManager,
        presence: ObjectPresence,
        calibration: Calibration,
        model: MotionModel,
        output: OutputFilter,
    ) -> None:
        self._track_stats, self._objects = tracks.stats, DynamicObjectTracker(tracks, calibration, presence)
        self._background = BackgroundSelector(self._objects, model, output)

    @property
    def may_accept_imu(self) -> bool:
        """Whether a later frame may still attribute an IMU mismatch to the current object."""
        return self._background.imu_reference is not None and self._objects.has_object

    def get_oldest_imu_time_ns(self, default_ns: int) -> int:
        """The time from which IMU samples are still needed, or `default_ns` if none are."""
        reference = self._background.imu_reference
        return reference.time_ns if reference else default_ns

    def drop_object(self) -> None:
        self._objects.drop_object()

    def update_scene(
        self, time: FrameTime, result: PoseResult, tracking: TrackingMonitor, previous: ImuPropagator, is_smoothed: bool
    ) -> SceneUpdate:
        """`previous` holds the previous frame's state, and `is_smoothed` states that the smoother has refined it."""
        objects, background, is_inertial = self._objects, self._background, result.prediction.segment.is_inertial
        has_object = objects.has_object
        if result.has_consensus and not (self._track_stats.mature_inlier_count or has_object or background.is_active):
            has_reference = is_inertial and tracking.has_tracked_in_window
            background.start_comparison(time.elapsed_s, previous if has_reference else None)
        is_imu_drift = False
        if has_object or (is_smoothed and result.has_consensus):
            may_be_imu_drift = is_inertial and tracking.is_initialized
            is_imu_drift = objects.update_labels(result.state, may_be_imu_drift, background.is_active)
        if background.is_active and (state := background.update_log_odds(time, result.state, result.has_consensus)):
            return SceneUpdate(ImuEvent.VISION_FAULT, state)
        return SceneUpdate(ImuEvent.BIAS_DRIFT) if is_imu_drift else _NO_CHANGE
