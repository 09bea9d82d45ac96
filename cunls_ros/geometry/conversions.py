"""Conversions between 4x4 poses, pose rows (`x y z qx qy qz qw`) and rotation vectors.

SciPy is not used: its import takes 0.3 s, and `Rotation.from_matrix` takes 76 us for each message, against 2 us here.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_QUATERNION_NORM_TOLERANCE = 0.05


def is_valid_pose_row(rows: NDArray[np.float64]) -> NDArray[np.bool_]:
    norm_errors = np.abs(np.linalg.norm(rows[..., 3:], axis=-1) - 1)
    return np.asarray(np.isfinite(rows).all(axis=-1) & (norm_errors < _QUATERNION_NORM_TOLERANCE))


def convert_rows_to_poses(rows: ArrayLike) -> NDArray[np.float64]:
    """Converts one pose row or an array of them."""
    values = np.asarray(rows, np.float64)
    if not (is_valid := is_valid_pose_row(values)).all():
        raise ValueError(f"a pose needs a finite position and a quaternion of length 1, got {values[~is_valid][0]}")
    x, y, z, w = np.moveaxis(values[..., 3:] / np.linalg.norm(values[..., 3:], axis=-1, keepdims=True), -1, 0)
    skew = np.stack([0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x], axis=-1).reshape(*x.shape, 3, 3)
    poses = np.tile(np.eye(4), (*x.shape, 1, 1))
    poses[..., :3, :3] += 2 * (w[..., None, None] * skew + skew @ skew)
    poses[..., :3, 3] = values[..., :3]
    return poses


def compute_quaternion(a_T_b: NDArray[np.float64]) -> list[float]:
    """The x, y, z and w of one pose's rotation."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = a_T_b[:3, :3].tolist()
    # Each row is a multiple of the quaternion. The one with the largest norm has the smallest rounding error.
    rows = (
        (1 + xx - yy - zz, xy + yx, xz + zx, zy - yz),
        (xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx),
        (xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy),
        (zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz),
    )
    norm, row = max((math.hypot(*row), row) for row in rows)
    return [value / norm for value in row]


def convert_poses_to_rows(poses: NDArray[np.float64]) -> NDArray[np.float64]:
    quaternions = np.reshape([compute_quaternion(pose) for pose in poses.reshape(-1, 4, 4)], (*poses.shape[:-2], 4))
    return np.concatenate([poses[..., :3, 3], quaternions], axis=-1)


def compute_rotation_vectors(poses: NDArray[np.float64]) -> NDArray[np.float64]:
    """The logarithm of each pose's rotation."""
    vectors, w = np.split(convert_poses_to_rows(poses)[:, 3:], [3], axis=1)
    half_angles = np.arctan2(np.linalg.norm(vectors, axis=1, keepdims=True), np.abs(w))
    return np.asarray(np.copysign(2, w) * vectors / np.sinc(half_angles / np.pi))


def compute_yaw_alignment(target_T_body: NDArray[np.float64], world_T_body: NDArray[np.float64]) -> NDArray[np.float64]:
    """The target_T_world that best aligns the two poses using only a translation and a rotation about z."""
    target_R_world = target_T_body[:3, :3] @ world_T_body[:3, :3].T
    yaw = np.arctan2(target_R_world[1, 0] - target_R_world[0, 1], target_R_world[0, 0] + target_R_world[1, 1])
    target_T_world = np.eye(4)
    target_T_world[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    target_T_world[:3, 3] = target_T_body[:3, 3] - target_T_world[:3, :3] @ world_T_body[:3, 3]
    return target_T_world
