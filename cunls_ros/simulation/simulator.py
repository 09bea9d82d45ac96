"""A simulated flight through a room, written in TartanAir V2's layout."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import synthetic_imu
from cunls_ros.datasets.tartanair import V2, WORLD_T_NED, convert_seconds_to_stamps, make_rig
from cunls_ros.geometry.conversions import convert_poses_to_rows
from cunls_ros.io.atomic_io import create_directory_atomically
from cunls_ros.sensors.sequence import Floats, Trajectory
from cunls_ros.simulation.room import Room

_POSITION_AMPLITUDE_M = np.array([1.2, 1.0, 0.4])  # within the clearance of the room's pillars
_ANGLE_AMPLITUDE_RAD = np.array([1.0, 0.2, 0.15])  # yaw, pitch, roll
_YAW_RATE_RAD_PER_S, _RENDER_THREAD_COUNT = 0.15, 4


def generate_flight_poses(seconds: Floats, rng: np.random.Generator) -> Floats:
    """world_T_body along a smooth path that starts in motion and rotates about every axis."""
    frequencies = rng.uniform((0.4, 1.2), (0.7, 1.8), (6, 2))
    waves = np.sin(seconds[:, None, None] * frequencies + rng.uniform(0, 2 * np.pi, (6, 2))) @ (0.8, 0.2)
    angles = waves[:, 3:] * _ANGLE_AMPLITUDE_RAD + np.outer(seconds, (_YAW_RATE_RAD_PER_S, 0, 0))
    poses = np.tile(np.eye(4), (len(seconds), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = (
        Rotation.from_euler("ZYX", angles).as_matrix(),
        waves[:, :3] * _POSITION_AMPLITUDE_M,
    )
    return np.asarray(WORLD_T_NED @ poses)


def _write_png(path: Path, image: NDArray[Any]) -> None:
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())


def _write_motion(directory: Path, truth: Trajectory, seed: int, frame_rate_hz: float, imu_rate_hz: float) -> None:
    np.savetxt(V2.get_poses_path(directory), convert_poses_to_rows(WORLD_T_NED @ truth.world_T_body), "%.12f")
    imu, first_ns = synthetic_imu.make_imu(truth, seed, imu_rate_hz), truth.stamps_ns[0]
    times = {"imu_time": (imu.stamps_ns - first_ns) * 1e-9, "cam_time": (truth.stamps_ns - first_ns) * 1e-9}
    (directory / "imu").mkdir()
    for name, values in {"gyro": imu.gyro, "acc": imu.accel, **times}.items():
        np.save(directory / f"imu/{name}.npy", values)
    parameters = f"img_fps: {frame_rate_hz}\nimu_fps: {imu_rate_hz}\nsimulated: true\nseed: {seed}\n"
    (directory / "imu/parameter.yaml").write_text(parameters, "ascii")


def simulate_sequence(
    directory: str | Path,
    seconds: float = 10.0,
    seed: int = 0,
    *,
    width: int = 640,
    height: int = 480,
    frame_rate_hz: float = 10,
    imu_rate_hz: float = synthetic_imu.RATE_HZ,
    progress: Callable[[Iterator[None], int], Iterable[None]] = lambda frames, _: frames,
) -> Path:
    """Renders stereo and depth images, with a noisy IMU and the true poses, into a new or empty directory."""
    for name, value, low, high in (
        ("seconds", seconds, 0.1, 7200),
        ("seed", seed, 0, 2**63),
        ("width", width, 64, 4096),
        ("height", height, 64, 4096),
        ("the frame rate", frame_rate_hz, 5, 200),
        ("the IMU rate", imu_rate_hz, frame_rate_hz, 2000),
    ):
        if not low <= value <= high:
            raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    stamps_ns = convert_seconds_to_stamps(np.arange(max(round(seconds * frame_rate_hz), 2)) / frame_rate_hz)
    rng, rig = np.random.default_rng(seed), make_rig(width, height, stereo=True)
    truth, room = (
        Trajectory(stamps_ns, generate_flight_poses((stamps_ns - stamps_ns[0]) * 1e-9, rng)),
        Room(rig.left, rng),
    )

    with create_directory_atomically(Path(directory)) as staged_path, ThreadPoolExecutor(_RENDER_THREAD_COUNT) as pool:
        left_directory, right_directory, depth_directory = V2.get_image_directories(staged_path)
        for image_directory in (left_directory, right_directory, depth_directory):
            image_directory.mkdir(parents=True)
        _write_motion(staged_path, truth, seed, frame_rate_hz, imu_rate_hz)

        def write_frame(index: int) -> None:
            left, depth = room.render(truth.world_T_body[index] @ rig.body_T_left)
            right, _ = room.render(truth.world_T_body[index] @ rig.body_T_right)
            _write_png(left_directory / f"{index:06}_{V2.left_name}.png", left)
            _write_png(right_directory / f"{index:06}_{V2.right_name}.png", right)
            packed_depth = depth.astype("<f4")[..., None].view(np.uint8)
            _write_png(depth_directory / f"{index:06}_{V2.left_name}_depth.png", packed_depth)

        try:
            for _ in progress(pool.map(write_frame, range(len(truth))), len(truth)):
                pass
        finally:
            pool.shutdown(cancel_futures=True)
    return Path(directory)
