"""TUM-VI exports: the EuRoC layout in mav0/, with a Kalibr calibration in dso/ instead of sensor.yaml files."""

from dataclasses import replace
from pathlib import Path

from cunls_ros.datasets import euroc
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.kalibr import parse_imu_noise
from cunls_ros.io.sensor_yaml import find_euroc_root
from cunls_ros.io.yaml_files import read_yaml
from cunls_ros.sensors.rig import ImuNoise
from cunls_ros.sensors.sequence import Sequence

DESCRIPTION = "a TUM-VI export (mav0/ and dso/)"


def _get_dso_directory(path: Path) -> Path:
    return (find_euroc_root(path) or path).absolute().parent / "dso"


def can_open(path: Path) -> bool:
    root = find_euroc_root(path)
    return root is not None and _get_dso_directory(path).is_dir() and not (root / "cam0/sensor.yaml").exists()


def open(path: Path, options: SourceOptions) -> Sequence:
    directory = _get_dso_directory(path)
    sequence = euroc.open_with_calibration(path, directory / "camchain.yaml", options)
    has_calibrated_noise = sequence.rig.imu_noise != ImuNoise()
    if has_calibrated_noise or not (noise_path := directory / "imu_config.yaml").exists():
        return sequence
    section = read_yaml(noise_path)
    with add_error_context(noise_path):
        return replace(sequence, rig=replace(sequence.rig, imu_noise=parse_imu_noise(section)))
