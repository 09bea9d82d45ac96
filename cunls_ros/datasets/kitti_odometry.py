"""Sequences of the KITTI odometry benchmark. The body is the left gray camera, as in the ground truth."""

from pathlib import Path

import numpy as np

from cunls_ros.datasets.image_files import make_decoder_factory, read_image_size
from cunls_ros.datasets.kitti_common import CalibrationFile, list_frames, make_stereo_rig, select_camera_pair
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.geometry.conversions import convert_poses_to_rows
from cunls_ros.io.calibration import read_calibration
from cunls_ros.io.csv_reader import read_blocks, read_time_series
from cunls_ros.sensors.sequence import MIN_STAMP_NS, Floats, Imu, Sequence, Stamps, Trajectory, make_trajectory

DESCRIPTION = "a KITTI odometry sequence (image_0/ or image_2/, and calib.txt)"

_POSE_COLUMNS = tuple(f"T[{row},{column}]" for row in range(3) for column in range(4))
_ORTHONORMALITY_TOLERANCE = 1e-2


def _find_poses_path(path: Path) -> Path | None:
    """`poses/NN.txt` for the sequence directory NN, next to it or one level up."""
    candidates = (
        parent / "poses" / f"{directory.name}.txt"
        for directory in (path.absolute(), path.resolve())
        for parent in directory.parents[:2]
    )
    return next(filter(Path.is_file, candidates), None)


def _read_poses(path: Path) -> Floats:
    poses = []
    for block in read_blocks(path, _POSE_COLUMNS):
        matrices = block.parse_floats(*_POSE_COLUMNS).reshape(-1, 3, 4)
        rotations = np.nan_to_num(matrices[:, :, :3])
        errors = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max(axis=(1, 2))
        is_valid = (errors < _ORTHONORMALITY_TOLERANCE) & (np.linalg.det(rotations) > 0)
        if not (is_valid := is_valid & np.isfinite(matrices).all(axis=(1, 2))).all():
            raise block.make_error(int(is_valid.argmin()), "expected the 12 entries of a rigid 3x4 pose, row by row")
        poses.append(np.insert(matrices, 3, (0, 0, 0, 1), axis=1))
    return np.concatenate(poses)


def _read_ground_truth(path: Path, stamps_ns: Stamps) -> tuple[Trajectory | None, tuple[str, ...]]:
    if not (poses_path := _find_poses_path(path)):
        return None, ()
    poses = _read_poses(poses_path)
    count = min(len(poses), len(stamps_ns))
    note = f"{poses_path} has {len(poses)} poses for {len(stamps_ns)} stamps; the first {count} are paired in order."
    truth = make_trajectory(stamps_ns[:count], convert_poses_to_rows(poses[:count]))
    return truth, (note,) if len(poses) != len(stamps_ns) else ()


def can_open(path: Path) -> bool:
    has_images = (path / "image_0").is_dir() or (path / "image_2").is_dir()
    return has_images or ((path / "calib.txt").exists() and (path / "times.txt").exists())


def open(path: Path, options: SourceOptions) -> Sequence:
    directories = [path / f"image_{index}" for index in range(4)]
    left, right = select_camera_pair(directories, options)
    stamps_ns = read_time_series(path / "times.txt", (), "time_s")[0].clip(min=MIN_STAMP_NS)  # the first time is 0
    frames, frame_notes = list_frames(directories[left], directories[right], stamps_ns, path / "times.txt")
    if not frames:
        raise FileNotFoundError(f"there are no images in {directories[left]}, and calib.txt has no image size")
    size = read_image_size(frames[0].left)
    rig = make_stereo_rig(CalibrationFile(path / "calib.txt"), (f"P{left}", f"P{right}"), size, np.eye(4))
    if options.calibration:
        calibration = read_calibration(options.calibration, True, is_rectified=options.rectified)
        rig = calibration.attach_to_body(rig.body_T_left)
    truth, truth_notes = _read_ground_truth(path, stamps_ns)
    return Sequence(path, rig, Imu(), len(frames), make_decoder_factory(rig, frames), truth, frame_notes + truth_notes)
