"""Directories in EuRoC's ASL layout."""

from pathlib import Path

from cunls_ros.datasets.image_files import FramePaths, make_decoder_factory, pair_by_stamp, read_image_list
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.io.calibration import read_calibration
from cunls_ros.io.camera_selection import ImageTopics
from cunls_ros.io.csv_reader import read_time_series
from cunls_ros.io.sensor_yaml import find_euroc_root, read_euroc_body_T_imu
from cunls_ros.sensors.sequence import Imu, Sequence, Trajectory, make_trajectory

DESCRIPTION = "an EuRoC-layout directory (mav0/cam0/)"

_IMU_COLUMNS = tuple(f"{sensor}_RS_S_{axis}" for sensor in "wa" for axis in "xyz")
_TRUTH_COLUMNS = (*(f"p_RS_R_{axis}" for axis in "xyz"), *(f"q_RS_{axis}" for axis in "wxyz"))
_IMAGE_TOPICS = ImageTopics(("cam0/image_raw", "cam1/image_raw"), is_exact=False)


def _read_imu(root: Path) -> Imu:
    if not (root / "imu0").is_dir():
        return Imu()
    stamps_ns, samples = read_time_series(root / "imu0/data.csv", _IMU_COLUMNS)
    return Imu(stamps_ns, samples[:, :3], samples[:, 3:])


def _read_ground_truth(root: Path) -> Trajectory | None:
    for name in ("state_groundtruth_estimate0", "mocap0"):
        if (path := root / name / "data.csv").exists():
            stamps_ns, rows = read_time_series(path, _TRUTH_COLUMNS)
            if truth := make_trajectory(stamps_ns, rows[:, [0, 1, 2, 4, 5, 6, 3]]):
                return Trajectory(truth.stamps_ns, truth.world_T_body @ read_euroc_body_T_imu(root))
    return None


def open_with_calibration(path: Path, recorded_calibration: Path, options: SourceOptions) -> Sequence:
    """`recorded_calibration` is the recording's calibration file, or its directory of sensor.yaml files."""
    root = find_euroc_root(path) or path
    imu = _read_imu(root)
    calibration = read_calibration(options.calibration or recorded_calibration, None, _IMAGE_TOPICS, options.rectified)
    body_T_left = None
    has_recorded_calibration = recorded_calibration.is_file() or (recorded_calibration / "cam0/sensor.yaml").exists()
    if not calibration.has_imu_extrinsic and has_recorded_calibration:
        recorded = read_calibration(recorded_calibration)
        body_T_left = recorded.rig.body_T_left if recorded.has_imu_extrinsic else None
    rig = calibration.make_rig(body_T_left, options.use_imu and bool(len(imu)))
    if not calibration.has_imu_extrinsic and body_T_left is None:
        imu = Imu()  # the body is the left camera
    frames: list[FramePaths] = []
    if options.images:
        if not (list_path := root / "cam0/data.csv").exists():
            raise FileNotFoundError(f"{list_path} is missing; a directory without images needs --tracks")
        if options.mode == "rgbd" or rig.right is None:
            raise ValueError(f"{path}: the EuRoC layout has no depth, so it needs both cam0 and cam1, in stereo mode")
        left, right = (read_image_list(root / name / "data.csv", root / name / "data") for name in ("cam0", "cam1"))
        frames = pair_by_stamp(left, right, options.sync_tolerance_ns)
    return Sequence(path, rig, imu, len(frames), make_decoder_factory(rig, frames), _read_ground_truth(root))


def can_open(path: Path) -> bool:
    return find_euroc_root(path) is not None


def open(path: Path, options: SourceOptions) -> Sequence:
    return open_with_calibration(path, find_euroc_root(path) or path, options)
