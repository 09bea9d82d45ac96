"""The odometry stage on FeatureMatches messages, with the base's state in the odom frame as its output."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cunls_ros.geometry.conversions import compute_yaw_alignment
from cunls_ros.nodes.base_state import Array, BaseState, compute_base_state, compute_body_velocity
from cunls_ros.nodes.live_pipeline import LivePipeline
from cunls_ros.nodes.rig_resolver import ResolvedRig
from cunls_ros.odometry import Estimate
from cunls_ros.pipeline import OdometryResult, OdometryStage, Sink, TrackingResult
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.monitor import SensorMonitor
from cunls_ros.sensors.sequence import Imu
from cunls_ros.sensors.synchronizer import SynchronizedFrame
from cunls_ros.settings import Settings

_IMU_STARTUP_NS = 250_000_000  # subscriptions connect one after another, so the first frames may precede the IMU


@dataclass(frozen=True, eq=False)
class OdometryOutput:
    estimate: Estimate
    state: BaseState
    base_frame: str
    odom_T_world: Array
    frame: SynchronizedFrame[Any] | None  # None for a prediction


def _decode_matches(frame: SynchronizedFrame[Any]) -> TrackingResult:
    message = frame.data
    optional_fields = message.right_pixels, message.depths, message.levels
    right_pixels, depths, levels = (np.asarray(values) if len(values) else None for values in optional_fields)
    ids, pixels = np.asarray(message.ids), np.asarray(message.pixels)
    return TrackingResult(Matches(frame.stamp_ns, ids, pixels, right_pixels, depths, levels))


class OdometryPipeline(LivePipeline[OdometryStage, OdometryOutput], Sink[OdometryResult]):
    """After each restart, the odometry's world frame is aligned with the odom frame at the first pose."""

    def __init__(self, settings: Settings, diagnostics: Diagnostics) -> None:
        super().__init__(OdometryStage, settings, diagnostics)
        self.restart_count = self._first_imu_ns = 0
        self.last_output: OdometryOutput | None = None  # of the latest frame since the last restart
        self._initial_pose: Array | None = None  # odom_T_base at the first frame after a restart; None is the origin
        self._monitor = SensorMonitor(self.rig, settings.use_imu)
        self._unmonitored_matches: Matches | None = None
        self.stage.sinks.append(self)

    def process_next_frame(self) -> OdometryOutput | None:
        # The previous frame is monitored now, after its pose has been published, to keep the latency low.
        if matches := self._unmonitored_matches:
            self._unmonitored_matches = None
            self._monitor.add_frame(matches)
            for name, message in self._monitor.faults.items():
                if name != "imu_coverage":  # the synchronizer reports it more precisely, from the arrival times
                    self.diagnostics.report_fault(name, message)
        return super().process_next_frame()

    def check_faults(self) -> None:
        super().check_faults()
        base_frame = self.resolved.base_frame if self.resolved and self.settings.publish_odom_to_base_tf else ""
        if base_frame and (parent := self.resolver.tree.get_parent(base_frame)):
            fix = "remove that link, choose another base_frame, or set publish_odom_to_base_tf to false"
            self.diagnostics.report_fault("two parents", f"TF already gives {base_frame} the parent {parent}: {fix}")

    def reset(self, odom_T_base: Array | None = None) -> None:
        """Restarts at the origin or at `odom_T_base`, and discards the queued frames."""
        self.synchronizer.discard_frames()
        self.restart(is_continuous=False)
        self._initial_pose = odom_T_base

    def add_twist(self, stamp_ns: int, frame_id: str, twist: Array, covariance: Array) -> None:
        """Adds the twist of the frame `frame_id`, as another odometry measures it."""
        if self.resolved is None:
            return
        try:
            body_T_frame = self.resolved.body_T_base
            if frame_id and frame_id != self.resolved.base_frame:
                body_T_frame = body_T_frame @ self.resolver.tree.lookup_transform(self.resolved.base_frame, frame_id)
            velocity, velocity_covariance = compute_body_velocity(body_T_frame, twist, covariance)
            noise_covariance = self.settings.wheel_velocity_sigma**2 * np.eye(3)
            self.stage.engine.add_velocity(stamp_ns, velocity, velocity_covariance + noise_covariance)
        except ValueError as error:
            self.diagnostics.report_drop("wheel odometry", str(error))

    def predict(self, stamp_ns: int) -> OdometryOutput | None:
        """The state propagated from the last frame to `stamp_ns`."""
        if self.last_output is None or self.resolved is None or stamp_ns <= self.last_output.estimate.stamp_ns:
            return None
        self.feed_imu()
        estimate = self.stage.predict(stamp_ns)
        return _make_output(estimate, self.resolved, self.last_output.odom_T_world, None) if estimate else None

    def on_imu(self, imu: Imu) -> None:
        self._monitor.add_imu(imu.stamps_ns, imu.gyro, imu.accel)
        self._first_imu_ns = self._first_imu_ns or int(imu.stamps_ns[0])

    def on_result(self, result: OdometryResult) -> None:
        self._unmonitored_matches = result.tracking.matches
        is_imu_starting = result.estimate.stamp_ns < self._first_imu_ns + _IMU_STARTUP_NS
        for fault in result.estimate.faults:
            if not (is_imu_starting and fault.startswith("imu_gap")):
                self.diagnostics.report_fault(*fault.split(": ", 1))

    def on_restart(self, is_continuous: bool) -> None:
        self._monitor, self._unmonitored_matches = SensorMonitor(self.rig, self.settings.use_imu), None
        self._first_imu_ns = 0
        if self.last_output:
            self.restart_count += 1
            self._initial_pose, self.last_output = self.last_output.state.odom_T_base, None
        if not is_continuous:
            self._initial_pose = None

    def _process_frame(self, frame: SynchronizedFrame[Any], resolved: ResolvedRig) -> OdometryOutput | None:
        if not (result := self.stage.process_frame(frame, _decode_matches)):
            return None
        estimate, last_output = result.estimate, self.last_output
        odom_T_world = last_output.odom_T_world if last_output else self._align_world(estimate, resolved)
        self.last_output = _make_output(estimate, resolved, odom_T_world, frame)
        return self.last_output

    def _align_world(self, estimate: Estimate, resolved: ResolvedRig) -> Array:
        if self._initial_pose is None and np.allclose(resolved.body_T_base, np.eye(4)):
            return np.eye(4)  # the odometry's own origin, so that the poses equal those of `cunls-ros run`
        odom_T_base = np.eye(4) if self._initial_pose is None else self._initial_pose
        return compute_yaw_alignment(odom_T_base, estimate.world_T_body @ resolved.body_T_base)


def _make_output(
    estimate: Estimate, resolved: ResolvedRig, odom_T_world: Array, frame: SynchronizedFrame[Any] | None
) -> OdometryOutput:
    state = compute_base_state(estimate, odom_T_world, resolved.body_T_base)
    return OdometryOutput(estimate, state, resolved.base_frame, odom_T_world, frame)
