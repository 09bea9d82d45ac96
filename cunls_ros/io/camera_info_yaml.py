"""The camera_info YAML files of ROS's camera_calibration and camera_info_manager."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cunls_ros.io.errors import add_error_context
from cunls_ros.io.messages import TransformTree, make_rig_from_messages
from cunls_ros.io.yaml_files import get_numbers, read_yaml
from cunls_ros.sensors.rig import Rig

STEREO_LAYOUT = "a stereo pair is left.yaml and right.yaml in one directory"


def _read_camera_info(path: Path) -> SimpleNamespace:
    """The file's content, with the attributes of a CameraInfo message."""
    content = {"rectification_matrix": [0] * 9, "projection_matrix": [0] * 12, **read_yaml(path)}
    with add_error_context(path):
        width, height = (int(get_numbers(content, f"image_{side}", 1)[0]) for side in ("width", "height"))
        return SimpleNamespace(
            header=SimpleNamespace(frame_id="camera"),
            width=width,
            height=height,
            # camera_calibration_parsers has the same default.
            distortion_model=str(content.get("distortion_model", content.get("camera_model", "plumb_bob"))),
            d=get_numbers(content, "distortion_coefficients", None),
            k=get_numbers(content, "camera_matrix", 9),
            r=get_numbers(content, "rectification_matrix", 9),
            p=get_numbers(content, "projection_matrix", 12),
            binning_x=0,
            binning_y=0,
            roi=SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0),
        )


def read_camera_info_rig(path: Path, is_rectified: bool) -> Rig:
    """The rig in the raw left camera's frame. A file with `left` in its name is paired with the `right` one."""
    left_info, right_path = _read_camera_info(path), path.with_name(path.name.replace("left", "right"))
    right_info = _read_camera_info(right_path) if right_path != path and right_path.exists() else None
    if right_info and not np.any(right_info.p[[3, 7]] - left_info.p[[3, 7]]):
        raise ValueError(f"{right_path}: projection_matrix has no stereo baseline; its entry 3 must be -fx * baseline")
    with add_error_context(path):
        return make_rig_from_messages(left_info, right_info, TransformTree(), None, rectified=is_rectified)
