"""Detects and tracks a dynamic object: a group of tracks with a common velocity in the world.

Each such track may stay inside its gate for a long time, and enough of them bias the pose. Their common velocity is
estimated jointly. Each track is then tested against the two motions, which is far more sensitive than the gate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cunls_ros.geometry import Array
from cunls_ros.odometry import motion_segmentation as segmentation
from cunls_ros.odometry.landmarks import Calibration
from cunls_ros.odometry.motion_segmentation import OBJECT_VELOCITY, SEGMENTATION, SegmentationStats, TwoMotionModel
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_manager import TrackManager
from cunls_ros.odometry.track_updates import ObjectPresence


@dataclass(frozen=True)
class DynamicObjectConfig:
    min_track_count: int = 8
    min_track_fraction: float = 0.05
    large_fraction: float = 0.15  # of the tracks; with more outliers the search uses a second seed or object
    min_speed: float = 0.008  # m/s; calibration errors can cause lower apparent speeds
    stopped_fraction: float = 0.2  # of its top speed; a slower object has stopped
    timeout_s: float = 0.5  # without a clear detection
    new_object_s: float = 1.5  # how long an object counts as new
    new_velocity_noise: tuple[float, float] = (0.15, 9e-3)  # per frame: a fraction of the speed, and m/s
    velocity_noise: tuple[float, float] = (0.005, 3e-4)  # the same afterwards
    max_log_odds_decrease: float = 0.02  # per frame, of the log-odds that an arbitrary track is on the object
    search_iterations: int = 3
    tracking_iterations: int = 5

    # Conditions for replacing the object with a second one.
    min_stable_count: int = 5  # background tracks; with fewer, the second object may be the background
    min_replacement_speed: float = 0.12  # m/s, of the first object; IMU errors cannot cause this apparent speed
    slower_size_ratio: float = 0.5  # minimum size of a slower second object, relative to the first
    faster_size_ratio: float = 2.0

    # Conditions for attributing the mature tracks' errors to IMU drift.
    min_mature_count: int = 20
    min_mature_outlier_fraction: float = 0.2
    max_conflict_count: int = 1  # background that reappears behind an object matches the IMU
    min_chi2_decrease: float = 200.0  # more than 12 parameters achieve by chance
    max_cost_ratio: float = 0.4  # of the cost after the pose correction to the cost before
    max_cost_ratio_with_object: float = 0.6  # the same if the alternative labels the background as dynamic
    object_cost_margin: float = 45.0  # chi-squared by which the pose correction may be worse than that alternative
    recovery_s: float = 0.2  # no detection for this long afterwards


_OBJECTS = DynamicObjectConfig()
_OBJECT_ONLY = TwoMotionModel(prior_sigmas=(1e-9, 1e-9, 1e-9, 1e-9, 1), log_odds_offset=-1)
_BACKGROUND_ONLY = TwoMotionModel(prior_sigmas=(30, 30, 30, 30, 1e-9))
_BACKGROUND_WITHOUT_OBJECT = _BACKGROUND_ONLY.replace(excludes_known_object=True)
_OBJECT_AND_BACKGROUND = TwoMotionModel(prior_sigmas=(3e-4, 2e-3, 1e-3, 0, 0), max_chi2=SEGMENTATION.max_tracking_chi2)


class _Detection(NamedTuple):
    model: TwoMotionModel
    stats: SegmentationStats


def _count_object_tracks(stats: SegmentationStats) -> float:
    return float(stats.object_count - stats.reverse_count / 2)  # noise adds to both counts


def _get_min_track_count(stats: SegmentationStats) -> float:
    return float(max(_OBJECTS.min_track_count, _OBJECTS.min_track_fraction * stats.valid_count))


class DynamicObjectTracker:
    """Tracks one object at a time, for as long as it is visible, even if it occludes the whole background."""

    def __init__(self, tracks: TrackManager, calibration: Calibration, presence: ObjectPresence) -> None:
        self._tracks, self._context, self._calibration, self._presence = tracks, tracks.context, calibration, presence
        self._motion, self._equations = segmentation.ObjectMotion(), segmentation.NormalEquations()
        self.first_detection_s = self.last_detection_s = -math.inf
        self.log_size_ratio = 0.0  # of the object's track count to the background's
        self._recovery_end_s = self._top_speed = 0.0

    @property
    def has_object(self) -> bool:
        return bool(self._presence.is_visible)

    @property
    def velocity(self) -> Array:
        """`ObjectMotion.velocity`."""
        return self._motion.velocity

    def drop_object(self) -> None:
        self._presence.is_visible = False

    def update_labels(self, state: NavState, may_be_imu_drift: bool, is_background_ambiguous: bool) -> bool:
        """Labels the object's tracks. Returns True if IMU drift explains the errors better than an object does.

        `is_background_ambiguous` states that the tracks' first poses may have been fitted to a mix of two motions.
        """
        now_s, had_object = self._context.now_s, self.has_object
        if now_s < self._recovery_end_s:
            self._tracks.clear_labels()
            return False
        initial = self._fit_model(state, _BACKGROUND_ONLY, 0)
        is_new = not had_object or now_s < self.first_detection_s + _OBJECTS.new_object_s
        drift_cost = self._compute_drift_cost(state, initial) if may_be_imu_drift and is_new else math.inf
        detection = (
            self._track_object(state, is_new)
            if had_object
            else self._detect_object(state, _BACKGROUND_ONLY, initial, is_background_ambiguous)
        )
        if drift_cost < self._get_max_drift_cost(initial, detection):
            self.drop_object()
            self._recovery_end_s = now_s + _OBJECTS.recovery_s
            self._tracks.clear_labels()
            return True
        if not detection:
            return False
        if not had_object:
            self._start_object()
        elif initial.stable_count >= _OBJECTS.min_stable_count and (
            other := self._detect_replacement(state, detection)
        ):
            self._tracks.reset_log_odds()
            self._start_object()
            detection = other
        self._apply_detection(state, detection)
        return False

    def swap_background(self) -> None:
        """Makes the object the background, and the background the object."""
        self._tracks.swap_labels()
        self._start_object()
        self._motion.velocity, self.log_size_ratio = -self.velocity, -self.log_size_ratio
        self._presence.log_odds = max(self.log_size_ratio, 0)

    def _start_object(self) -> None:
        self.first_detection_s = self.last_detection_s = self._context.now_s
        self._presence.is_visible, self._presence.log_odds, self._top_speed = True, 0.0, 0.0

    def _apply_detection(self, state: NavState, detection: _Detection) -> None:
        """`detection` must be the last model that was fitted, because the tracks hold its scores."""
        (model, stats), presence, now_s = detection, self._presence, self._context.now_s
        self._motion.velocity, speed = state.pose[:3, :3] @ model.parameters[OBJECT_VELOCITY], model.object_speed
        self._top_speed = max(self._top_speed, speed)
        if _count_object_tracks(stats) >= _get_min_track_count(stats):
            self.last_detection_s = now_s
        self._tracks.apply_motion_scores(stats)
        self.log_size_ratio = math.log((stats.dynamic_count + 2) / (stats.static_count + 2))
        # A pose that drifts with the object makes the object appear smaller, which would increase the drift.
        presence.log_odds = max(self.log_size_ratio, presence.log_odds - _OBJECTS.max_log_odds_decrease, 0)
        is_moving = speed > max(_OBJECTS.min_speed, _OBJECTS.stopped_fraction * self._top_speed)
        presence.is_visible = is_moving and now_s < self.last_detection_s + _OBJECTS.timeout_s

    def _fit_model(self, state: NavState, model: TwoMotionModel, iteration_count: int) -> SegmentationStats:
        """Updates `model` by expectation-maximization, and scores the tracks under it."""
        table = self._tracks.table
        for _ in range(iteration_count):
            segmentation.run_e_step(table, self._context, state, self._calibration, model, self._equations)
            segmentation.run_m_step(self._equations, model)
        segmentation.score_track(table, self._context, state, self._calibration, model, stats := SegmentationStats())
        return stats

    def _detect_object(
        self, state: NavState, background: TwoMotionModel, initial: SegmentationStats, include_young: bool
    ) -> _Detection | None:
        """`background` determines which tracks are searched, and `initial` holds the sums under it."""
        if initial.outlier_count < (min_count := max(_get_min_track_count(initial), initial.outlier_count / 4)):
            return None
        segmentation.solve_seeds(initial)
        use_both_seeds = include_young and initial.outlier_count > _OBJECTS.large_fraction * initial.valid_count
        for seed in initial.seed_velocities[: 2 if use_both_seeds else 1]:
            model = _OBJECT_ONLY.replace(excludes_known_object=background.excludes_known_object)
            model.parameters[OBJECT_VELOCITY] = seed
            if _count_object_tracks(self._fit_model(state, model, 0)) < min_count / 4:
                continue
            stats = self._fit_model(state, model, _OBJECTS.search_iterations)
            if _count_object_tracks(stats) < min_count or model.object_speed <= _OBJECTS.min_speed:
                continue
            if stats.cost <= self._fit_model(state, background.replace(), _OBJECTS.search_iterations).cost:
                return _Detection(model, self._fit_model(state, model, 0))
        return None

    def _detect_replacement(self, state: NavState, current: _Detection) -> _Detection | None:
        """A second object that is more likely to bias the pose: a slower one, or a much larger one."""
        model, stats = current
        has_many_unexplained = stats.unexplained_count > _OBJECTS.large_fraction * stats.valid_count
        if model.object_speed <= _OBJECTS.min_replacement_speed or not has_many_unexplained:
            return None
        initial = self._fit_model(state, _BACKGROUND_WITHOUT_OBJECT, 0)
        if other := self._detect_object(state, _BACKGROUND_WITHOUT_OBJECT, initial, include_young=True):
            is_slower = other.model.object_speed < model.object_speed
            min_size_ratio = _OBJECTS.slower_size_ratio if is_slower else _OBJECTS.faster_size_ratio
            if other.stats.object_count > stats.object_count * min_size_ratio:
                other.model.excludes_known_object = False
                return _Detection(other.model, self._fit_model(state, other.model, 0))
        self._fit_model(state, model, 0)  # restores the tracks' scores
        return None

    def _track_object(self, state: NavState, is_new: bool) -> _Detection:
        """With few background tracks, the known relative velocity shows which motion the pose has followed."""
        self._motion.velocity_noise = _OBJECTS.new_velocity_noise if is_new else _OBJECTS.velocity_noise
        model = _OBJECT_AND_BACKGROUND.replace(log_odds_offset=self._presence.log_odds)
        segmentation.set_object_prior(state, self._motion, model)
        return _Detection(model, self._fit_model(state, model, _OBJECTS.tracking_iterations))

    def _compute_drift_cost(self, state: NavState, initial: SegmentationStats) -> float:
        """The mature tracks' cost after the best pose correction, such as a jump in the IMU's biases requires."""
        min_outlier_count = _OBJECTS.min_mature_outlier_fraction * initial.mature_count
        if initial.mature_count < _OBJECTS.min_mature_count or initial.mature_outlier_count < min_outlier_count:
            return math.inf
        stats = self._fit_model(state, _BACKGROUND_ONLY.replace(is_mature_only=True), _OBJECTS.search_iterations)
        return stats.cost if stats.conflict_count <= _OBJECTS.max_conflict_count else math.inf

    @staticmethod
    def _get_max_drift_cost(initial: SegmentationStats, detection: _Detection | None) -> float:
        ratio = _OBJECTS.max_cost_ratio_with_object if detection else _OBJECTS.max_cost_ratio
        object_cost = detection.stats.mature_cost + _OBJECTS.object_cost_margin if detection else math.inf
        return float(min(object_cost, ratio * initial.mature_cost, initial.mature_cost - _OBJECTS.min_chi2_decrease))
