"""The sensors and how they are mounted."""

import functools
from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros.geometry.camera import Camera


def to_rigid_transform(name: str, matrix: ArrayLike) -> NDArray[np.float64]:
    """A read-only 4x4 copy whose rotation is exactly orthonormal: calibration files round theirs."""
    pose = np.array(matrix, np.float64)
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        raise ValueError(f"{name} must be a finite 4x4 matrix, got {pose.tolist()}")
    U, singular_values, Vt = np.linalg.svd(pose[:3, :3])
    is_rotation = np.abs(singular_values - 1).max() <= 1e-2 and np.linalg.det(pose[:3, :3]) >= 0
    if not (is_rotation and np.allclose(pose[3], (0, 0, 0, 1))):
        raise ValueError(f"{name} is not a rigid transform: {pose.tolist()}")
    pose[:3, :3], pose[3] = U @ Vt, (0, 0, 0, 1)
    pose.flags.writeable = False
    return pose


@dataclass(frozen=True)
class ImuNoise:
    """Noise densities in SI units per sqrt(Hz). The defaults are those of EuRoC's ADIS16448."""

    gyro_noise_density: float = 1.7e-4
    accel_noise_density: float = 2e-3
    gyro_random_walk: float = 2e-5
    accel_random_walk: float = 3e-3

    def __post_init__(self) -> None:
        for item in fields(self):
            if not 0 < (value := getattr(self, item.name)) < np.inf:
                raise ValueError(f"{item.name} must be positive and finite, got {value}")


@dataclass(frozen=True, eq=False)
class Rig:
    """A stereo pair, or one camera with depth. The body frame is the IMU's; cameras are in optical axes."""

    left: Camera
    body_T_left: NDArray[np.float64]
    right: Camera | None = None
    body_T_right: NDArray[np.float64] | None = None
    imu_noise: ImuNoise = field(default_factory=ImuNoise)
    time_offset_s: float = 0.0  # t_imu = t_camera + offset, as in Kalibr; the initial estimate

    def __post_init__(self) -> None:
        if not abs(self.time_offset_s) <= 1:
            raise ValueError(f"time_offset_s, the camera-IMU time offset, must be within 1 s, got {self.time_offset_s}")
        object.__setattr__(self, "body_T_left", to_rigid_transform("body_T_left", self.body_T_left))
        if (self.right is None) != (self.body_T_right is None):
            raise ValueError("a right camera needs both `right` and `body_T_right`, but only one is given")
        if self.body_T_right is not None:
            object.__setattr__(self, "body_T_right", to_rigid_transform("body_T_right", self.body_T_right))
            if np.linalg.norm(self.right_T_left[:3, 3]) < 1e-3:
                raise ValueError(
                    "the stereo baseline is zero: check the right camera's extrinsic, or P[3] in CameraInfo"
                )

    @property
    def time_offset_ns(self) -> int:
        return round(self.time_offset_s * 1e9)

    @property
    def imu_lead_ns(self) -> int:
        """How far past a frame's stamp the IMU must reach before the frame is solved."""
        return max(self.time_offset_ns, 0)

    @functools.cached_property
    def right_T_left(self) -> NDArray[np.float64]:
        """The identity for a rig without a right camera."""
        body_T_right = self.body_T_left if self.body_T_right is None else self.body_T_right
        return to_rigid_transform("right_T_left", np.linalg.solve(body_T_right, self.body_T_left))
