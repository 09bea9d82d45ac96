"""Inertial RANSAC: one `Problem` that is refilled for each frame, and the chi-squared tests before and after it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, flag, pose_field
from cunls_ros.config import Config
from cunls_ros.factors import Shared, factor
from cunls_ros.factors.imu import BiasWalk, Imu
from cunls_ros.geometry import SE3, SO3, Array, Vector, make_homogeneous
from cunls_ros.geometry.linearize import compute_jacobian, whiten
from cunls_ros.odometry.landmarks import (
    MATCH_VARIANCE_SCALE,
    OBSERVATION_SIZE,
    ORIGIN,
    POINT_SIZE,
    WEIGHTS,
    Calibration,
    compute_match_error,
    compute_match_products,
    compute_reprojection_error,
)
from cunls_ros.odometry.motion import BodyVelocity, MotionFactorData
from cunls_ros.odometry.state import NavState, PoseUpdate, Prediction, RelativeCovariance
from cunls_ros.odometry.track_table import Track
from cunls_ros.solver import AlwaysOn, GaussNewtonMinimizer, Huber, Problem, RansacGaussNewtonMinimizer, Sampled, States


@dataclass(frozen=True)
class RansacConfig:
    prediction_variance_scale: float = 4.0  # covers the ignored correlation between prediction and landmarks
    tight_prediction_sigma: float = 0.05  # rad and m, root of the scaled covariance's trace
    tight_min_inliers: int = 3  # replaces Config.min_inliers for a tighter prediction, where chance matches are rare
    solution_sigma_rad: float = 2e-3  # noise of a pose from few or poor matches
    solution_sigma_m: float = 1e-2
    state_tolerance: float = 1e-8  # the minimizers' options of the same names
    cost_tolerance: float = 1e-3
    inertial_cost_tolerance: float = 0.2  # from an inertial prediction, one step nearly converges


_RANSAC = RansacConfig()
_RANGE_WHITENING = slice(POINT_SIZE, POINT_SIZE + 5)
kernels = KernelGroup()


class _ProblemData(MotionFactorData):
    """The problem's data except for the matches. The origin is the start position, for precision in float32."""

    origin = field(3)
    start_pose, end_pose, end_velocity = pose_field(), pose_field(), field(3)
    mean, covariance = field(9), field(9, 9)  # of the start velocity and biases
    prediction_variance = field()
    is_selected_only, is_gated = flag(), flag()


class _TestResults(Record):
    prediction_chi2 = field()  # of the solution's distance from the prediction
    selected_inlier_count = field()


@kernels.once
def _fill_problem_data(
    start: NavState, motion: MotionFactorData, end: NavState, relative: RelativeCovariance, data: _ProblemData
) -> None:
    data.values[: len(motion.values)], data.origin = motion.values, start.pose[:3, 3]
    data.start_pose, data.end_pose = (
        make_homogeneous(state.pose[:3, :3], state.pose[:3, 3] - data.origin) for state in (start, end)
    )
    data.mean, data.covariance = np.concatenate([start.velocity, start.bias]), relative.start_covariance
    data.end_velocity = end.velocity
    data.prediction_variance = relative.covariance.trace() * _RANSAC.prediction_variance_scale


@kernels.for_each_row
def _gate_match(
    track: Track, calibration: Calibration, end: NavState, relative: RelativeCovariance, data: _ProblemData
) -> None:
    error, range_error = compute_match_error(end.pose, calibration, track.point, track.observation)
    J, gate = compute_jacobian(error, (SE3, end.pose)), calibration.get_gate(track.dimension)
    pose_covariance = relative.covariance * _RANSAC.prediction_variance_scale
    innovation = whiten(np.eye(5) + np.outer(range_error, range_error) + J @ pose_covariance @ J.T, error)
    track.is_candidate = math.where(data.is_selected_only, track.is_selected, track.is_eligible)
    track.ransac_inlier = track.is_candidate & (innovation @ innovation < math.where(data.is_gated, gate, np.inf))

    (landmark, observation), norm = track.factor_data, math.sqrt(1 + range_error @ range_error)
    landmark[:POINT_SIZE], observation[:] = track.point, track.observation
    landmark[ORIGIN] -= data.origin
    # With this vector u, I - u u' whitens the covariance I + range_error range_error'.
    landmark[_RANGE_WHITENING] = range_error / math.sqrt(norm * (norm + 1))
    # After this scaling, one inlier threshold applies to matches of every dimension.
    observation[WEIGHTS] *= math.sqrt(calibration.gates[4] / (gate * MATCH_VARIANCE_SCALE))


@kernels.once
def _compare_with_prediction(
    end: NavState, relative: RelativeCovariance, data: _ProblemData, update: PoseUpdate, results: _TestResults
) -> None:
    update.pose[:3, 3] += data.origin
    rotation, translation = SO3.local(end.pose[:3, :3], update.pose[:3, :3]), SE3.between(end.pose, update.pose)[:3, 3]
    solution_covariance = np.diag(np.repeat([_RANSAC.solution_sigma_rad, _RANSAC.solution_sigma_m], 3) ** 2)
    covariance = relative.covariance * _RANSAC.prediction_variance_scale + solution_covariance
    whitened = whiten(covariance, np.concatenate([rotation, translation]))
    results.prediction_chi2 = whitened @ whitened


@kernels.for_each_row
def _classify_match(track: Track, calibration: Calibration, update: PoseUpdate, results: _TestResults) -> None:
    products = compute_match_products(update.pose, calibration, track.point, track.observation)
    gate = calibration.get_gate(track.dimension) * calibration.gate_scale
    track.passes_test = (track.ransac_inlier | ~track.is_candidate) & (products[0, 0] < gate)
    update.information = math.where(track.passes_test, products[1:, 1:][np.tril_indices(6)], 0.0)
    results.selected_inlier_count = track.passes_test & track.is_selected


@factor(SE3, whitened=True)
def _Match(pose: Array, landmarks: Array, observations: Array, body_T_left: Array, right_T_left: Array) -> Array:
    error = compute_reprojection_error(pose @ body_T_left, right_T_left, landmarks, observations)
    return error - landmarks[_RANGE_WHITENING] * (landmarks[_RANGE_WHITENING] @ error)


@factor(Vector(3), Vector(6), shapes=((9,), (9, 9)), precise=True, whitened=True)
def _JointPrior(velocity: Array, bias: Array, mean: Array, covariance: Array) -> Array:
    return whiten(covariance, np.concatenate([velocity, bias]) - mean)


class GatedMatches(NamedTuple):
    prediction: Prediction
    rows: Array  # of the candidates inside the prediction's gate
    is_selected_only: bool  # otherwise all eligible tracks were candidates


class Consensus(NamedTuple):
    update: PoseUpdate
    rows: Array  # of the inliers


class InertialRansac:
    """Finds the pose that is consistent with most matches and with the motion since the last keyframe."""

    def __init__(self, config: Config, device: str, calibration: Calibration, gates: Array) -> None:
        """`gates` holds chi-squared thresholds, indexed by degrees of freedom. This builds the solver's kernels."""
        self._config, self._calibration, self.gates = config, calibration, gates
        self._data, self._results = _ProblemData(covariance=np.eye(9)), _TestResults()
        self._is_sampling = config.use_ransac and config.reject_outliers
        self._problem = self._create_problem()
        self._inertial_minimizer, self._visual_minimizer = self._create_minimizers(device)
        for minimizer in self._inertial_minimizer, self._visual_minimizer:
            minimizer.plan(self._problem)

    def _create_problem(self) -> Problem:
        """The factors keep views of `_data` and `_calibration`, so a solve updates only the matches and states."""
        data, calibration, problem = self._data, self._calibration, Problem()
        start = States(SE3, data.start_pose, True), States(Vector(3), np.zeros(3)), States(Vector(6), np.zeros(6))
        pose, velocity, bias = States(SE3, np.eye(4)), States(Vector(3), np.zeros(3)), States(Vector(6), np.zeros(6))
        initial_values = data.mean[:3], data.mean[3:], data.end_pose, data.end_velocity, data.mean[3:]
        self._initial_values = list(zip((*start[1:], pose, velocity, bias), initial_values, strict=True))
        self._pose, self._velocity = pose, velocity
        extrinsics = Shared(calibration.body_T_left), Shared(calibration.right_T_left)
        self._matches = problem.add(
            _Match(*np.zeros((2, 3, OBSERVATION_SIZE)), *extrinsics),
            pose,
            role=Sampled(np.sqrt(self.gates[4])),
            loss=None if self._is_sampling else Huber(self._config.huber_sigmas),
        )
        problem.add(Imu(data.motion), *start[:2], pose, velocity, start[2], role=AlwaysOn())
        problem.add(BiasWalk(data.bias_sigmas), start[2], bias, role=AlwaysOn())
        problem.add(_JointPrior(data.mean, data.covariance), *start[1:], role=AlwaysOn())
        problem.add(BodyVelocity(data.body_velocity, data.body_velocity_weights), pose, velocity, role=AlwaysOn())
        return problem

    def _create_minimizers(self, device: str) -> tuple[Any, Any]:
        """Returns the minimizers for an inertial prediction and for a constant-velocity prediction."""
        options: dict[str, Any] = {"state_tolerance": _RANSAC.state_tolerance, "cost_tolerance": _RANSAC.cost_tolerance}
        if not self._is_sampling:
            minimizer = GaussNewtonMinimizer(device=device, **options)
            return minimizer, minimizer
        visual = RansacGaussNewtonMinimizer(
            device=device, sample_size=3, seed=self._config.seed, check_determinacy=False, **options
        )
        # The inertial prior constrains the degrees of freedom that two matches leave undetermined.
        tolerance = _RANSAC.inertial_cost_tolerance
        return replace(visual, sample_size=2, hypothesis_iterations=2, cost_tolerance=tolerance), visual

    def gate_matches(self, table: Track, prediction: Prediction, is_selected_only: bool) -> GatedMatches:
        """Excludes matches outside the chi-squared gate of an IMU prediction: enough outliers outweigh any prior."""
        data, segment = self._data, prediction.segment
        data.is_gated = self._config.reject_outliers and (segment.is_inertial or not self._is_sampling)
        data.is_selected_only = is_selected_only
        _fill_problem_data(prediction.start, segment, prediction.end, prediction.relative, data)
        _gate_match(table, self._calibration, prediction.end, prediction.relative, data)
        return GatedMatches(prediction, table.ransac_inlier.nonzero()[0], is_selected_only)

    def find_consensus(self, table: Track, matches: GatedMatches) -> Consensus | None:
        """`matches` must be the latest result of `gate_matches`. Returns None if there are too few inliers."""
        data, prediction, rows = self._data, matches.prediction, matches.rows
        is_tight = data.prediction_variance < _RANSAC.tight_prediction_sigma**2
        min_inliers = _RANSAC.tight_min_inliers if is_tight else self._config.min_inliers
        if len(rows) < min_inliers:
            return None

        factor_data = table.factor_data.take(rows, axis=2).swapaxes(1, 2).astype(np.float32, order="C")
        self._matches.update(factor_data[0], factor_data[1])
        for states, values in self._initial_values:
            states.array = values
        is_inertial = prediction.segment.is_inertial
        summary = (self._inertial_minimizer if is_inertial else self._visual_minimizer).minimize(self._problem)
        if not summary.success:
            return None

        update = PoseUpdate(pose=self._pose.values, velocity=self._velocity.values)
        _compare_with_prediction(prediction.end, prediction.relative, data, update, self._results)
        # Matches that pass the gate individually may jointly imply a pose outside the prediction's gate.
        if data.is_gated and is_inertial and self._results.prediction_chi2 > self.gates[6]:
            return None
        if not self._is_sampling:
            self.classify_matches(table, Consensus(update, rows))
        rows = rows[summary.inlier_mask(self._matches) if self._is_sampling else table.passes_test[rows] > 0]
        return Consensus(update, rows) if len(rows) >= min_inliers else None

    def classify_matches(self, table: Track, consensus: Consensus) -> float:
        """Writes `passes_test` and `consensus.update.information`. Returns the number of selected tracks that pass."""
        table.ransac_inlier = False
        table.ransac_inlier[consensus.rows] = True
        _classify_match(table, self._calibration, consensus.update, self._results)
        return float(self._results.selected_inlier_count)
