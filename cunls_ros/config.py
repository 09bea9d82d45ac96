"""Every parameter of the tracker and the estimator."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from cunls_ros.validation import make_range_field, validate_fields

MAX_KEYFRAMES = 9  # their dense system fits the shared memory of every GPU since Ampere


def number[T: (int, float)](default: T, low: T, high: T, description: str) -> T:
    """A numeric field with its range."""
    return make_range_field(default, low, high, description=description)


def switch(default: bool, description: str) -> bool:
    """A boolean field."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class Parameters:
    """Checks the types, ranges and choices of a subclass's fields."""

    def __post_init__(self) -> None:
        validate_fields(self)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Raises a ValueError that names the first unknown or invalid parameter."""
        known = [item.name for item in fields(cls)]
        for name in values:
            if name not in known:
                close = difflib.get_close_matches(str(name).lower(), known, 1)
                raise ValueError(f"unknown parameter {name!r}" + (f"; did you mean {close[0]}?" if close else ""))
        return cls(**values)


@dataclass(frozen=True)
class Config(Parameters):
    """Flat, so that each field is one ROS parameter. All published results use the defaults."""

    # Tracker
    max_features: int = number(200, 10, 2000, "Number of tracks that the tracker maintains.")
    feature_spacing_px: int = number(15, 3, 200, "Minimum distance between a new feature and any other.")

    # Sensors
    use_imu: bool = switch(True, "Fuse the IMU. Otherwise a constant-velocity prior connects the frames.")
    gyro_noise_density: float = number(0.0, 0.0, 1.0, "rad/s/sqrt(Hz); 0 uses the calibration's value.")
    accel_noise_density: float = number(0.0, 0.0, 10.0, "m/s^2/sqrt(Hz); 0 uses the calibration's value.")
    gyro_random_walk: float = number(0.0, 0.0, 1.0, "rad/s^2/sqrt(Hz); 0 uses the calibration's value.")
    accel_random_walk: float = number(0.0, 0.0, 10.0, "m/s^3/sqrt(Hz); 0 uses the calibration's value.")
    motion_turn_density: float = number(0.3, 1e-3, 10.0, "rad/s/sqrt(Hz); rotation noise without an IMU.")
    motion_accel_density: float = number(2.0, 1e-2, 100.0, "m/s^2/sqrt(Hz); acceleration noise without an IMU.")
    gravity: float = number(9.81, 0.1, 30.0, "Local gravity in m/s^2.")
    pixel_sigma: float = number(0.5, 0.01, 20.0, "Initial noise of a match at pyramid level 0, in pixels.")
    adapt_noise: bool = switch(True, "Adapt the pixel noise to the residuals, and the IMU noise to vibration.")
    level_scale: float = number(1.2, 1.0, 4.0, "Factor on the pixel noise per pyramid level.")
    inverse_depth_sigma: float = number(3e-3, 1e-5, 1.0, "Noise of 1 / depth in 1/m: 3e-3 is 12 mm at 2 m.")
    max_depth_m: float = number(100.0, 0.1, 1e4, "A larger depth is ignored, which leaves a monocular match.")
    extrinsic_sigma_rad: float = number(2e-3, 0.0, 0.2, "Prior sigma of the camera-IMU rotation; 0 fixes it.")
    extrinsic_sigma_m: float = number(2e-3, 0.0, 0.5, "Prior sigma of the camera-IMU translation; 0 fixes it.")
    time_offset_sigma_s: float = number(0.01, 0.0, 0.1, "Prior sigma of the camera-IMU time offset; 0 fixes it.")

    # Estimator
    keyframes: int = number(9, 3, MAX_KEYFRAMES, "Number of keyframes in the smoother's window.")
    keyframe_interval_s: float = number(0.09, 0.0, 1.0, "A frame this long after the last keyframe is a keyframe.")
    probation_s: float = number(0.5, 0.0, 2.0, "Time that a new track must be static before it affects the pose.")
    huber_sigmas: float = number(2.5, 0.1, 1e6, "Error in sigmas at which the Huber loss becomes linear.")
    hold_standstill: bool = switch(True, "Stop drift while the body stays within 2 mm and 0.03 degrees for a window.")
    use_ransac: bool = switch(True, "Reject outliers by RANSAC. Otherwise only the prediction's gate rejects them.")
    reject_outliers: bool = switch(True, "Reject outliers. Otherwise only the Huber loss limits their effect.")
    inlier_quantile: float = number(0.99, 0.5, 0.999999, "Fraction of correct matches inside a chi-squared gate.")
    min_inliers: int = number(6, 3, 1000, "With fewer inliers the status is COASTING.")
    lost_after_s: float = number(2.0, 0.0, 3600.0, "After coasting this long, the status is LOST.")
    max_coast_s: float = number(5.0, 0.1, 20.0, "After coasting this long, the position is held until matches return.")
    seed: int = number(0, 0, 2**31 - 1, "Seed of RANSAC's sampling.")
