"""Synced and rectified drives of the KITTI raw data. The body is the OXTS unit: x forward, y left, z up."""

import re
from pathlib import Path

import numpy as np
import scipy  # imports its submodules on first use

from cunls_ros.datasets.image_files import make_decoder_factory, read_image_size
from cunls_ros.datasets.kitti_common import CalibrationFile, list_frames, make_stereo_rig, select_camera_pair
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.io.calibration import read_calibration
from cunls_ros.io.errors import add_error_context
from cunls_ros.sensors.rig import Rig, to_rigid_transform
from cunls_ros.sensors.sequence import Floats, Imu, Sequence, Stamps, Trajectory, make_trajectory

DESCRIPTION = "a KITTI raw drive (image_00/ or image_02/)"

_CAMERA_CALIBRATION_NAME = "calib_cam_to_cam.txt"
_STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{1,9})?")
_OXTS_VALUE_COUNT, _ACCEL_COLUMNS, _GYRO_COLUMNS = 30, slice(11, 14), slice(17, 20)  # ax ay az, and wx wy wz
_EARTH_RADIUS_M = 6378137.0
_MIN_IMU_RATE_HZ = 50


def _find_calibration_directory(path: Path) -> Path:
    """KITTI's archives put the calibration next to the drives, or in DATE_calib/ if each is extracted separately."""
    date = (directory := path.absolute()).name[: len("2011_09_26")]
    candidates = [directory, directory.parent, path.resolve().parent]
    candidates += (parent / f"{date}_calib" / name for parent in directory.parents[:3] for name in ("", date))
    if match := next((each for each in candidates if (each / _CAMERA_CALIBRATION_NAME).exists()), None):
        return match
    raise FileNotFoundError(
        f"{_CAMERA_CALIBRATION_NAME} is missing; extract the calibration archive of the drive's date, "
        f"so that its three files are in {directory.parent}"
    )


def _read_extrinsic(path: Path) -> Floats:
    calibration, pose = CalibrationFile(path), np.eye(4)
    pose[:3, :3], pose[:3, 3:] = calibration.parse_matrix("R", 3, 3), calibration.parse_matrix("T", 3, 1)
    return to_rigid_transform(f"{path}: R", pose)


def _read_rig(directory: Path, left: int, right: int) -> Rig:
    calibration, rectification = CalibrationFile(directory / _CAMERA_CALIBRATION_NAME), np.eye(4)
    rectification[:3, :3] = calibration.parse_matrix("R_rect_00", 3, 3)
    cam0_T_body = (
        to_rigid_transform(f"{calibration.path}: R_rect_00", rectification)
        @ _read_extrinsic(directory / "calib_velo_to_cam.txt")
        @ _read_extrinsic(directory / "calib_imu_to_velo.txt")
    )
    width, height = map(int, calibration.parse_matrix(f"S_rect_{left:02}", 1, 2)[0])
    names = f"P_rect_{left:02}", f"P_rect_{right:02}"
    return make_stereo_rig(calibration, names, (width, height), np.asarray(np.linalg.inv(cam0_T_body), np.float64))


def _check_rectified_size(image_path: Path, rig: Rig) -> None:
    if (size := read_image_size(image_path)) != (rig.left.width, rig.left.height):
        raise ValueError(
            f"{image_path} is {size[0]}x{size[1]}, but the rectified size is {rig.left.width}x{rig.left.height}; "
            "use the synced and rectified drive (*_sync), and the calibration of its date"
        )


def _read_stamps(path: Path) -> Stamps:
    """The files have no time zone, so the stamps are read as UTC."""
    lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    for number, line in enumerate(lines, 1):
        if line and not _STAMP.fullmatch(line):
            raise ValueError(f"{path}, line {number}: expected YYYY-MM-DD HH:MM:SS.NNNNNNNNN, got {line[:40]!r}")
    with add_error_context(path):
        return np.array(list(filter(None, lines)), "datetime64[ns]").astype(np.int64)


def _read_oxts_record(path: Path) -> list[float]:
    with add_error_context(path):
        if len(values := list(map(float, path.read_text("utf-8-sig", "replace").split()))) != _OXTS_VALUE_COUNT:
            raise ValueError(f"expected {_OXTS_VALUE_COUNT} numbers, got {len(values)}")
    return values


def _read_oxts(directory: Path) -> tuple[Stamps, Floats]:
    stamps_ns = _read_stamps(stamps_path := directory / "timestamps.txt")
    paths = {int(path.stem): path for path in sorted(directory.glob("data/*.txt")) if path.stem.isdecimal()}
    if not paths:
        raise FileNotFoundError(f"there are no records in {directory / 'data'}")
    if max(paths) >= len(stamps_ns):
        raise ValueError(f"{stamps_path} has {len(stamps_ns)} stamps, but there is a record {paths[max(paths)]}")
    return stamps_ns[list(paths)], np.array([_read_oxts_record(path) for path in paths.values()])


def _compute_ground_truth(stamps_ns: Stamps, records: Floats) -> Trajectory | None:
    """East, north and up from the first record, with the Mercator projection of KITTI's development kit."""
    if not (is_finite := np.isfinite(records[:, :6]).all(axis=1)).any():
        return None
    stamps_ns, records = stamps_ns[is_finite], records[is_finite]
    latitudes, longitudes = np.radians(records[:, :2].T)
    scale_m = _EARTH_RADIUS_M * np.cos(latitudes[0])
    positions = np.c_[scale_m * longitudes, scale_m * np.arcsinh(np.tan(latitudes)), records[:, 2]]
    quaternions = scipy.spatial.transform.Rotation.from_euler("xyz", records[:, 3:6]).as_quat()
    return make_trajectory(stamps_ns, np.c_[positions - positions[0], quaternions])


def _make_imu(stamps_ns: Stamps, records: Floats) -> tuple[Imu, tuple[str, ...]]:
    """A synced drive keeps one of ten samples without averaging, so their integral is not the motion between frames."""
    period_ns = float(np.median(np.diff(stamps_ns))) if len(stamps_ns) > 1 else np.inf
    if period_ns <= 1e9 / _MIN_IMU_RATE_HZ:
        return Imu(stamps_ns, records[:, _GYRO_COLUMNS], records[:, _ACCEL_COLUMNS]), ()
    return Imu(), (
        f"The OXTS data is used only as ground truth: its rate is {1e9 / period_ns:.0f} Hz, "
        f"and an IMU needs {_MIN_IMU_RATE_HZ} Hz.",
    )


def can_open(path: Path) -> bool:
    return (path / "image_00").is_dir() or (path / "image_02").is_dir()


def open(path: Path, options: SourceOptions) -> Sequence:
    directories = [path / f"image_{index:02}/data" for index in range(4)]
    left, right = select_camera_pair(directories, options)
    stamps_path = directories[left].with_name("timestamps.txt")
    frames, notes = list_frames(directories[left], directories[right], _read_stamps(stamps_path), stamps_path)
    rig = _read_rig(_find_calibration_directory(path), left, right)
    if options.calibration:
        calibration = read_calibration(options.calibration, True, is_rectified=options.rectified)
        rig = calibration.make_rig(rig.body_T_left, options.use_imu)
    elif frames:
        _check_rectified_size(frames[0].left, rig)
    imu, truth = Imu(), None
    if (path / "oxts").is_dir():
        stamps_ns, records = _read_oxts(path / "oxts")
        (imu, imu_notes), truth = _make_imu(stamps_ns, records), _compute_ground_truth(stamps_ns, records)
        notes += imu_notes
    return Sequence(path, rig, imu, len(frames), make_decoder_factory(rig, frames), truth, notes)
