"""Synchronized frames to results to sinks. The commands, replays and the live nodes all run these stages.

    Synchronizer -> TrackerStage -> OdometryStage -> sinks

The nodes run one stage each, with a synchronizer of its own. `RecordingPipeline` runs both in one process.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cunls_ros.config import Config
from cunls_ros.frontend.culling import LAG_FRAMES, CullingTracker
from cunls_ros.geometry.camera import MODELS, Camera
from cunls_ros.odometry import Estimate, Odometry
from cunls_ros.prefetch import prefetch_items
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.recording import RecordingSource
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Frame, Imu
from cunls_ros.sensors.synchronizer import SynchronizedFrame
from cunls_ros.sensors.timestamps import FRAME_POLICY, DropCallback, TimeJump

MAX_FRAMES_IN_FLIGHT = LAG_FRAMES - 1  # tracking may run this far ahead, and each inlier mask still arrives in time


@dataclass(frozen=True, eq=False)
class TrackingResult:
    matches: Matches
    track_seconds: float = math.nan  # NaN if the matches come from a file or from another process


@dataclass(frozen=True, eq=False)
class OdometryResult:
    estimate: Estimate
    tracking: TrackingResult


class Sink[R]:
    """Receives a stage's events. A subclass overrides the methods that it needs."""

    def on_imu(self, imu: Imu) -> None:
        """The stage has received these samples."""

    def on_result(self, result: R) -> None:
        """The stage has processed a frame."""

    def on_restart(self, is_continuous: bool) -> None:
        """The stage has discarded its state. `is_continuous` means that the body is still at its last pose."""


class Stage[E: CullingTracker | Odometry, I, R](ABC):
    """Runs an engine on frames with inputs of type I, restarts it, and passes its results of type R to `sinks`."""

    def __init__(self, rig: Rig, config: Config, device: str, on_drop: DropCallback) -> None:
        self.sinks: list[Sink[R]] = []
        self._config, self._device, self._on_drop = config, device, on_drop
        self.engine = self._create_engine(rig)

    def process_frame[T](self, frame: SynchronizedFrame[T], decode: Callable[[SynchronizedFrame[T]], I]) -> R | None:
        """Returns None, and calls `on_drop`, if `decode` or the engine raises ValueError."""
        self.handle_jump(frame.jump)
        self.add_imu(frame.imu)
        try:
            result = self._run_engine(decode(frame))
        except ValueError as error:
            self._on_drop(str(error), 1)
            return None
        for sink in self.sinks:
            sink.on_result(result)
        return result

    def add_imu(self, imu: Imu | None) -> None:
        if imu:
            self.engine.add_imu(imu.stamps_ns, imu.gyro, imu.accel)
            for sink in self.sinks:
                sink.on_imu(imu)

    def handle_jump(self, jump: TimeJump | None) -> None:
        """The restart rule: a backward jump restarts at the origin, and a forward jump at the last pose."""
        if jump:
            self.restart(is_continuous=jump is TimeJump.FORWARD)

    def restart(self, is_continuous: bool, rig: Rig | None = None) -> None:
        """Continues with a new engine, which has no IMU samples."""
        # Tracker.reset would continue the ids. They affect the result, which must not depend on earlier segments.
        self.engine = self._create_engine(rig or self.engine.rig)
        self._begin_segment(is_continuous)

    def _begin_segment(self, is_continuous: bool) -> None:
        for sink in self.sinks:
            sink.on_restart(is_continuous)

    @abstractmethod
    def _create_engine(self, rig: Rig) -> E: ...

    @abstractmethod
    def _run_engine(self, data: I) -> R: ...


class TrackerStage(Stage[CullingTracker, Frame, TrackingResult]):
    """Images to matches."""

    def _create_engine(self, rig: Rig) -> CullingTracker:
        return CullingTracker(rig, self._config, self._device)

    def _run_engine(self, data: Frame) -> TrackingResult:
        start_s = time.perf_counter()
        matches = self.engine.track(data.stamp_ns, data.left, data.right, data.depth)
        return TrackingResult(matches, time.perf_counter() - start_s)


class OdometryStage(Stage[Odometry, TrackingResult, OdometryResult]):
    """Matches to estimates. If the odometry loses its state, the stage restarts it at the last pose."""

    _last_stamp_ns: int | None = None  # of the last result in this segment
    _last_pose: NDArray[np.float64] | None = None

    def predict(self, stamp_ns: int) -> Estimate | None:
        """The estimate at a time after the last frame, from the IMU samples that have been added."""
        estimate = self.engine.predict(stamp_ns)
        return estimate if estimate and _is_finite(estimate) else None

    def _create_engine(self, rig: Rig) -> Odometry:
        return Odometry(rig, self._config, self._device)

    def _begin_segment(self, is_continuous: bool) -> None:
        self._last_stamp_ns, self._last_pose = None, self._last_pose if is_continuous else None
        self.engine.reset(self._last_pose)
        super()._begin_segment(is_continuous)

    def _run_engine(self, data: TrackingResult) -> OdometryResult:
        stamp_ns = data.matches.stamp_ns
        if self._last_stamp_ns and stamp_ns - self._last_stamp_ns > FRAME_POLICY.max_gap_ns:
            self._restart_unless_predictable(stamp_ns)
        try:
            estimate = self.engine.process(data.matches)
        except ValueError:
            if self._last_stamp_ns:
                self._restart_unless_predictable(self._last_stamp_ns + 1)
            raise
        if not _is_finite(estimate):
            self._begin_segment(is_continuous=True)
            raise ValueError(f"the estimate at stamp_ns {stamp_ns} is not finite; restarting the odometry")
        self._last_stamp_ns, self._last_pose = stamp_ns, estimate.world_T_body
        return OdometryResult(estimate, data)

    def _restart_unless_predictable(self, stamp_ns: int) -> None:
        """After a divergence or a very long gap, the odometry would restart by itself, but not at the last pose."""
        if self.engine.predict(stamp_ns) is None:
            self._begin_segment(is_continuous=True)


def _is_finite(estimate: Estimate) -> bool:
    arrays = estimate.world_T_body, estimate.velocity, estimate.angular_velocity
    return bool(np.isfinite(np.concatenate([*arrays, estimate.covariance, estimate.velocity_covariance], None)).all())


def make_nominal_rig(camera_model: str = "pinhole") -> Rig:
    """A rig to build kernels for while the calibration is unknown. They depend only on its camera model."""
    camera = Camera(100, 100, 64, 64, 128, 128, camera_model, (0.0,) * MODELS[camera_model][1][0])
    body_T_right = np.eye(4)
    body_T_right[0, 3] = 0.1
    return Rig(camera, np.eye(4), camera, body_T_right)


class _MaskFeedback(Sink[OdometryResult]):
    def __init__(self, tracker: TrackerStage) -> None:
        self._tracker = tracker

    def on_result(self, result: OdometryResult) -> None:
        self._tracker.engine.feed_back(result.estimate.stamp_ns, result.estimate.ids, result.estimate.inliers)


class RecordingPipeline:
    """Runs the stages on a recording. A stage whose configuration is None is omitted."""

    def __init__(
        self, source: RecordingSource, device: str, tracker_config: Config | None, odometry_config: Config | None
    ) -> None:
        self._source, self._drop_faults, self._drop_count = source, dict[str, str](), 0
        self.tracker = tracker_config and TrackerStage(source.rig, tracker_config, device, _raise_drop)
        self.odometry = odometry_config and OdometryStage(source.rig, odometry_config, device, self._count_drop)
        if self.tracker and self.odometry:
            self.odometry.sinks.append(_MaskFeedback(self.tracker))

    @property
    def dropped_frame_count(self) -> int:
        return self._source.dropped_frame_count + self._drop_count

    @property
    def faults(self) -> dict[str, str]:
        """The messages of the sensor faults so far, by name."""
        return self._drop_faults | self._source.monitor.history

    def run(self, frames: Iterable[Frame] | Iterable[Matches]) -> Iterator[Matches]:
        """Takes images, or matches if there is no tracker. Yields each frame's matches once it is processed."""
        tracked_frames = self._track_frames(frames)
        if self.tracker and self.tracker.engine.device == "cpu":  # it takes as long as the solve, and releases the GIL
            tracked_frames = prefetch_items(tracked_frames, MAX_FRAMES_IN_FLIGHT)
        for frame in tracked_frames:
            if self.odometry:
                self.odometry.process_frame(frame, _get_data)
            yield frame.data.matches

    def _track_frames(self, frames: Iterable[Any]) -> Iterator[SynchronizedFrame[TrackingResult]]:
        for frame in self._source.read_frames(frames):
            result = self.tracker.process_frame(frame, _get_data) if self.tracker else TrackingResult(frame.data)
            assert result  # the tracker raises instead of dropping a frame
            self._source.monitor.add_frame(result.matches)
            yield frame.with_data(result)

    def _count_drop(self, reason: str, count: int) -> None:
        self._drop_count += count
        self._drop_faults.setdefault("dropped_frame", reason)


def _raise_drop(reason: str, _count: int) -> None:
    """An image that the tracker rejects makes a recording invalid, like one that cannot be decoded."""
    raise ValueError(reason)


def _get_data[T](frame: SynchronizedFrame[T]) -> T:
    return frame.data
