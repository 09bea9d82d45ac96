"""Options for opening a recording."""

from dataclasses import dataclass
from pathlib import Path

from cunls_ros.sensors.sequence import MODES


@dataclass(frozen=True)
class SourceOptions:
    """A reader ignores the options that do not apply to its format."""

    mode: str = "auto"  # "auto" prefers stereo if there is also depth
    images: bool = True  # false when the matches come from a tracks file
    calibration: Path | None = None  # replaces the recording's calibration
    make_imu: bool = False  # TartanAir: synthesize the IMU from the poses, even if one is recorded
    imu_seed: int = 0
    sync_tolerance_ns: int = 5_000_000  # maximum stamp difference within a frame
    depth_tolerance_ns: int = 25_000_000  # replaces sync_tolerance_ns for depth, if larger
    rectified: bool = False  # the images follow CameraInfo's P, whatever their topic's name
    use_imu: bool = True  # if false, the IMU needs no calibration
    imu_frame: str | None = None  # replaces the frame_id of the IMU's messages
    left_topic: str | None = None
    right_topic: str | None = None
    depth_topic: str | None = None
    imu_topic: str | None = None
    gyro_topic: str | None = None  # with accel_topic, replaces imu_topic
    accel_topic: str | None = None
    truth_topic: str | None = None
    left_info_topic: str | None = None  # for a CameraInfo topic outside the namespace of its images
    right_info_topic: str | None = None
    depth_info_topic: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {self.mode!r}")
        if self.imu_seed < 0:
            raise ValueError(f"imu_seed must not be negative, got {self.imu_seed}")
