"""Kernels that fit two motions to the tracks by expectation-maximization: the background's and one object's."""

import math as python_math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, flag
from cunls_ros.geometry import Array
from cunls_ros.geometry.linearize import symmetrize, whiten
from cunls_ros.odometry.landmarks import INVERSE_RANGE, VARIANCE, Calibration, compute_match_products
from cunls_ros.odometry.state import NavState
from cunls_ros.odometry.track_state import was_mature
from cunls_ros.odometry.track_table import Track
from cunls_ros.odometry.track_updates import TRACKS, LabelStats, TrackContext, approximate_logistic


@dataclass(frozen=True)
class SegmentationConfig:
    """The chi-squared values refer to a track's error since its reference point."""

    outlier_chi2: float = 8.0  # a larger error is a background outlier
    conflict_chi2: float = 12.0  # a track conflicts with a pose correction that raises its error above this
    truncation_chi2: float = 30.0  # largest contribution of one track to the cost
    max_search_chi2: float = 3e3  # tracks with larger errors are ignored in the search for an object
    max_tracking_chi2: float = 1e5  # the same while the object's velocity is known
    min_stable_age_s: float = 0.22  # a background inlier with an older reference point is stable


SEGMENTATION = SegmentationConfig()
OBJECT_VELOCITY = slice(12, 15)
kernels = KernelGroup()


class TwoMotionModel(Record):
    """Five vectors in body axes.

    They are the errors of the body's rotation, position, angular velocity and velocity, and then the body's additional
    velocity relative to the object.
    """

    parameters = field(15)
    prior_mean, prior_sigmas = field(15), field(5)
    max_chi2 = field(default=SEGMENTATION.max_search_chi2)
    log_odds_offset = field()  # added to each track's log-odds
    is_mature_only, excludes_known_object = flag(), flag()

    @property
    def object_speed(self) -> float:
        return python_math.hypot(*self.parameters[OBJECT_VELOCITY].tolist())


class ObjectMotion(Record):
    velocity = field(3)  # the body's additional velocity relative to the object, in world axes
    velocity_noise = field(2)  # sigma of its change per frame: a fraction of the speed, and m/s


class NormalEquations(Record):
    matrix, gradient = field(15, 15), field(15)


class SegmentationStats(LabelStats):
    """Sums over the tracks under one model."""

    cost, mature_cost = field(), field()
    valid_count, mature_count = field(), field()
    outlier_count, mature_outlier_count = field(), field()  # of the background's motion
    conflict_count = field()  # fit much better without the model's pose correction
    stable_count = field()
    unexplained_count = field()  # outliers of both motions
    object_count = field()  # clearly move with the object
    reverse_count = field()  # clearly move in the opposite direction
    seed_matrices, seed_gradients = field(2, 3, 3), field(2, 3)  # two weightings of the outliers' normal equations
    seed_velocities = field(2, 3)  # their solutions


class _TrackErrors(NamedTuple):
    """A track's chi-squared since its reference point, as a quadratic in the body's displacement."""

    is_valid: Any
    hessian: Array
    gradient: Array
    object_jacobian: Array  # of the displacement relative to the object, by the model's parameters
    uncorrected_chi2: Any
    static_chi2: Any
    dynamic_chi2: Any
    reverse_chi2: Any  # with the object's velocity negated


def _compute_track_errors(
    track: Track, context: TrackContext, state: NavState, calibration: Calibration, model: TwoMotionModel
) -> _TrackErrors:
    products = compute_match_products(state.pose, calibration, track.reference_point, track.observation)
    is_valid = (track.dimension > 0) & (was_mature(track.state) | ~model.is_mature_only)
    is_valid &= (track.log_odds < TRACKS.log_odds_threshold) | ~model.excludes_known_object
    is_valid = is_valid & (track.point[VARIANCE] >= 0) & (products[0, 0] < model.max_chi2)
    products = math.where(is_valid, symmetrize(products), 0.0)
    hessian, gradient, age_s = products[1:, 1:], products[1:, 0], context.now_s - track.reference_time_s
    static_jacobian, object_jacobian = (
        np.hstack([np.eye(6), np.eye(6) * age_s, np.eye(6, 3, -3) * (age_s * k)]) for k in (0, 1)
    )
    static_step = static_jacobian @ model.parameters
    object_step = (object_jacobian - static_jacobian) @ model.parameters
    residual_gradient = hessian @ static_step - gradient
    static = products[0, 0] + static_step @ (residual_gradient - gradient)
    quadratic, linear = object_step @ hessian @ object_step, 2 * object_step @ residual_gradient
    costs = (math.maximum(cost, 0.0) for cost in (static, static + quadratic + linear, static + quadratic - linear))
    return _TrackErrors(is_valid, hessian, gradient, object_jacobian, products[0, 0], *costs)


@kernels.for_each_row
def score_track(
    track: Track,
    context: TrackContext,
    state: NavState,
    calibration: Calibration,
    model: TwoMotionModel,
    stats: SegmentationStats,
) -> None:
    errors, config = _compute_track_errors(track, context, state, calibration, model), SEGMENTATION
    is_valid, static, dynamic = errors.is_valid, errors.static_chi2, errors.dynamic_chi2
    track.log_likelihood_ratio = (static - dynamic) / 2
    track.motion_chi2 = math.where(is_valid, math.minimum(static, dynamic), np.inf)

    is_outlier, cost = static > config.outlier_chi2, math.minimum(math.minimum(static, dynamic), config.truncation_chi2)
    stats.valid_count, stats.outlier_count, stats.cost = is_valid, is_outlier, cost
    stats.mature_count, stats.mature_outlier_count, stats.mature_cost = (
        value * was_mature(track.state) for value in (is_valid, is_outlier, cost)
    )
    stats.stable_count = is_valid & ~is_outlier & (context.now_s - track.reference_time_s > config.min_stable_age_s)
    stats.unexplained_count = is_outlier & (dynamic > config.outlier_chi2)
    stats.conflict_count = (static > config.conflict_chi2) & (errors.uncorrected_chi2 < static / 3)
    # Within 1 m, calibration errors resemble motion.
    min_decrease = 2 * TRACKS.log_odds_threshold * (1 + track.reference_point[INVERSE_RANGE] ** 4)
    stats.object_count, stats.reverse_count = (
        (static - chi2 > min_decrease) & (chi2 < static / 2) for chi2 in (dynamic, errors.reverse_chi2)
    )

    J = errors.object_jacobian[:, OBJECT_VELOCITY]
    information = symmetrize(J.T @ errors.hessian @ J)
    # Old tracks measure a slow object best, but their errors can mask an object of young tracks: hence two weightings.
    weights = is_outlier / np.array([static + config.outlier_chi2, information.trace() * 1e-3 + 1e-9])
    stats.seed_matrices = weights[:, None, None] * information
    stats.seed_gradients = np.outer(weights, errors.gradient @ J)


@kernels.for_each_row
def run_e_step(
    track: Track,
    context: TrackContext,
    state: NavState,
    calibration: Calibration,
    model: TwoMotionModel,
    equations: NormalEquations,
) -> None:
    errors = _compute_track_errors(track, context, state, calibration, model)
    log_odds = (errors.static_chi2 - errors.dynamic_chi2) / 2 + track.prior_log_odds * ~model.excludes_known_object
    probability = approximate_logistic(log_odds + model.log_odds_offset)
    object_weight = probability / (1 + errors.dynamic_chi2 / TRACKS.max_motion_chi2) ** 2
    total_weight = (1 - probability) / (1 + errors.static_chi2 / TRACKS.max_motion_chi2) ** 2 + object_weight
    J, weights, lower = errors.object_jacobian, np.repeat([total_weight, object_weight], [12, 3]), np.tril_indices(15)
    equations.matrix[lower] = (J.T @ errors.hessian @ J * weights[:, None])[lower]
    equations.gradient = errors.gradient @ J * weights


def _solve_positive_definite(matrix: Array, gradient: Array) -> Array:
    return np.array([whiten(matrix, axis) for axis in np.eye(len(matrix))]) @ whiten(matrix, gradient)


@kernels.once
def solve_seeds(stats: SegmentationStats) -> None:
    stats.seed_velocities = list(map(_solve_positive_definite, stats.seed_matrices + np.eye(3), stats.seed_gradients))


@kernels.once
def run_m_step(equations: NormalEquations, model: TwoMotionModel) -> None:
    information = model.prior_sigmas.repeat(3) ** -2
    model.parameters = _solve_positive_definite(
        symmetrize(equations.matrix) + np.diag(information), equations.gradient + information * model.prior_mean
    )


@kernels.once
def set_object_prior(state: NavState, motion: ObjectMotion, model: TwoMotionModel) -> None:
    model.parameters[OBJECT_VELOCITY] = model.prior_mean[OBJECT_VELOCITY] = motion.velocity @ state.pose[:3, :3]
    model.prior_sigmas[3] = math.sqrt(3 * state.compute_velocity_covariance().trace())
    model.prior_sigmas[4] = motion.velocity_noise @ [math.norm(motion.velocity), 1]
