"""The tracker stage on image messages."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cunls_ros.io.depth_resampling import resample_depth
from cunls_ros.io.messages import convert_image_to_gray, convert_image_to_meters
from cunls_ros.nodes.live_pipeline import LivePipeline
from cunls_ros.nodes.rig_resolver import ResolvedRig
from cunls_ros.pipeline import TrackerStage
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Frame
from cunls_ros.sensors.synchronizer import SynchronizedFrame
from cunls_ros.settings import Settings


@dataclass(frozen=True, eq=False)
class TrackerOutput:
    frame: SynchronizedFrame[Any]
    matches: Matches
    image_pixels: NDArray[np.floating[Any]]  # the matches' positions in the left image


def _shift_matches(matches: Matches, rig: Rig, nominal_rig: Rig) -> Matches:
    """From a rectified ROI to CameraInfo's raw ROI, which is the only one that the odometry node knows."""
    if (rig.left, rig.right) == (nominal_rig.left, nominal_rig.right):
        return matches
    pixels = matches.pixels + np.array([nominal_rig.left.cx - rig.left.cx, nominal_rig.left.cy - rig.left.cy], "f4")
    if (right_pixels := matches.right_pixels) is not None and rig.right and (right := nominal_rig.right):
        right_pixels = right_pixels + np.array([right.cx - rig.right.cx, right.cy - rig.right.cy], "f4")
    return replace(matches, pixels=pixels, right_pixels=right_pixels)


class TrackerPipeline(LivePipeline[TrackerStage, TrackerOutput]):
    def __init__(self, settings: Settings, diagnostics: Diagnostics) -> None:
        super().__init__(TrackerStage, settings, diagnostics)

    def _update_calibration(self) -> None:
        super()._update_calibration()
        self.synchronizer.select_secondary_streams("right" if self.rig.right else "depth")

    def _process_frame(self, frame: SynchronizedFrame[Any], resolved: ResolvedRig) -> TrackerOutput | None:
        if not (result := self.stage.process_frame(frame, lambda frame: self._decode_images(frame, resolved))):
            return None
        matches = result.matches
        return TrackerOutput(frame, _shift_matches(matches, self.stage.engine.rig, resolved.rig), matches.pixels)

    def _decode_images(self, frame: SynchronizedFrame[Any], resolved: ResolvedRig) -> Frame:
        left, right, depth = convert_image_to_gray(frame.data), None, None
        if "right" in frame.secondaries:
            right = convert_image_to_gray(frame.secondaries["right"])
        self._update_roi(resolved.rig, left, right)
        if "depth" in frame.secondaries:
            depth = convert_image_to_meters(frame.secondaries["depth"])
            depth = resample_depth(depth, resolved.depth_camera, self.stage.engine.rig.left)
        return Frame(frame.stamp_ns, left, right, depth)

    def _update_roi(self, nominal_rig: Rig, left: NDArray[np.uint8], right: NDArray[np.uint8] | None) -> None:
        """Restarts the tracker if the images' sizes imply another ROI than its rig has."""
        current_rig = self.stage.engine.rig
        right_shape = None if right is None else right.shape
        if right is None and current_rig.right:
            right_shape = current_rig.right.height, current_rig.right.width
        rig = self.resolver.fit_rig_to_images(nominal_rig, left.shape, right_shape)
        if (rig.left, rig.right) != (current_rig.left, current_rig.right):
            self.restart(is_continuous=True, rig=rig)
            self.feed_imu()
