"""Values that no ROS message has a field for. They are stored as JSON in the `custom_data` of a bag's metadata.yaml."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import yaml

from cunls_ros.sensors.rig import ImuNoise

_KEY_PREFIX = "cunls_ros_"


@dataclass(frozen=True)
class BagMetadata:
    imu_noise: ImuNoise | None = None
    time_offset_s: float = 0.0
    notes: tuple[str, ...] = ()
    body_frame: str | None = None  # the TF frame of the ground truth's body, for a bag without IMU messages


def encode_bag_metadata(metadata: BagMetadata) -> dict[str, str]:
    return {_KEY_PREFIX + name: json.dumps(value) for name, value in asdict(metadata).items()}


def read_bag_metadata(path: Path) -> BagMetadata:
    """Returns the defaults for a single file, and for a bag that another program wrote."""
    if not path.is_dir():
        return BagMetadata()
    information = yaml.safe_load((path / "metadata.yaml").read_bytes())["rosbag2_bagfile_information"]
    entries = information.get("custom_data") or {}
    noise, offset_s, notes, body_frame = (
        json.loads(entries.get(_KEY_PREFIX + field.name, "null")) for field in fields(BagMetadata)
    )
    return BagMetadata(noise and ImuNoise(**noise), offset_s or 0.0, tuple(notes or ()), body_frame)
