"""Detects camera faults, and formats all faults for `Estimate.faults`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from cunls_ros.geometry import Array
from cunls_ros.odometry.observations import ObservationStats


class Fault(Enum):
    """Diagnostics only: the estimator never reads them. The name is public in lower case; the value is the message."""

    IMU_GAP = "IMU samples are missing or out of range, so only vision is used; check the topic, rate and clock"
    IMU_OVERRULED = "the IMU disagrees with vision and is ignored; check its units, range and the camera's extrinsic"
    FROZEN_IMAGE = "the image does not change while the body moves; check the camera driver"
    NO_DEPTH = "no match has a depth, so only the IMU provides scale; check the right or depth image and the baseline"
    FEW_INLIERS = "too few matches are inliers, so the pose is a prediction; check the view, exposure and calibration"
    DIVERGED = "the smoother diverged and was restarted; check the calibration and the IMU's units"


def format_faults(faults: Iterable[Fault]) -> tuple[str, ...]:
    return tuple(sorted([f"{fault.name.lower()}: {fault.value}" for fault in faults]))


@dataclass(frozen=True)
class CameraFaultConfig:
    repeated_fraction: float = 0.9  # of the continued tracks: with more at the same pixel, the image is repeated
    min_speed: float = 0.05  # m/s and rad/s: a repeated image at a higher speed is frozen
    depth_timeout_s: float = 0.4  # depth may arrive at a lower rate than the images


_CAMERA_FAULTS = CameraFaultConfig()


def is_moving(velocity: Array, angular_velocity: Array) -> bool:
    return bool(np.linalg.norm([velocity, angular_velocity], axis=1).max() > _CAMERA_FAULTS.min_speed)


class CameraFaultDetector:
    def __init__(self, min_track_count: int) -> None:
        self._min_track_count, self._no_depth_duration_s = min_track_count, 0.0
        self.is_frozen = False

    @property
    def is_depth_missing(self) -> bool:
        return self._no_depth_duration_s > _CAMERA_FAULTS.depth_timeout_s

    def is_image_repeated(self, stats: ObservationStats) -> bool:
        """Whether nearly all tracks are at the same pixel as before."""
        count = stats.continued_count
        return bool(
            count >= self._min_track_count and stats.stationary_count > _CAMERA_FAULTS.repeated_fraction * count
        )

    def update_freeze(self, stats: ObservationStats, is_body_moving: bool) -> None:
        """A freeze starts with a repeated image during motion, and ends when continued tracks move."""
        if self.is_image_repeated(stats):
            self.is_frozen |= is_body_moving
        elif stats.continued_count:
            self.is_frozen = False

    def update_depth_timer(self, period_s: float, has_depth: bool, has_min_inliers: bool) -> None:
        self._no_depth_duration_s = 0.0 if has_depth else self._no_depth_duration_s + period_s * has_min_inliers
