"""A replay's parameters, which both its launch file and the bag player read."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from cunls_ros.config import number, switch
from cunls_ros.datasets import Sequence
from cunls_ros.settings import Settings, open_recording, string_field


@dataclass(frozen=True)
class PlayerSettings(Settings):
    """The nodes' settings select how the recording is read, as they do for `cunls-ros run`."""

    bag: str = string_field("", "A bag, or a TartanAir or EuRoC directory.")
    out: str = string_field("", "The output directory for the odometry node's results; empty writes none.")
    rate: float = number(1.0, 0.0, 1000.0, "Seconds of the recording per second; 0 is as fast as possible.")
    lock_step: bool = switch(False, "Stay only a few frames ahead of the odometry node, so that none is dropped.")
    make_imu: bool = switch(False, "TartanAir: synthesize the IMU from the poses, even if there is one.")
    truth_topic: str = string_field("", "The bag's ground truth topic, if there are several.")

    def open_recording(self) -> tuple[Sequence, Self]:
        if not self.bag:
            raise ValueError("parameter bag must be the path of a bag or of a data set directory, got ''")
        return open_recording(self.bag, self, make_imu=self.make_imu, truth_topic=self.truth_topic or None)


def get_replay_overrides(sequence: Sequence, settings: PlayerSettings) -> dict[str, Any]:
    """The parameters that connect the nodes to the bag player, and solve the same problem as `cunls-ros run`."""
    topic_names = [field.name for field in fields(Settings) if field.name.endswith("_topic")]
    noise = {name: getattr(settings, name) or value for name, value in asdict(sequence.rig.imu_noise).items()}
    return {
        **{name: getattr(Settings, name) for name in (*topic_names, "image_transport", "rectified_images")},
        **dict.fromkeys(("base_frame", "imu_frame", "calibration"), ""),
        # The player has paired the images, and gives each pair one stamp.
        **dict.fromkeys(("sync_matching_threshold_ms", "depth_matching_threshold_ms"), 0.0),
        **dict.fromkeys(("image_qos", "imu_qos"), "DEFAULT"),
        **noise,
        "time_offset_s": sequence.rig.time_offset_s,
        "mode": "stereo" if sequence.rig.right else "rgbd",
        "use_imu": settings.use_imu,
        "use_sim_time": True,
        "silence_timeout_s": 60.0,  # each node waits for the other one's kernels
        # In lock-step, a long timeout keeps the CPU load from changing the result.
        "max_wait_ms": 4000.0 if settings.lock_step else settings.max_wait_ms,
    }
