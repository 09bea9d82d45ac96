"""The sensor.yaml files of the EuRoC layout."""

from pathlib import Path

import numpy as np

from cunls_ros.geometry import Camera
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.kalibr import parse_camera, parse_imu_noise, parse_transform
from cunls_ros.io.yaml_files import read_yaml
from cunls_ros.sensors.rig import ImuNoise, Rig
from cunls_ros.sensors.sequence import Floats


def find_euroc_root(path: Path) -> Path | None:
    """The directory that contains cam0/: `path` or `path`/mav0."""
    return next((directory for directory in (path / "mav0", path) if (directory / "cam0").is_dir()), None)


def read_euroc_body_T_imu(root: Path) -> Floats:
    """EuRoC's body frame may differ from the IMU's, which is the body frame of a `Rig`."""
    if not (path := root / "imu0/sensor.yaml").exists():
        return np.eye(4)
    section = read_yaml(path)
    with add_error_context(path):
        return parse_transform(section, "T_BS") if "T_BS" in section else np.eye(4)


def read_euroc_rig(root: Path) -> Rig:
    imu_T_body, noise = np.linalg.inv(read_euroc_body_T_imu(root)), ImuNoise()

    def read_camera(name: str) -> tuple[Camera, Floats]:
        section = read_yaml(path := root / name / "sensor.yaml")
        with add_error_context(path):
            return parse_camera(section), imu_T_body @ parse_transform(section, "T_BS")

    left, imu_T_left = read_camera("cam0")
    right, imu_T_right = read_camera("cam1") if (root / "cam1").is_dir() else (None, None)
    if (path := root / "imu0/sensor.yaml").exists():
        section = read_yaml(path)
        with add_error_context(path):
            noise = parse_imu_noise(section)
    with add_error_context(root):
        return Rig(left, imu_T_left, right, imu_T_right, noise)
