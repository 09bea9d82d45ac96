"""Runs a stage of the pipeline on messages, whose calibration arrives, and may change, at run time."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from cunls_ros.geometry.camera import MODELS
from cunls_ros.nodes.rig_resolver import ResolvedRig, RigResolver, is_same_rig
from cunls_ros.pipeline import Stage, make_nominal_rig
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.synchronizer import SynchronizedFrame, Synchronizer
from cunls_ros.settings import Settings


class LivePipeline[S: Stage[Any, Any, Any], R](ABC):
    """Add messages to `synchronizer` and `resolver`, and call `process_next_frame` until it returns None."""

    def __init__(self, stage_type: type[S], settings: Settings, diagnostics: Diagnostics) -> None:
        self.settings, self.diagnostics = settings, diagnostics
        self.synchronizer = Synchronizer[Any](settings.get_synchronizer_config(), diagnostics)
        self.resolver = RigResolver(settings)
        self.resolved: ResolvedRig | None = None
        # The kernels of every camera model are built now, so that no frame waits for the compiler.
        for model in MODELS:
            self.rig = make_nominal_rig(model)
            self.rig.left.normalize([0.0, 0.0])  # the calibration checks use this kernel
            self.stage = stage_type(self.rig, settings, settings.device, partial(diagnostics.report_drop, "frames"))
        self._calibration_error = ""
        self._start_s = diagnostics.clock()

    @property
    def device_reason(self) -> str | None:
        reason: str | None = self.stage.engine.device_reason
        return reason

    def process_next_frame(self) -> R | None:
        """Processes the oldest frame, if it is ready."""
        if self.resolver.has_changed:
            self._update_calibration()
        if jump := self.synchronizer.pop_jump():  # at once, so that no prediction crosses the jump
            self.diagnostics.report_fault("jump", f"the stamps jumped {jump.value}; restarting")
            self.stage.handle_jump(jump)
        while self.resolved and (frame := self.synchronizer.pop_frame()):
            if result := self._process_frame(frame, self.resolved):
                return result
        return None

    def restart(self, is_continuous: bool, rig: Rig | None = None) -> None:
        """Restarts the stage, which then receives the retained IMU samples again."""
        self.stage.restart(is_continuous, rig)
        self.synchronizer.rewind_imu()

    def feed_imu(self) -> None:
        """Passes the new IMU samples to the stage without waiting for a frame."""
        self.stage.add_imu(self.synchronizer.pop_imu())

    def check_faults(self) -> None:
        """Call it periodically: it reports why the pipeline cannot start."""
        if self._calibration_error and self.diagnostics.clock() - self._start_s > self.settings.silence_timeout_s:
            self.diagnostics.report_fault("calibration", self._calibration_error)

    @abstractmethod
    def _process_frame(self, frame: SynchronizedFrame[Any], resolved: ResolvedRig) -> R | None:
        """Returns None for a dropped frame."""

    def _update_calibration(self) -> None:
        try:
            self.resolved, self._calibration_error = self.resolver.resolve(), ""
        except ValueError as error:
            self.resolved, self._calibration_error = None, str(error)
            return
        self.diagnostics.clear_fault("calibration")
        self.synchronizer.imu_R_accel = self.resolved.imu_R_accel
        if not is_same_rig(self.rig, self.resolved.rig):
            self.rig = self.resolved.rig
            self.synchronizer.imu_lead_ns = self.rig.imu_lead_ns
            self.restart(is_continuous=True, rig=self.rig)
