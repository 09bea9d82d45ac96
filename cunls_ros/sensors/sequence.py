"""A recording, independent of its file format."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry.conversions import convert_rows_to_poses, is_valid_pose_row
from cunls_ros.prefetch import prefetch_results
from cunls_ros.sensors.rig import Rig

type Floats = NDArray[np.float64]
type Stamps = NDArray[np.int64]

MODES = ("auto", "stereo", "rgbd")
MIN_STAMP_NS = 1  # ROS interprets a stamp of zero as unset
_DECODER_THREAD_COUNT, _PREFETCH_FRAME_COUNT = min(len(os.sched_getaffinity(0)), 8), 12


@dataclass(frozen=True, eq=False)
class Imu:
    """Samples as recorded, including invalid ones: angular velocity in rad/s, and specific force in m/s^2."""

    stamps_ns: Stamps = field(default_factory=lambda: np.empty(0, np.int64))
    gyro: Floats = field(default_factory=lambda: np.empty((0, 3)))
    accel: Floats = field(default_factory=lambda: np.empty((0, 3)))

    def __len__(self) -> int:
        return len(self.stamps_ns)

    def select_rows(self, indices: NDArray[np.intp] | slice) -> "Imu":
        return Imu(self.stamps_ns[indices], self.gyro[indices], self.accel[indices])


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Poses of the body, in stamp order. If there is an IMU, the world's z axis points up."""

    stamps_ns: Stamps
    world_T_body: Floats  # (n, 4, 4)

    def __len__(self) -> int:
        return len(self.stamps_ns)


def make_trajectory(stamps_ns: Stamps, pose_rows: Floats) -> Trajectory | None:
    """Sorts by stamp, and removes duplicate stamps and invalid poses. None if fewer than two poses remain."""
    is_valid = is_valid_pose_row(pose_rows)
    stamps_ns, indices = np.unique(stamps_ns[is_valid], return_index=True)
    return Trajectory(stamps_ns, convert_rows_to_poses(pose_rows[is_valid][indices])) if len(indices) > 1 else None


@dataclass(frozen=True, eq=False)
class Frame:
    """Gray images, and depth in meters with NaN where there is none."""

    stamp_ns: int
    left: NDArray[np.uint8]
    right: NDArray[np.uint8] | None = None
    depth: NDArray[np.float32] | None = None


type FrameDecoder = Callable[[], Frame]


@dataclass(frozen=True, eq=False)
class Sequence:
    """Stereo if the rig has a right camera, and otherwise RGB-D."""

    path: Path
    rig: Rig
    imu: Imu
    frame_count: int
    generate_decoders: Callable[[], Iterator[FrameDecoder]]  # yields one thread-safe decoder per frame
    ground_truth: Trajectory | None = None
    notes: tuple[str, ...] = ()  # caveats for the report, such as that the IMU is synthetic
    imu_lead_ns: int = 0  # IMU stamp minus camera stamp, for messages with the same recording time

    def frames(self) -> Iterator[Frame]:
        """The frames in recorded order. A thread pool decodes them in advance."""
        return prefetch_results(self.generate_decoders(), _DECODER_THREAD_COUNT, _PREFETCH_FRAME_COUNT)
