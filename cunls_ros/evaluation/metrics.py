"""Errors of an estimated trajectory against the ground truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry.conversions import compute_rotation_vectors, compute_yaw_alignment, convert_rows_to_poses
from cunls_ros.sensors.sequence import Floats, Stamps, Trajectory

_MAX_TRUTH_GAP_NS = 250_000_000
_STAMP_TOLERANCE_NS = 1_000_000  # a stamp this close to a ground-truth sample is covered, also at an end or a gap
_RELATIVE_INTERVAL_NS = 1_000_000_000
_DRIFT_SEGMENT_LENGTHS_M, _DRIFT_FRAME_STEP = range(100, 801, 100), 10  # as in KITTI's development kit


def _compute_rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _compute_relative_poses(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.linalg.solve(first, second), np.float64)


def _interpolate_poses(first: Floats, second: Floats, fractions: Floats) -> Floats:
    """Linear in position, and spherical-linear in rotation."""
    steps = _compute_relative_poses(first, second)
    rotations = compute_rotation_vectors(steps) * fractions
    half_angles = np.linalg.norm(rotations, axis=1, keepdims=True) / 2
    rows = np.c_[steps[:, :3, 3] * fractions, rotations / 2 * np.sinc(half_angles / np.pi), np.cos(half_angles)]
    return np.asarray(first @ convert_rows_to_poses(rows))


def interpolate_trajectory(truth: Trajectory, stamps_ns: Stamps) -> tuple[NDArray[np.bool_], Floats]:
    """A mask of the stamps that `truth` covers, and its poses at those stamps."""
    clipped_ns = stamps_ns.clip(truth.stamps_ns[0], truth.stamps_ns[-1])
    upper_indices = truth.stamps_ns.searchsorted(clipped_ns).clip(1, len(truth) - 1)
    since_ns, until_ns = clipped_ns - truth.stamps_ns[upper_indices - 1], truth.stamps_ns[upper_indices] - clipped_ns
    is_covered = (since_ns + until_ns <= _MAX_TRUTH_GAP_NS) | (np.minimum(since_ns, until_ns) <= _STAMP_TOLERANCE_NS)
    is_covered &= np.abs(stamps_ns - clipped_ns) <= _STAMP_TOLERANCE_NS
    indices, fractions = upper_indices[is_covered], (since_ns / (since_ns + until_ns))[is_covered, None]
    return is_covered, _interpolate_poses(truth.world_T_body[indices - 1], truth.world_T_body[indices], fractions)


def align_positions(poses: Floats, true_poses: Floats) -> Floats:
    """The rigid truth_T_estimate that minimizes the squared position errors (Kabsch), in 2-D or 3-D."""
    source, target = poses[:, :-1, -1], true_poses[:, :-1, -1]
    U, _, Vt = np.linalg.svd((target - target.mean(axis=0)).T @ (source - source.mean(axis=0)))
    U[:, -1] *= np.linalg.det(U @ Vt)
    alignment = np.eye(poses.shape[-1])
    alignment[:-1, :-1] = U @ Vt
    alignment[:-1, -1] = target.mean(axis=0) - alignment[:-1, :-1] @ source.mean(axis=0)
    return alignment


def compute_position_errors(poses: Floats, true_poses: Floats) -> Floats:
    """The distance of each position from the true one, after `align_positions`."""
    aligned_poses = align_positions(poses, true_poses) @ poses
    return np.asarray(np.linalg.norm((aligned_poses - true_poses)[:, :-1, -1], axis=1))


def compute_ate(poses: Floats, true_poses: Floats) -> float:
    """The absolute trajectory error: the RMS of `compute_position_errors`."""
    return _compute_rms(compute_position_errors(poses, true_poses))


def _align_first_pose(poses: Floats, true_poses: Floats, has_imu: bool) -> Floats:
    """truth_T_estimate. An IMU observes roll and pitch, so with one only position and yaw are aligned."""
    return compute_yaw_alignment(true_poses[0], poses[0]) if has_imu else true_poses[0] @ np.linalg.inv(poses[0])


def _compute_segment_errors(
    poses: Floats, true_poses: Floats, starts: NDArray[np.intp], ends: NDArray[np.intp]
) -> Floats:
    """The pose error of the motion from each start index to its end index."""
    true_motions, motions = (_compute_relative_poses(each[starts], each[ends]) for each in (true_poses, poses))
    return _compute_relative_poses(true_motions, motions)


def _compute_relative_errors(stamps_ns: Stamps, poses: Floats, true_poses: Floats) -> dict[str, float]:
    """RMS errors of the motion over one second. Empty if no two frames are that far apart."""
    jitter_ns = _RELATIVE_INTERVAL_NS // 200
    ends = stamps_ns.searchsorted(stamps_ns + _RELATIVE_INTERVAL_NS - jitter_ns).clip(max=len(stamps_ns) - 1)
    excess_ns = stamps_ns[ends] - stamps_ns - _RELATIVE_INTERVAL_NS
    if not len(starts := np.flatnonzero((excess_ns >= -jitter_ns) & (excess_ns <= _RELATIVE_INTERVAL_NS // 5))):
        return {}
    errors = _compute_segment_errors(poses, true_poses, starts, ends[starts])
    return {
        "relative_error_m": _compute_rms(np.linalg.norm(errors[:, :3, 3], axis=1)),
        "relative_error_deg": _compute_rms(np.degrees(np.linalg.norm(compute_rotation_vectors(errors), axis=1))),
    }


def _compute_drift(poses: Floats, true_poses: Floats, distances_m: Floats) -> dict[str, float]:
    """KITTI's metric: the mean translation error per length, over segments of the path. Empty if none fits.

    `distances_m` is the true path's cumulative length at each pose.
    """
    starts, lengths_m = np.meshgrid(np.arange(0, len(poses), _DRIFT_FRAME_STEP), _DRIFT_SEGMENT_LENGTHS_M)
    ends = distances_m.searchsorted(distances_m[starts] + lengths_m, "right")
    if not (is_complete := ends < len(poses)).any():
        return {}
    errors = _compute_segment_errors(poses, true_poses, starts[is_complete], ends[is_complete])
    return {"drift_percent": 100 * float(np.mean(np.linalg.norm(errors[:, :3, 3], axis=1) / lengths_m[is_complete]))}


def _compute_pose_nees(poses: Floats, true_poses: Floats, covariances: Floats) -> Floats:
    """Normalized squared errors in the right tangent space. Their mean is 6 for a consistent covariance."""
    errors = _compute_relative_poses(poses, true_poses)
    tangents = np.column_stack([compute_rotation_vectors(errors), errors[:, :3, 3]])
    return np.asarray(np.einsum("ni,nij,nj->n", tangents, np.linalg.pinv(covariances, 0.0, True), tangents))


@dataclass(frozen=True, eq=False)
class Comparison:
    """The arrays have one entry for each frame with a true pose, in stamp order."""

    stamps_ns: Stamps
    true_positions: Floats
    truth_T_estimate: Floats  # the rigid alignment of all positions
    errors_m: Floats  # position errors after that alignment
    drifts_m: Floats  # position errors after aligning only the first pose
    metrics: dict[str, float]


def compare_trajectories(
    estimate: Trajectory, covariances: Floats, truth: Trajectory, has_imu: bool = True
) -> Comparison | None:
    """None if fewer than three frames have a true pose."""
    is_covered, true_poses = interpolate_trajectory(truth, estimate.stamps_ns)
    if len(true_poses) < 3:
        return None
    stamps_ns, poses = estimate.stamps_ns[is_covered], estimate.world_T_body[is_covered]
    true_positions, errors_m = true_poses[:, :3, 3], compute_position_errors(poses, true_poses)
    anchored_poses = _align_first_pose(poses, true_poses, has_imu) @ poses
    drifts_m = np.linalg.norm(anchored_poses[:, :3, 3] - true_positions, axis=1)
    steps_m = np.linalg.norm(np.diff(true_positions, axis=0), axis=1)
    metrics = {
        "scored_frames": len(true_poses),
        "path_m": float(steps_m.sum()),
        "ate_m": _compute_rms(errors_m),
        "final_error_m": float(drifts_m[-1]),
        "nees": float(_compute_pose_nees(anchored_poses[1:], true_poses[1:], covariances[is_covered][1:]).mean()),
        **_compute_relative_errors(stamps_ns, poses, true_poses),
        **_compute_drift(poses, true_poses, np.r_[0, steps_m.cumsum()]),
    }
    return Comparison(stamps_ns, true_positions, align_positions(poses, true_poses), errors_m, drifts_m, metrics)
