"""The per-track kernels of `TrackManager`, which is their only caller."""

import math as python_math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, flag
from cunls_ros.geometry import SE3
from cunls_ros.odometry.landmarks import (
    INVERSE_RANGE,
    ORIGIN,
    RAY,
    VARIANCE,
    Calibration,
    compute_match_products,
    transform_landmark,
)
from cunls_ros.odometry.smoother import CameraPose
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_state import TrackEvent, get_next_track_state, is_confirmed, was_mature
from cunls_ros.odometry.track_table import Track


@dataclass(frozen=True)
class TrackConfig:
    target_count: int = 40  # selected inliers that constrain a pose well
    max_miss_score: float = python_math.log(300)  # a correct track exceeds this by chance once in 300 frames
    min_inlier_ratio: float = 0.1  # lower bound of the ratio in the selection and in the miss score
    max_inlier_ratio: float = 0.8  # upper bound of the ratio in the miss score
    max_coasting_inlier_ratio: float = 0.4  # the same in a frame without a consensus
    alternate_inlier_ratio: float = 0.5  # below this ratio, tracks are also tested against their alternate points
    min_output_range_sigmas: float = 2.0  # a landmark with a less significant inverse range is reported as NaN

    reference_interval_s: float = 1.5  # age at which a reference point is replaced
    max_departure_s: float = 1.5  # a track that fails this soon after its initialization may be dynamic
    rehabilitation_s: float = 0.7  # such a track is static again once it is an inlier of a landmark this old
    max_motion_chi2: float = 16.0  # a track with a larger error fits neither the background nor the object
    log_odds_threshold: float = 3.0  # for labeling a track as dynamic, or with a minus sign as static
    weak_log_odds_threshold: float = 0.5  # for reporting an outlier, or with a minus sign for eligibility
    max_prior_log_odds: float = 8.0


TRACKS = TrackConfig()
kernels = KernelGroup()
_RESET_FIELDS = (
    *("column", "point", "in_window", "is_invalid", "alternate_count", "maybe_dynamic", "is_inlier", "fits_motion"),
    *("has_verified_reference", "log_odds", "prior_log_odds"),
)


class TrackContext(Record):
    """The inputs that are common to all tracks."""

    now_s, probation_s = field(), field()
    release_time_s = field()  # a track that was last seen earlier has ended
    has_consensus = flag()
    miss_penalty = field()  # added to miss_score for one outlier
    min_selected_age_s = field()  # a track of this age is selected even during probation


class ObjectPresence(Record):
    """What the track updates need to know about the dynamic object. Written by `DynamicObjectTracker`."""

    is_visible = flag()
    log_odds = field()  # that an arbitrary track is on it


class TrackStats(Record):
    """Sums over the tracks."""

    selected_count, probation_count = field(), field()
    inlier_count = field()
    window_inlier_count, depth_inlier_count, mature_inlier_count = field(), field(), field()
    significance_sum_sq = field()  # of the inliers' measured inverse ranges, in sigmas


class LabelStats(Record):
    """The expected numbers of tracks on the dynamic object and on the background."""

    dynamic_count, static_count = field(), field()


def approximate_logistic(log_odds: Any) -> Any:
    """Close to 1 / (1 + exp(-log_odds)), and faster."""
    return 1 / (1 + (1 - math.clip(log_odds, -30.0, 16.0) / 16) ** 16)


def _reset_track(track: Track, condition: Any) -> None:
    track.state = get_next_track_state(track.state, TrackEvent.RESET, condition)
    for name in _RESET_FIELDS:
        span, default = track.fields[name].span, track.fields[name].default
        track.values[span] = math.where(condition, default, track.values[span])


def _reject_landmark(track: Track, context: TrackContext, has_failed: Any, is_motion_possible: Any) -> None:
    track.state = get_next_track_state(track.state, TrackEvent.REJECTED, has_failed)
    # Every real track drifts from its landmark eventually, so only an early failure indicates motion.
    is_early = context.now_s - track.landmark_time_s < TRACKS.max_departure_s
    track.maybe_dynamic |= has_failed & is_motion_possible & is_early


@kernels.for_each_row
def reset_all(track: Track) -> None:
    _reset_track(track, True)


@kernels.for_each_row
def update_membership(track: Track, context: TrackContext) -> None:
    _reset_track(track, track.is_new)
    track.in_window &= track.last_seen_s >= context.release_time_s


@kernels.for_each_row
def apply_smoother_result(
    track: Track, context: TrackContext, initial: NavState, calibration: Calibration, camera: CameraPose
) -> None:
    # Landmarks outside the window move with the camera that measured them.
    correction = camera.world_T_left @ SE3.inverse(initial.pose @ calibration.body_T_left)
    track.in_window = track.column >= 0
    track.point = math.where(track.in_window, track.point, transform_landmark(correction, track.point))
    track.reference_point = transform_landmark(correction, track.reference_point)
    _reject_landmark(track, context, track.has_failed_test & track.in_window, True)
    track.is_invalid = False


@kernels.for_each_row
def select_track(track: Track, context: TrackContext, presence: ObjectPresence, stats: TrackStats) -> None:
    age_s, log_odds = context.now_s - track.landmark_time_s, track.log_odds + presence.log_odds
    is_usable = (track.dimension > 0) & ~track.maybe_dynamic
    track.is_static = is_usable & (~presence.is_visible | (log_odds < -TRACKS.log_odds_threshold))
    is_likely_static = ~presence.is_visible | (log_odds < -TRACKS.weak_log_odds_threshold)
    track.is_eligible = is_usable & is_likely_static & (track.point[VARIANCE] >= 0)
    is_reliable = is_confirmed(track.state) & track.is_static
    is_on_probation = is_reliable & (age_s < context.probation_s)
    track.is_selected = is_reliable & (~is_on_probation | (age_s >= context.min_selected_age_s))
    track.probation_age_s = math.where(is_on_probation, age_s, -1.0)
    track.state = get_next_track_state(track.state, TrackEvent.SELECTED, track.is_selected)
    stats.selected_count, stats.probation_count = track.is_selected, is_on_probation


@kernels.for_each_row
def match_alternate_points(track: Track, state: NavState, calibration: Calibration) -> None:
    is_outlier, is_tentative = (track.dimension > 0) & ~track.passes_test, ~is_confirmed(track.state)
    gate = calibration.get_gate(track.dimension) * calibration.gate_scale
    previous_point, is_adopted = track.point.copy(), cast(Any, False)
    for index, alternate in reversed(list(enumerate(track.alternate_points))):
        chi2 = compute_match_products(state.pose, calibration, alternate, track.observation)[0, 0]
        is_match = is_outlier & is_tentative & (track.alternate_count > index) & (chi2 < gate)
        track.point, is_adopted = math.where(is_match, alternate, track.point), is_match | is_adopted
    track.reference_point = math.where(is_adopted, track.point, track.reference_point)
    track.miss_score *= ~is_adopted
    track.state = get_next_track_state(track.state, TrackEvent.INLIER, is_adopted)
    track.has_verified_reference |= is_adopted
    track.in_window &= ~is_adopted
    # A tentative track takes the observation as its landmark, so its previous landmark becomes the alternate.
    world_point = transform_landmark(state.pose @ calibration.body_T_left, track.camera_point)
    newest = math.where(is_confirmed(track.state), world_point, previous_point)
    shifted = np.array([newest, *track.alternate_points[:-1]])
    track.alternate_points = math.where(is_outlier, shifted, track.alternate_points)
    track.alternate_count += is_outlier


@kernels.for_each_row
def apply_classification(track: Track, context: TrackContext, presence: ObjectPresence, stats: TrackStats) -> None:
    track.is_inlier = track.fits_motion = is_inlier = track.passes_test & context.has_consensus
    track.miss_score = math.where(is_inlier, 0.0, track.miss_score + (track.dimension > 0) * context.miss_penalty)
    track.state = get_next_track_state(track.state, TrackEvent.INLIER, is_inlier)
    is_recent = context.now_s - track.landmark_time_s < TRACKS.rehabilitation_s
    track.maybe_dynamic &= presence.is_visible | ~is_inlier | is_recent
    has_failed = is_confirmed(track.state) & (track.miss_score > TRACKS.max_miss_score)
    track.is_invalid |= has_failed & context.has_consensus & track.in_window
    _reject_landmark(track, context, has_failed, context.has_consensus)

    stats.inlier_count, stats.window_inlier_count = is_inlier, is_inlier & track.in_window
    stats.depth_inlier_count = is_inlier & (track.dimension > 2)
    stats.mature_inlier_count = is_inlier & was_mature(track.state)
    significance_sq = track.camera_point[INVERSE_RANGE] ** 2 / track.camera_point[VARIANCE]
    stats.significance_sum_sq = math.where(stats.depth_inlier_count, significance_sq, 0.0)


@kernels.for_each_row
def apply_motion_scores(track: Track, presence: ObjectPresence, stats: LabelStats) -> None:
    is_present, ratio = track.dimension > 0, track.log_likelihood_ratio
    track.fits_motion = track.motion_chi2 < TRACKS.max_motion_chi2 + math.where(ratio > 0, 2.0, -0.1) * ratio
    track.log_odds = math.where(track.fits_motion, track.prior_log_odds + ratio, track.log_odds)
    is_dynamic = is_present & (track.log_odds > TRACKS.log_odds_threshold)
    is_static = track.is_inlier & (track.log_odds + presence.log_odds < -TRACKS.log_odds_threshold)
    track.maybe_dynamic = is_dynamic | (track.maybe_dynamic & ~is_static)
    track.is_invalid |= is_dynamic & track.in_window
    track.in_window &= ~is_dynamic
    probability, is_counted = approximate_logistic(track.log_odds + presence.log_odds), is_present & track.fits_motion
    stats.dynamic_count, stats.static_count = probability * is_counted, (1 - probability) * is_counted


@kernels.for_each_row
def swap_labels(track: Track) -> None:
    log_odds = -track.log_odds
    _reset_track(track, True)
    track.log_odds, track.maybe_dynamic = log_odds, log_odds > TRACKS.log_odds_threshold


@kernels.for_each_row
def reset_log_odds(track: Track) -> None:
    track.log_odds = track.prior_log_odds = 0.0


@kernels.for_each_row
def clear_labels(track: Track) -> None:
    track.maybe_dynamic &= track.log_odds <= TRACKS.log_odds_threshold
    track.has_verified_reference = track.fits_motion = False  # the reference points came from wrong poses


@kernels.for_each_row
def initialize_landmark(
    track: Track, context: TrackContext, state: NavState, calibration: Calibration, presence: ObjectPresence
) -> None:
    world_point = transform_landmark(state.pose @ calibration.body_T_left, track.camera_point)
    is_present = track.dimension > 0
    is_initialized = is_present & ~is_confirmed(track.state)
    track.point = math.where(is_initialized, world_point, track.point)
    track.in_window &= ~is_initialized
    track.miss_score = math.where(is_initialized, 0.0, track.miss_score)
    track.landmark_time_s = math.where(is_initialized, context.now_s, track.landmark_time_s)
    track.is_observed = (track.is_inlier | is_initialized) & ~track.maybe_dynamic
    track.is_smoother_input = track.is_observed | (track.column >= 0)

    is_verified = (track.has_verified_reference & (presence.is_visible | ~is_initialized)) | track.fits_motion
    max_age_s = math.where(track.fits_motion, TRACKS.reference_interval_s, 2 * TRACKS.reference_interval_s)
    is_replaced = is_present & (~is_verified | (context.now_s - track.reference_time_s > max_age_s))
    track.reference_point = math.where(is_replaced, world_point, track.reference_point)
    track.reference_time_s = math.where(is_replaced, context.now_s, track.reference_time_s)
    track.has_verified_reference = math.where(is_replaced, track.fits_motion, is_verified)
    track.log_odds *= presence.is_visible
    clipped_log_odds = math.clip(track.log_odds, -TRACKS.max_prior_log_odds, TRACKS.max_prior_log_odds)
    track.prior_log_odds = math.where(is_replaced, clipped_log_odds, track.prior_log_odds * presence.is_visible)

    point = track.point
    is_finite = is_present & (point[INVERSE_RANGE] > TRACKS.min_output_range_sigmas * math.sqrt(point[VARIANCE]))
    position = point[ORIGIN] + point[RAY] / math.where(is_finite, point[INVERSE_RANGE], np.nan)
    is_static_inlier = track.is_inlier & ~track.maybe_dynamic & (track.log_odds < TRACKS.weak_log_odds_threshold)
    track.output = [is_static_inlier, *position]
