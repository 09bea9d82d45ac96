"""What KITTI's odometry sequences and raw drives share: four rectified cameras, and their calibration files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cunls_ros.datasets.image_files import FramePaths, find_numbered_files
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.io.baseline import check_baseline_range
from cunls_ros.io.camera_models import make_camera
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.yaml_files import get_numbers
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Floats, Stamps

_CAMERA_PAIRS = (0, 1), (2, 3)  # gray, color


class CalibrationFile:
    """Lines of the form `name: number number ...`, with matrices in row-major order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = (line.partition(":") for line in path.read_text("utf-8-sig", "replace").splitlines())
        self._entries = {name.strip(): values.split() for name, _, values in lines}

    def parse_matrix(self, name: str, row_count: int, column_count: int) -> Floats:
        with add_error_context(self.path):
            return get_numbers(self._entries, name, row_count * column_count).reshape(row_count, column_count)


def select_camera_pair(image_directories: Sequence[Path], options: SourceOptions) -> tuple[int, int]:
    """The indices of the gray cameras, or of the color cameras if only those have images."""
    if options.mode == "rgbd":
        raise ValueError("mode is 'rgbd', but KITTI has no depth images; use 'stereo' or 'auto'")
    for left, right in _CAMERA_PAIRS:
        if any(image_directories[left].glob("[0-9]*")) and any(image_directories[right].glob("[0-9]*")):
            return left, right
    if options.images:
        pairs = (f"{image_directories[left]} and {image_directories[right]}" for left, right in _CAMERA_PAIRS)
        raise FileNotFoundError(f"there are no stereo images: expected them in {', or in '.join(pairs)}")
    return _CAMERA_PAIRS[0]


def make_stereo_rig(
    calibration: CalibrationFile, names: Sequence[str], size: tuple[int, int], body_T_cam0: Floats
) -> Rig:
    """`names` selects the left and right projection matrices, K [I | t]. They act on rectified camera 0's frame."""
    cameras, extrinsics = [], []
    for name in names:
        P, cam0_T_camera = calibration.parse_matrix(name, 3, 4), np.eye(4)
        with add_error_context(f"{calibration.path}, {name}"):
            cameras.append(make_camera(P[(0, 1, 0, 1), (0, 1, 2, 2)], *size, "none", np.empty(0)))
            cam0_T_camera[:3, 3] = -np.linalg.solve(P[:, :3], P[:, 3])
        extrinsics.append(body_T_cam0 @ cam0_T_camera)
    with add_error_context(calibration.path):
        rig = Rig(cameras[0], extrinsics[0], cameras[1], extrinsics[1])
    check_baseline_range(rig.right_T_left, str(calibration.path))
    return rig


def list_frames(
    left_directory: Path, right_directory: Path, stamps_ns: Stamps, stamps_path: Path
) -> tuple[list[FramePaths], tuple[str, ...]]:
    """The frames, and a note if left images are missing. An image's number is the index of its stamp."""
    left_paths, right_paths = find_numbered_files(left_directory), find_numbered_files(right_directory)
    if (last_index := max(left_paths, default=-1)) >= len(stamps_ns):
        raise ValueError(f"{stamps_path} has {len(stamps_ns)} stamps, but there is an image {left_paths[last_index]}")
    frames = [FramePaths(int(stamps_ns[index]), path, right_paths.get(index)) for index, path in left_paths.items()]
    note = f"{stamps_path.name} has {len(stamps_ns)} stamps, but there are only {len(frames)} left images."
    return frames, (note,) if 0 < len(frames) < len(stamps_ns) else ()
