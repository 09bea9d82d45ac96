"""Sequences of the TUM RGB-D benchmark. The body is the color camera's optical frame, as in the ground truth."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cunls_ros.datasets.image_files import FramePaths, make_decoder_factory, pair_by_stamp, read_image_list
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.geometry import Camera
from cunls_ros.io.calibration import read_calibration
from cunls_ros.io.csv_reader import read_time_series
from cunls_ros.io.images import convert_to_meters, read_image
from cunls_ros.sensors.pairing import get_tolerance_ns
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Imu, Sequence, make_trajectory

DESCRIPTION = "a TUM RGB-D sequence (rgb.txt)"

# The sequences include no calibration. These are the benchmark's values for its three sensors.
_CAMERAS = {
    "1": Camera(
        517.306408, 516.469215, 318.643040, 255.313989, 640, 480,
        "radtan", (0.262383, -0.953104, -0.005358, 0.002628, 1.163314),
    ),
    "2": Camera(
        520.908620, 521.007327, 325.141442, 249.701764, 640, 480,
        "radtan", (0.231222, -0.784899, -0.003257, -0.000105, 0.917205),
    ),
    "3": Camera(535.4, 539.2, 320.1, 247.6, 640, 480),
}  # fmt: skip
_SENSOR_NAME = re.compile(r"(?:freiburg|(?<![a-z])fr)([123])(?!\d)", re.IGNORECASE)
_DEPTH_UNITS_PER_METER = 5000
_POSE_COLUMNS = "tx", "ty", "tz", "qx", "qy", "qz", "qw"


def _identify_camera(path: Path) -> Camera:
    """By the directory's name or, if it was renamed, by the name of the source bag in rgb.txt's header."""
    header = "".join(re.findall(r"^#.*\n", (path / "rgb.txt").read_text("utf-8-sig", "replace"), re.MULTILINE))
    if not (match := _SENSOR_NAME.search(f"{path.absolute().name}\n{header}")):
        raise ValueError(
            f"{path}: neither the directory's name nor the header of rgb.txt has freiburg1, freiburg2 or freiburg3, "
            "which selects the intrinsics; restore the name, or give --calibration"
        )
    return _CAMERAS[match[1]]


def _read_depth(path: Path) -> NDArray[np.float32]:
    return convert_to_meters(read_image(path), _DEPTH_UNITS_PER_METER)


def _list_frames(path: Path, tolerance_ns: int) -> tuple[list[FramePaths], tuple[str, ...]]:
    """The frames from the first to the last one with depth, and a note if color images are outside that range."""
    color_images, depth_images = (read_image_list(path / name, path, "time_s") for name in ("rgb.txt", "depth.txt"))
    frames = pair_by_stamp(color_images, depth_images, tolerance_ns)
    if not (paired_indices := [index for index, frame in enumerate(frames) if frame.secondary]):
        raise ValueError(
            f"{path}: no stamp in depth.txt is within {tolerance_ns / 1e6:g} ms of one in rgb.txt; "
            "check the files, or raise depth_matching_threshold_ms"
        )
    frames = frames[paired_indices[0] : paired_indices[-1] + 1]
    skipped_count = len(color_images) - len(frames)
    note = f"Color images before the first depth image or after the last are skipped: {skipped_count}."
    return frames, (note,) if skipped_count else ()


def can_open(path: Path) -> bool:
    return (path / "rgb.txt").exists()


def open(path: Path, options: SourceOptions) -> Sequence:
    if options.mode == "stereo":
        raise ValueError("mode is 'stereo', but TUM RGB-D has no right camera; use 'rgbd' or 'auto'")
    if options.calibration:
        rig = read_calibration(options.calibration, False, is_rectified=options.rectified).attach_to_body(np.eye(4))
    else:
        rig = Rig(_identify_camera(path), np.eye(4))
    tolerance_ns = get_tolerance_ns(False, options.sync_tolerance_ns, options.depth_tolerance_ns)
    frames, notes = _list_frames(path, tolerance_ns) if options.images else ([], ())
    truth = None
    if (truth_path := path / "groundtruth.txt").exists():
        truth = make_trajectory(*read_time_series(truth_path, _POSE_COLUMNS, "time_s"))
    return Sequence(path, rig, Imu(), len(frames), make_decoder_factory(rig, frames, _read_depth), truth, notes)
