"""Solves a frame's pose, and chooses between the inertial and the vision-only result when they conflict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cunls_ros.geometry import Array
from cunls_ros.odometry.ransac import Consensus, GatedMatches, InertialRansac
from cunls_ros.odometry.state import NavState, Prediction
from cunls_ros.odometry.track_manager import TrackManager


@dataclass(frozen=True)
class VisionOnlyConfig:
    """When the vision-only RANSAC runs, and when its result replaces the inertial one."""

    trigger_inlier_ratio: float = 0.5  # it runs if the inertial result has a lower inlier ratio
    min_inliers: int = 10
    min_inlier_multiple: float = 2.0  # of the inertial result's inlier count
    conflict_count: int = 2  # it must exclude fewer of the inertial result's inliers than this,
    inliers_per_conflict: int = 200  # plus one for this many of its own


_VISION_ONLY = VisionOnlyConfig()


class PoseResult(NamedTuple):
    prediction: Prediction  # the one that was used
    state: NavState
    has_consensus: bool
    selected_inlier_count: float


def solve_pose(
    ransac: InertialRansac,
    tracks: TrackManager,
    matches: GatedMatches,
    predict_without_imu: Callable[[], Prediction] | None,
    allow_immature: bool,
) -> PoseResult:
    """Runs RANSAC on `matches`, then tests all matches at the solved pose.

    With `predict_without_imu`, the selected tracks can reject the IMU. With `allow_immature` too, all candidates can.
    """
    table, prediction = tracks.table, matches.prediction
    consensus = ransac.find_consensus(table, matches)

    def get_inliers(consensus: Consensus | None) -> Array:
        rows = consensus.rows if consensus else np.empty(0, np.intp)
        return rows if allow_immature or matches.is_selected_only else rows[table.is_selected[rows] > 0]

    if predict_without_imu:
        inertial_inliers = get_inliers(consensus)
        candidate_count = table.is_candidate.sum() if allow_immature else tracks.stats.selected_count
        if len(inertial_inliers) < _VISION_ONLY.trigger_inlier_ratio * candidate_count:
            visual_matches = ransac.gate_matches(table, predict_without_imu(), matches.is_selected_only)
            visual_consensus = ransac.find_consensus(table, visual_matches)
            if _should_reject_imu(get_inliers(visual_consensus), inertial_inliers):
                prediction, consensus = visual_matches.prediction, visual_consensus
    if consensus:
        selected_inlier_count = ransac.classify_matches(table, consensus)
        return PoseResult(prediction, prediction.compute_posterior(consensus.update), True, selected_inlier_count)
    segment, state = prediction.segment, prediction.end
    if segment.has_body_velocity:
        state = state.fuse_body_velocity(segment.body_velocity, segment.body_velocity_weights)
    return PoseResult(prediction, state, False, 0.0)


def _should_reject_imu(visual_inliers: Array, inertial_inliers: Array) -> bool:
    """A large dynamic object also gives more inliers, but then the background tracks still match the IMU."""
    inlier_count, config = len(visual_inliers), _VISION_ONLY
    if inlier_count < max(config.min_inlier_multiple * len(inertial_inliers), config.min_inliers):
        return False
    conflict_count = len(np.setdiff1d(inertial_inliers, visual_inliers))
    return conflict_count < config.conflict_count + inlier_count / config.inliers_per_conflict
