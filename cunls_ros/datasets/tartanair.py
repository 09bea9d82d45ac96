"""Trajectory directories of TartanAir V1 and V2, and of TartanGround, which has V2's layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cunls_ros.datasets import synthetic_imu
from cunls_ros.datasets.image_files import FramePaths, find_numbered_files, make_decoder_factory, read_image_size
from cunls_ros.datasets.imu_validation import validate_imu
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.geometry import Camera
from cunls_ros.geometry.conversions import convert_rows_to_poses, is_valid_pose_row
from cunls_ros.io.calibration import read_calibration
from cunls_ros.io.csv_reader import read_blocks
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.images import convert_to_meters, read_image
from cunls_ros.io.numpy_files import read_array
from cunls_ros.io.yaml_files import read_yaml
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import MIN_STAMP_NS, Floats, Imu, Sequence, Stamps, Trajectory

DESCRIPTION = "a TartanAir trajectory (image_left/ or image_lcam_front/)"

# The body is the left camera with x forward, y right and z down: the frame of TartanAir's poses and IMU.
BODY_T_OPTICAL = np.array([[0.0, 0, 1, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
WORLD_T_NED = np.diag([1.0, -1, -1, 1])
_BASELINE_M, _DEFAULT_FRAME_RATE_HZ = 0.25, 10
_MAX_DEPTH_M = 1000  # larger depths are sky


@dataclass(frozen=True)
class Layout:
    """The camera names and the image size of one release."""

    left_name: str
    right_name: str
    default_size: tuple[int, int]

    def get_poses_path(self, path: Path) -> Path:
        return path / f"pose_{self.left_name}.txt"

    def get_image_directories(self, path: Path) -> tuple[Path, Path, Path]:
        """Left, right and depth."""
        return path / f"image_{self.left_name}", path / f"image_{self.right_name}", path / f"depth_{self.left_name}"

    def matches_directory(self, path: Path) -> bool:
        return self.get_image_directories(path)[0].is_dir() or self.get_poses_path(path).exists()


V1, V2 = Layout("left", "right", (640, 480)), Layout("lcam_front", "rcam_front", (640, 640))


class _MotionData(NamedTuple):
    frame_stamps_ns: Stamps
    imu: Imu
    ground_truth: Trajectory | None = None
    notes: tuple[str, ...] = ()


def make_rig(width: int, height: int, stereo: bool) -> Rig:
    """Every TartanAir camera has a horizontal field of view of 90 degrees, so the size determines the intrinsics."""
    camera = Camera(width / 2, width / 2, width / 2, height / 2, width, height)
    if not stereo:
        return Rig(camera, BODY_T_OPTICAL, imu_noise=synthetic_imu.NOISE)
    body_T_right = BODY_T_OPTICAL.copy()
    body_T_right[1, 3] = _BASELINE_M
    return Rig(camera, BODY_T_OPTICAL, camera, body_T_right, synthetic_imu.NOISE)


def convert_seconds_to_stamps(seconds: Floats) -> Stamps:
    """Rounds to microseconds, or to milliseconds for float32, which is no more precise over a long sequence."""
    step_ns = 1_000_000 if seconds.dtype == np.float32 else 1000
    return np.round(seconds.astype(np.float64) * (1e9 / step_ns)).astype(np.int64) * step_ns + MIN_STAMP_NS


def _read_imu_array(directory: Path, names: tuple[str, ...], column_count: int) -> Floats:
    """Reads the first existing .npy file with one of `names`."""
    if not (path := next(filter(Path.exists, (directory / f"{name}.npy" for name in names)), None)):
        raise FileNotFoundError(f"{directory / names[0]}.npy is missing; --make-imu synthesizes an IMU from the poses")
    with add_error_context(path):
        values = read_array(path).reshape(-1, column_count)
    if len(values) < 2 or not np.isfinite(values).all() or (column_count == 1 and (np.diff(values.T) <= 0).any()):
        raise ValueError(f"{path} must contain two or more rows of finite numbers, and times must increase")
    return values


def _read_imu(directory: Path) -> tuple[Stamps, Imu]:
    """The frame stamps and the IMU samples."""
    frame_stamps_ns, stamps_ns = (
        convert_seconds_to_stamps(_read_imu_array(directory, (name,), 1)[:, 0]) for name in ("cam_time", "imu_time")
    )
    gyro, accel = (
        _read_imu_array(directory, names, 3).astype(np.float64)
        for names in (("gyro", "gyro_left"), ("acc", "accel_left"))
    )
    if not len(stamps_ns) == len(gyro) == len(accel):
        raise ValueError(f"{directory} has {len(stamps_ns)} times, {len(gyro)} gyro and {len(accel)} accel rows")
    # The IMU ends one sample before the last frame, so its last sample is repeated there.
    if 0 < frame_stamps_ns[-1] - stamps_ns[-1] < 2 * (stamps_ns[-1] - stamps_ns[-2]):
        stamps_ns, gyro, accel = np.r_[stamps_ns, frame_stamps_ns[-1]], np.r_[gyro, gyro[-1:]], np.r_[accel, accel[-1:]]
    return frame_stamps_ns, Imu(stamps_ns, gyro, accel)


def _read_poses(path: Path) -> Floats:
    columns, rows = ("tx", "ty", "tz", "qx", "qy", "qz", "qw"), []
    for block in read_blocks(path, columns):
        rows.append(block.parse_floats(*columns))
        if not (is_valid := is_valid_pose_row(rows[-1])).all():
            message = f"expected {' '.join(columns)}, with a quaternion of length 1"
            raise block.make_error(int(is_valid.argmin()), message)
    if sum(map(len, rows)) < 2:
        raise ValueError(f"{path} has only one pose")
    return np.asarray(WORLD_T_NED @ convert_rows_to_poses(np.concatenate(rows)))


def _read_recorded_motion(imu_directory: Path, poses: Floats | None, poses_name: str) -> _MotionData:
    stamps_ns, imu = _read_imu(imu_directory)
    if poses is None:
        return _MotionData(stamps_ns, imu)
    try:
        if len(poses) != len(stamps_ns):
            raise ValueError(f"it is for {len(stamps_ns)} frames, but there are {len(poses)} poses")
        imu, notes = validate_imu(imu, truth := Trajectory(stamps_ns, poses))
    except ValueError as error:
        raise ValueError(
            f"{imu_directory} does not belong to {poses_name}: {error}. --make-imu synthesizes an IMU from the poses"
        ) from None
    return _MotionData(stamps_ns, imu, truth, notes)


def _synthesize_motion(poses: Floats | None, frame_count: int, rate_hz: float, seed: int) -> _MotionData:
    stamps_ns = convert_seconds_to_stamps(np.arange(frame_count if poses is None else len(poses)) / rate_hz)
    if poses is None:
        return _MotionData(stamps_ns, Imu())
    note = (
        f"The IMU is synthetic: computed from the true poses at {synthetic_imu.RATE_HZ} Hz with noise and biases "
        f"(seed {seed}), assuming frames at {rate_hz} Hz."
    )
    truth = Trajectory(stamps_ns, poses)
    return _MotionData(stamps_ns, synthetic_imu.make_imu(truth, seed), truth, (note,))


def _read_motion(path: Path, poses_path: Path, frame_count: int, options: SourceOptions) -> _MotionData:
    poses = _read_poses(poses_path) if poses_path.exists() or options.make_imu else None
    parameters = read_yaml(parameters_path) if (parameters_path := path / "imu/parameter.yaml").exists() else {}
    if (path / "imu").is_dir() and not options.make_imu:
        motion = _read_recorded_motion(path / "imu", poses, poses_path.name)
    elif isinstance(rate_hz := parameters.get("img_fps", _DEFAULT_FRAME_RATE_HZ), int | float) and 0 < rate_hz <= 1000:
        motion = _synthesize_motion(poses, frame_count, rate_hz, options.imu_seed)
    else:
        raise ValueError(f"{parameters_path}: img_fps must be above 0 and at most 1000, got {rate_hz!r}")
    if parameters.get("simulated"):
        return motion._replace(notes=("The sequence is simulated.", *motion.notes))
    return motion


def _read_depth(path: Path) -> NDArray[np.float32]:
    depth = read_array(path) if path.suffix.lower() == ".npy" else read_image(path)
    if depth.shape[2:] == (4,) and depth.dtype == np.uint8:  # V2 packs a float32 into each pixel's four bytes
        depth = depth.view("<f4")[..., 0]
    depth_m = convert_to_meters(depth)
    depth_m[depth_m > _MAX_DEPTH_M] = np.nan
    return depth_m


def can_open(path: Path) -> bool:
    return V2.matches_directory(path) or V1.matches_directory(path)


def open(path: Path, options: SourceOptions) -> Sequence:
    layout = V2 if V2.matches_directory(path) else V1
    left_directory, right_directory, depth_directory = directories = layout.get_image_directories(path)
    left_paths, right_paths, depth_paths = map(find_numbered_files, directories)
    is_stereo = options.mode == "stereo" or (options.mode == "auto" and bool(right_paths or not depth_paths))
    secondary_paths = right_paths if is_stereo else depth_paths
    if options.images and not (left_paths and secondary_paths):
        expected = {
            "auto": f"{right_directory} or {depth_directory}",
            "stereo": right_directory,
            "rgbd": depth_directory,
        }
        raise FileNotFoundError(f"there are no images in {expected[options.mode] if left_paths else left_directory}")
    rig = make_rig(*(read_image_size(left_paths[min(left_paths)]) if left_paths else layout.default_size), is_stereo)
    if options.calibration:
        calibration = read_calibration(options.calibration, is_stereo, is_rectified=options.rectified)
        rig = calibration.make_rig(BODY_T_OPTICAL, options.use_imu)
    last_index = max(left_paths, default=-1)
    stamps_ns, imu, truth, notes = _read_motion(path, layout.get_poses_path(path), last_index + 1, options)
    if last_index >= len(stamps_ns):
        name = left_paths[last_index].name
        raise ValueError(f"{path} has poses or times for {len(stamps_ns)} frames, but an image {name}")
    frames = [FramePaths(int(stamps_ns[index]), left, secondary_paths.get(index)) for index, left in left_paths.items()]
    return Sequence(path, rig, imu, len(frames), make_decoder_factory(rig, frames, _read_depth), truth, notes)
