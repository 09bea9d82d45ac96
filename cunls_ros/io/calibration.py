"""Reads a rig from a calibration in any supported format."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cunls_ros.io.baseline import check_baseline_range
from cunls_ros.io.camera_info_yaml import STEREO_LAYOUT, read_camera_info_rig
from cunls_ros.io.camera_selection import ImageTopics
from cunls_ros.io.kalibr import has_imu_extrinsic, parse_camera_chain
from cunls_ros.io.sensor_yaml import find_euroc_root, read_euroc_rig
from cunls_ros.io.yaml_files import read_yaml
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Floats

_KNOWN_FORMATS = (
    "convert it to a known calibration format: a Kalibr camchain (cam0 and cam1, with intrinsics, resolution, "
    "distortion_model, distortion_coeffs and T_cam_imu), an EuRoC-layout directory (cam0/sensor.yaml), or ROS "
    f"camera_info YAML (camera_matrix; {STEREO_LAYOUT})"
)


@dataclass(frozen=True, eq=False)
class Calibration:
    """A calibration file's content. Without the camera-IMU extrinsic, the rig's body is the left camera."""

    path: Path
    rig: Rig
    has_imu_extrinsic: bool = True

    def make_rig(self, body_T_left: Floats | None, use_imu: bool) -> Rig:
        """`body_T_left` is the recording's extrinsic, or None. It is used only if the file has no extrinsic."""
        if self.has_imu_extrinsic or (body_T_left is None and not use_imu):
            return self.rig
        if body_T_left is None:
            raise ValueError(
                f"{self.path}, cam0: T_cam_imu is missing; use the camchain-imucam file of "
                "kalibr_calibrate_imu_camera, link the camera to the IMU in TF, or set use_imu to false"
            )
        return self.attach_to_body(body_T_left)

    def attach_to_body(self, body_T_left: Floats) -> Rig:
        """The cameras in another body frame. A camera-IMU extrinsic in the file is discarded."""
        rig = self.rig
        body_T_origin = body_T_left @ np.linalg.inv(rig.body_T_left) if self.has_imu_extrinsic else body_T_left
        body_T_right = None if rig.body_T_right is None else body_T_origin @ rig.body_T_right
        return replace(rig, body_T_left=body_T_origin @ rig.body_T_left, body_T_right=body_T_right)


def _read_any_format(path: Path, topics: ImageTopics | None, is_rectified: bool) -> Calibration:
    if path.is_dir():
        if root := find_euroc_root(path):
            return Calibration(path, read_euroc_rig(root))
        if not (path / "left.yaml").exists():
            raise FileNotFoundError(f"{path} has no mav0/cam0/sensor.yaml or left.yaml; {_KNOWN_FORMATS}")
        path /= "left.yaml"
    try:
        content = read_yaml(path)
    except ValueError as error:
        raise ValueError(f"{error}; correct it, or {_KNOWN_FORMATS}") from None
    if "cam0" in content:
        return Calibration(path, parse_camera_chain(path, content, topics), has_imu_extrinsic(content["cam0"]))
    if "camera_matrix" in content:
        return Calibration(path, read_camera_info_rig(path, is_rectified), has_imu_extrinsic=False)
    raise ValueError(f"{path} has neither cam0 nor camera_matrix; {_KNOWN_FORMATS}")


def read_calibration(
    path: Path, is_stereo: bool | None = None, topics: ImageTopics | None = None, is_rectified: bool = False
) -> Calibration:
    """`is_stereo` requires (True) or removes (False) the right camera; None keeps what the file has.

    `topics` select among a Kalibr chain's cameras. `is_rectified` selects camera_info's P instead of K and D.
    """
    calibration = _read_any_format(path, topics, is_rectified)
    if is_stereo is False:
        return replace(calibration, rig=replace(calibration.rig, right=None, body_T_right=None))
    if is_stereo and calibration.rig.right is None:
        raise ValueError(
            f"{path} has no right camera, which stereo images need: in a Kalibr chain it is cam1, "
            f"and in camera_info YAML {STEREO_LAYOUT}"
        )
    check_baseline_range(calibration.rig.right_T_left, str(path))
    return calibration


def load_calibration(path: str | Path, use_imu: bool = True) -> Rig:
    """The rig in a calibration file or directory. Without `use_imu`, it needs no camera-IMU extrinsic."""
    return read_calibration(Path(path)).make_rig(None, use_imu)
