"""The parameters of the nodes and the commands: those of the odometry, and those of its inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cunls_ros.config import Config, Parameters, number, switch
from cunls_ros.datasets import Sequence, open_sequence
from cunls_ros.io.configuration import ROS_RESERVED_PARAMETERS, read_parameters
from cunls_ros.sensors.pairing import get_tolerance_ns
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import MODES
from cunls_ros.sensors.synchronizer import SynchronizerConfig

_IGNORED_PARAMETERS = ("config", *ROS_RESERVED_PARAMETERS)
DEVICES = ("auto", "cuda", "cpu")
QOS_PROFILES = ("AUTO", "SENSOR_DATA", "DEFAULT")


def string_field(default: str, description: str, choices: tuple[str, ...] = ()) -> str:
    return field(default=default, metadata={"description": description} | ({"choices": choices} if choices else {}))


@dataclass(frozen=True)
class Settings(Config):
    """Parameters that Isaac ROS Visual SLAM also has use its names."""

    device: str = string_field("auto", "The compute device; auto selects CUDA if it is usable.", DEVICES)
    calibration: str = string_field("", "A Kalibr or camera_info file, or an EuRoC directory, instead of CameraInfo.")
    mode: str = string_field("auto", "The camera type; auto selects stereo if there is a right camera.", MODES)
    rectified_images: bool = switch(False, "Images follow CameraInfo's P. Implied by a left_image_topic named rect.")
    time_offset_s: float = number(0.0, -1.0, 1.0, "t_imu = t_camera + offset, if known; 0 uses the calibration's.")

    odom_frame: str = string_field("odom", "The fixed frame of the outputs.")
    base_frame: str = string_field(
        "", "The frame whose pose is published; empty uses the root of the IMU's static TF tree."
    )
    imu_frame: str = string_field("", "The IMU's frame; empty uses the frame_id of the IMU's messages.")
    publish_odom_to_base_tf: bool = switch(True, "Broadcast the pose on /tf.")
    wheel_velocity_sigma: float = number(0.05, 1e-4, 100.0, "Noise in m/s added to the wheel odometry's covariance.")
    path_max_size: int = number(1024, 1, 100_000, "Maximum number of poses in the path.")

    left_image_topic: str = string_field("left/image", "Images of the left or only camera.")
    right_image_topic: str = string_field("right/image", "Images of the right camera.")
    depth_image_topic: str = string_field("depth/image", "Depth, registered to the left image.")
    left_camera_info_topic: str = string_field("left/camera_info", "CameraInfo of the left camera.")
    right_camera_info_topic: str = string_field("right/camera_info", "CameraInfo of the right camera.")
    depth_camera_info_topic: str = string_field(
        "depth/camera_info", "CameraInfo of the depth image, for validation and resampling."
    )
    imu_topic: str = string_field("imu", "Gyro and accelerometer in one message.")
    gyro_topic: str = string_field(
        "", "The gyro's Imu messages, with accel_topic instead of imu_topic; empty for none."
    )
    accel_topic: str = string_field(
        "", "The accelerometer's Imu messages, which are interpolated at the gyro's stamps."
    )
    wheel_odometry_topic: str = string_field(
        "", "A nav_msgs/Odometry whose velocity is fused as a prior; empty for none."
    )
    image_transport: str = string_field(
        "raw", "With compressed, the left and right images come from <topic>/compressed.", ("raw", "compressed")
    )

    image_qos: str = string_field("AUTO", "QoS of images, CameraInfo and matches.", QOS_PROFILES)
    imu_qos: str = string_field("SENSOR_DATA", "QoS of the IMU and wheel odometry.", QOS_PROFILES)
    image_buffer_size: int = number(50, 2, 1000, "Capacity of the frame queue; the oldest frame is dropped.")
    imu_buffer_size: int = number(4000, 50, 100_000, "Capacity of the IMU queue.")
    sync_matching_threshold_ms: float = number(5.0, 0.0, 1000.0, "Images this close in time belong to one frame.")
    depth_matching_threshold_ms: float = number(25.0, 0.0, 1000.0, "Replaces that threshold for depth, if larger.")
    max_wait_ms: float = number(200.0, 0.0, 60_000.0, "How long a frame waits for its IMU samples and other images.")
    silence_timeout_s: float = number(3.0, 0.1, 3600.0, "An input that is missing for this long is reported.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.gyro_topic) != bool(self.accel_topic):
            raise ValueError(f"set both gyro_topic and accel_topic, got {self.gyro_topic!r} and {self.accel_topic!r}")

    def apply_time_offset(self, rig: Rig) -> Rig:
        return replace(rig, time_offset_s=self.time_offset_s) if self.time_offset_s else rig

    def get_synchronizer_config(self) -> SynchronizerConfig:
        tolerances_ns = {name: get_tolerance_ns(name == "right", *self.tolerances_ns) for name in ("right", "depth")}
        return SynchronizerConfig(
            use_imu=self.use_imu,
            max_wait_s=self.max_wait_ms / 1e3,
            frame_capacity=self.image_buffer_size,
            imu_capacity=self.imu_buffer_size,
            tolerances_ns=tolerances_ns,
        )

    @property
    def tolerances_ns(self) -> tuple[int, int]:
        """sync_matching_threshold_ms and depth_matching_threshold_ms."""
        return round(self.sync_matching_threshold_ms * 1e6), round(self.depth_matching_threshold_ms * 1e6)

    @property
    def secondary_streams(self) -> tuple[str, ...]:
        """The streams that may be paired with the left image."""
        return {"auto": ("right", "depth"), "stereo": ("right",), "rgbd": ("depth",)}[self.mode]


def read_settings[S: Parameters](settings_type: type[S], parameters: Mapping[str, Any], node_name: str = "") -> S:
    """`parameters` override those of the file that `config` names. The parameters of ROS itself are ignored."""
    values = {
        **(read_parameters(str(parameters["config"]), node_name) if parameters.get("config") else {}),
        **parameters,
    }
    return settings_type.from_mapping(
        {name: value for name, value in values.items() if str(name).partition(".")[0] not in _IGNORED_PARAMETERS}
    )


def open_recording[S: Settings](source: str | Path, settings: S, **overrides: Any) -> tuple[Sequence, S]:
    """Opens a recording as `settings` describe it, and returns them with `use_imu` false if it has no IMU.

    `overrides` are further keywords of `open_sequence`. A topic parameter at its default is detected automatically.
    """
    names = {f"{camera}_topic": f"{camera}_image_topic" for camera in ("left", "right", "depth")}
    names |= {f"{camera}_info_topic": f"{camera}_camera_info_topic" for camera in ("left", "right", "depth")}
    names |= {name: name for name in ("imu_topic", "gyro_topic", "accel_topic", "imu_frame", "use_imu", "mode")}
    names["rectified"] = "rectified_images"
    options = {
        key: value for key, name in names.items() if (value := getattr(settings, name)) != getattr(Settings, name)
    }
    options["calibration"] = Path(settings.calibration) if settings.calibration else None
    options["sync_tolerance_ns"], options["depth_tolerance_ns"] = settings.tolerances_ns
    sequence = open_sequence(source, **options | {key: value for key, value in overrides.items() if value is not None})
    sequence = replace(sequence, rig=settings.apply_time_offset(sequence.rig))
    notes = list(sequence.notes)
    if not len(sequence.imu):
        notes.append("There is no IMU, so the world's z axis may not point up.")
    if settings.wheel_odometry_topic:
        notes.append("Wheel odometry is not read from a recording; only the live nodes fuse it.")
    use_imu = settings.use_imu and bool(len(sequence.imu))
    return replace(sequence, notes=tuple(notes)), replace(settings, use_imu=use_imu)
