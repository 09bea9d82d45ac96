"""The odometry's result for one frame."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Status(IntEnum):
    """The reliability of a pose."""

    INITIALIZING = 0  # tilt, velocity and biases have not converged
    TRACKING = 1
    COASTING = 2  # fewer than min_inliers inliers: the pose is a prediction
    LOST = 3  # coasting for longer than lost_after_s


@dataclass(frozen=True, eq=False)
class Estimate:
    """The body's state at one frame, in a z-up world frame."""

    stamp_ns: int
    status: Status
    world_T_body: NDArray[np.float64]
    velocity: NDArray[np.float64]  # in the world frame
    angular_velocity: NDArray[np.float64]  # in the body frame
    gyro_bias: NDArray[np.float64]
    accel_bias: NDArray[np.float64]
    covariance: NDArray[np.float64]  # 6x6, right tangent, rotation first
    velocity_covariance: NDArray[np.float64]  # 3x3, in the world frame
    ids: NDArray[np.integer[Any]]
    inliers: NDArray[np.bool_]  # in the order of the matches
    landmarks: NDArray[np.float64]  # (n, 3) in the world frame, NaN for a match without a landmark
    solve_seconds: float
    angular_velocity_variance: float = 1.0  # (rad/s)^2, per axis
    time_offset_s: float = 0.0  # t_imu = t_camera + offset, as in Kalibr
    faults: tuple[str, ...] = ()  # each "name: cause and fix"; the name before the colon is stable
