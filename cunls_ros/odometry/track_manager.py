"""The only writer of each track's state, landmark and motion label. track_table.py lists the order of the calls."""

import math

import numpy as np

from cunls_ros.config import Config
from cunls_ros.odometry import track_updates
from cunls_ros.odometry.landmarks import Calibration
from cunls_ros.odometry.smoother import SmootherResult
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_table import Track
from cunls_ros.odometry.track_updates import TRACKS, LabelStats, ObjectPresence, TrackContext, TrackStats


class TrackManager:
    """`select_tracks` and `apply_classification` each update their part of `stats`."""

    def __init__(self, table: Track, calibration: Calibration, presence: ObjectPresence, config: Config) -> None:
        self.table, self._calibration, self._presence = table, calibration, presence
        self.context, self.stats = TrackContext(probation_s=config.probation_s), TrackStats()
        self._inlier_ratio = 1.0  # among the selected tracks, at the last consensus

    @property
    def has_min_selected(self) -> bool:
        """Whether the selected tracks alone can determine the pose."""
        return bool(self.stats.selected_count * self._inlier_ratio >= TRACKS.target_count / 4)

    def reset_tracks(self) -> None:
        """Resets every track as if it had started in this frame."""
        track_updates.reset_all(self.table)
        self._inlier_ratio = 1.0

    def update_membership(self, release_time_s: float) -> None:
        """Resets the rows of new tracks, and detaches the tracks last seen before `release_time_s` from the window."""
        self.context.release_time_s = release_time_s
        track_updates.update_membership(self.table, self.context)

    def apply_smoother_result(self, result: SmootherResult) -> None:
        """Belongs to the keyframe's time, so it precedes `set_time`."""
        self.table.values[: len(result.track_values), result.track_rows] = result.track_values
        track_updates.apply_smoother_result(
            self.table, self.context, result.initial_state, result.initial_calibration, result.camera
        )

    def set_time(self, now_s: float) -> None:
        self.context.now_s = now_s

    def select_tracks(self) -> None:
        """Selects the tracks that have passed probation and, if those are too few, the oldest of the others."""
        table, context, presence, stats = self.table, self.context, self._presence, self.stats
        context.min_selected_age_s = math.inf
        track_updates.select_track(table, context, presence, stats)
        # While one dynamic object is visible, young tracks may be on a second one.
        target_count = TRACKS.target_count / 2 if presence.is_visible else TRACKS.target_count
        missing_count = round(target_count / max(self._inlier_ratio, TRACKS.min_inlier_ratio) - stats.selected_count)
        if missing_count > 0 and stats.probation_count:
            has_excess = missing_count < stats.probation_count
            context.min_selected_age_s = np.sort(table.probation_age_s)[-missing_count] if has_excess else 0.0
            track_updates.select_track(table, context, presence, stats)

    def apply_classification(self, state: NavState, has_consensus: bool, selected_inlier_count: float) -> None:
        """Updates the tracks from `passes_test`. Without a consensus, every match is an outlier."""
        if has_consensus:
            # With mostly wrong matches, two consecutive correct ones are rare, so older observations are tested too.
            if self._inlier_ratio < TRACKS.alternate_inlier_ratio:
                track_updates.match_alternate_points(self.table, state, self._calibration)
            if self.stats.selected_count:
                self._inlier_ratio = selected_inlier_count / self.stats.selected_count
        max_ratio = TRACKS.max_inlier_ratio if has_consensus else TRACKS.max_coasting_inlier_ratio
        self.context.miss_penalty = -math.log(1 - min(max(self._inlier_ratio, TRACKS.min_inlier_ratio), max_ratio))
        self.context.has_consensus = has_consensus
        track_updates.apply_classification(self.table, self.context, self._presence, self.stats)

    def apply_motion_scores(self, stats: LabelStats) -> None:
        """Labels the tracks by their `log_likelihood_ratio` and `motion_chi2`, and counts the labels in `stats`."""
        track_updates.apply_motion_scores(self.table, self._presence, stats)

    def swap_labels(self) -> None:
        """Resets every track and negates its log-odds: the dynamic object is the background."""
        track_updates.swap_labels(self.table)

    def reset_log_odds(self) -> None:
        """Prepares for a different dynamic object. The tracks of the previous one keep `maybe_dynamic`."""
        track_updates.reset_log_odds(self.table)

    def clear_labels(self) -> None:
        """Withdraws the dynamic labels: a pose error caused the apparent motion."""
        track_updates.clear_labels(self.table)

    def initialize_landmarks(self, state: NavState) -> None:
        """Replaces the landmarks of unconfirmed tracks with their observations from `state`, and writes `output`."""
        track_updates.initialize_landmark(self.table, self.context, state, self._calibration, self._presence)
