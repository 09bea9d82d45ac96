"""Predicts the left camera's motion between frames, from the gyro and from a pose fitted to the tracks.

The prediction only initializes the search. No track is rejected because of it.
"""

from enum import IntEnum, auto
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend import Buffer, disk_cached
from cunls_ros.backend.records import Record, field, flag, pose_field
from cunls_ros.frontend.track_loops import (
    TrackKernel,
    generate_source,
    repeat_steps,
    sum_over_tracks,
    update_record,
    update_tracks,
)
from cunls_ros.frontend.tracks import Track, TrackState
from cunls_ros.geometry import SE3, SO3, Array, make_homogeneous
from cunls_ros.geometry.linearize import compute_jacobian, whiten
from cunls_ros.geometry.matrices import normalize_vector
from cunls_ros.sensors.imu_buffer import ImuBuffer
from cunls_ros.sensors.rig import Rig

_FIT_ITERATIONS = 4
_FIT_SAMPLE_SIZE = 64  # tracks


class MotionConfig(Record):
    # Prediction
    max_interval_ratio = field(default=3.5)  # after a longer interval, relative to the last, the velocity is unknown
    max_rotation_rad = field(default=1.4)  # a larger rotation leaves no overlap, or comes from a faulty gyro
    max_gyro_staleness_s = field(default=0.05)  # mean over the interval; above it the gyro is not used
    max_gyro_error_ratio = field(default=4.0)  # the gyro's mean squared error, relative to constant velocity's
    gyro_error_tolerance_px = field(default=2.0)  # an RMS error that is acceptable at any ratio

    # Error statistics and gyro bias
    smoothing_factor = field(default=0.2)  # the weight of one frame in the exponential moving averages
    max_error_rad = field(default=0.1)  # one frame's rotation error is clipped to this
    max_gyro_bias_error_rad_s = field(default=0.2)  # a larger gyro error does not update the bias

    # Pose fit
    initial_loss_scale_px = field(default=12.0)  # of the Cauchy loss; each iteration halves it
    unranged_weight = field(default=0.1)  # of a track without a measured range, relative to one with it
    min_inlier_weight = field(default=0.3)  # a track with a larger robust weight is an inlier
    min_inlier_count = field(default=4)  # tracks; with fewer the fit is not used for prediction
    rotation_damping = field(default=1e-2)  # in tracks' weights; keeps the prediction in unobserved directions
    translation_damping = field(default=1e-3)  # 1/m^2
    outlier_threshold_px = field(default=3.0)  # between a track and its prediction, or between two predictions

    # Second search
    min_lost_fraction = field(default=1 / 8)  # of the previous frame's tracks
    min_mispredicted_fraction = field(default=1 / 8)  # of the matched tracks


class MotionInput(Record):
    focal_length_px = field()
    camera_R_body = field(3, 3)
    interval_s = field()  # since the previous frame
    imu_integral = field(7)  # over that interval: gyro (rad), accelerometer (m/s), sample staleness (s^2)
    has_imu = flag()


class MotionPrediction(Record):
    current_T_previous = pose_field()
    interval_ratio = field()  # this frame's interval over the previous one; 0 if the velocity is unknown
    is_valid = flag()


class MotionHistory(Record):
    """The previous frame's fit, and statistics of the earlier ones."""

    rotation, translation = field(3), field(3)  # of current_T_previous: a rotation vector in rad, and m
    interval_s = field()
    is_valid = flag()  # the fit had enough inliers
    gyro_bias = field(3)  # rad/s, in the rate of `rotation`
    gyro_error_sq, constant_velocity_error_sq = field(), field()  # rad^2, mean squared errors of the two predictors


class MotionFit(Record):
    current_T_previous = pose_field()
    loss_scale_px = field()


class NormalEquations(Record):
    hessian = field(21)  # the lower triangle
    gradient = field(6)
    inlier_count = field()


class MatchCounts(Record):
    matched_count, lost_count = field(), field()


class MispredictionCount(Record):
    track_count = field()


def transform_ray(current_T_previous: Array, ray: Array, inverse_range: Any) -> Array:
    """The point at `ray / inverse_range` in the current frame, in units of its previous range."""
    return current_T_previous[:3, :3] @ ray + current_T_previous[:3, 3] * inverse_range


def _squared_norm(vector: Array) -> Any:
    return vector @ vector


def _is_above_threshold(ray_error: Array, inputs: MotionInput, config: MotionConfig) -> Any:
    return _squared_norm(ray_error) > (config.outlier_threshold_px / inputs.focal_length_px) ** 2


def _integrate_gyro(inputs: MotionInput, history: MotionHistory, config: MotionConfig) -> tuple[Array, Any]:
    """The bias-corrected rotation vector of current_T_previous, and whether the samples are recent enough."""
    rotation = -(inputs.camera_R_body @ inputs.imu_integral[:3]) - history.gyro_bias * inputs.interval_s
    return rotation, inputs.has_imu & (inputs.imu_integral[6] < config.max_gyro_staleness_s * inputs.interval_s)


def predict_motion(
    prediction: MotionPrediction, inputs: MotionInput, history: MotionHistory, config: MotionConfig
) -> None:
    """Constant velocity, with the gyro's rotation unless that has recently been much less accurate."""
    ratio = inputs.interval_s / history.interval_s
    ratio = math.where(ratio < config.max_interval_ratio, ratio, 0.0)
    gyro_rotation, has_gyro = _integrate_gyro(inputs, history, config)
    tolerance_sq = (config.gyro_error_tolerance_px / inputs.focal_length_px) ** 2
    max_gyro_error_sq = config.max_gyro_error_ratio * history.constant_velocity_error_sq + tolerance_sq
    uses_gyro = has_gyro & (history.gyro_error_sq <= max_gyro_error_sq)
    rotation = math.where(uses_gyro, gyro_rotation, history.rotation * ratio)
    rotation = math.where(_squared_norm(rotation) < config.max_rotation_rad**2, rotation, 0.0)
    translation = SO3.exp(history.rotation) @ history.translation * ratio
    prediction.current_T_previous = make_homogeneous(SO3.exp(rotation), translation)
    prediction.interval_ratio, prediction.is_valid = ratio, history.is_valid & (ratio > 0)


def count_matches(counts: MatchCounts, track: Track) -> None:
    counts.matched_count, counts.lost_count = track.state == TrackState.TRACKED, track.state == TrackState.PENDING


def initialize_fit(fit: MotionFit, prediction: MotionPrediction, config: MotionConfig) -> None:
    fit.current_T_previous, fit.loss_scale_px = prediction.current_T_previous, config.initial_loss_scale_px


def linearize_track(
    equations: NormalEquations, track: Track, fit: MotionFit, inputs: MotionInput, config: MotionConfig
) -> None:
    """One track's term of the Gauss-Newton system, under a Cauchy loss on the angle between its ray and the fit's."""
    point = transform_ray(fit.current_T_previous, track.previous_ray, track.inverse_range)
    residual = point[:2] * track.ray[2] - track.ray[:2] * point[2]
    J = compute_jacobian(residual, (SE3, fit.current_T_previous))
    error_sq = _squared_norm(math.cross(point, track.ray)) * (inputs.focal_length_px / fit.loss_scale_px) ** 2
    weight = math.where(track.has_range, 1.0, config.unranged_weight) / (1 + error_sq)
    equations.hessian, equations.gradient = (J.T * weight @ J)[np.tril_indices(6)], J.T * weight @ residual
    equations.inlier_count = weight > config.min_inlier_weight


def update_fit(fit: MotionFit, equations: NormalEquations, config: MotionConfig) -> None:
    """One damped Gauss-Newton step, which is skipped if it is not finite."""
    hessian = np.diag([config.rotation_damping] * 3 + [config.translation_damping] * 3)
    hessian[np.tril_indices(6)] += equations.hessian
    inverse_factor = np.array([whiten(hessian, axis) for axis in np.eye(6)])  # L^-T, where L L' is the Hessian
    step = -(inverse_factor @ (equations.gradient @ inverse_factor))
    step = math.where(_squared_norm(step) < math.inf, step, 0.0)
    fit.current_T_previous, fit.loss_scale_px = SE3.advance(fit.current_T_previous, step), fit.loss_scale_px / 2


def count_mispredictions(
    count: MispredictionCount,
    track: Track,
    fit: MotionFit,
    prediction: MotionPrediction,
    inputs: MotionInput,
    config: MotionConfig,
) -> None:
    difference = transform_ray(fit.current_T_previous - prediction.current_T_previous, track.ray, track.inverse_range)
    count.track_count = _is_above_threshold(math.cross(difference, track.ray), inputs, config)


def predict_from_fit(prediction: MotionPrediction, fit: MotionFit) -> None:
    prediction.current_T_previous, prediction.is_valid = fit.current_T_previous, True


def update_history(
    history: MotionHistory, fit: MotionFit, equations: NormalEquations, inputs: MotionInput, config: MotionConfig
) -> None:
    """Compares both rotation predictors with the fit, and updates the gyro bias from the gyro's error."""
    rotation, interval_s = SO3.log(fit.current_T_previous[:3, :3]), inputs.interval_s
    is_valid = (equations.inlier_count >= config.min_inlier_count) & (interval_s > 0)
    gyro_rotation, has_gyro = _integrate_gyro(inputs, history, config)
    gyro_error, is_comparable = gyro_rotation - rotation, is_valid & has_gyro
    extrapolated_rotation = math.where(history.is_valid, history.rotation * (interval_s / history.interval_s), 0.0)

    def update_average(average: Any, error: Array) -> Any:
        error_sq = math.minimum(_squared_norm(error), config.max_error_rad**2)
        return math.where(is_comparable, average + config.smoothing_factor * (error_sq - average), average)

    history.gyro_error_sq = update_average(history.gyro_error_sq, gyro_error)
    history.constant_velocity_error_sq = update_average(
        history.constant_velocity_error_sq, extrapolated_rotation - rotation
    )
    is_bias = is_comparable & (_squared_norm(gyro_error) < (config.max_gyro_bias_error_rad_s * interval_s) ** 2)
    history.gyro_bias += math.where(is_bias, gyro_error * (config.smoothing_factor / interval_s), 0.0)
    history.rotation, history.translation = rotation, fit.current_T_previous[:3, 3]
    history.interval_s, history.is_valid = interval_s, is_valid


def propagate_track(track: Track, fit: MotionFit, inputs: MotionInput, config: MotionConfig) -> None:
    """Moves the range to the current frame, and stores the residual flow for the next prediction.

    A track with a measured range keeps that flow only if it is an outlier twice in a row, as on a dynamic object.
    """
    point = transform_ray(fit.current_T_previous, track.previous_ray, track.inverse_range)
    residual_flow = track.ray - normalize_vector(point)
    is_outlier = _is_above_threshold(residual_flow, inputs, config)
    track.residual_flow = math.where(~track.has_range | (is_outlier & track.is_motion_outlier), residual_flow, 0.0)
    track.is_motion_outlier, track.inverse_range = is_outlier, track.inverse_range / math.norm(point)


class _Stage(IntEnum):
    PREDICT = auto()
    FIT = auto()
    COUNT_MISPREDICTIONS = auto()
    PREDICT_FROM_FIT = auto()
    END_FRAME = auto()


_RECORD_TYPES = (
    MotionConfig,
    MotionInput,
    MotionPrediction,
    MotionHistory,
    MotionFit,
    NormalEquations,
    MatchCounts,
    MispredictionCount,
)


@disk_cached
def _generate_source() -> str:
    tracked = {TrackState.TRACKED}
    iteration = sum_over_tracks(linearize_track, tracked, _FIT_SAMPLE_SIZE), update_record(update_fit)
    stages = {
        _Stage.PREDICT: [update_record(predict_motion)],
        _Stage.FIT: [
            sum_over_tracks(count_matches, {TrackState.TRACKED, TrackState.PENDING}),
            update_record(initialize_fit),
            repeat_steps(_FIT_ITERATIONS, *iteration),
        ],
        _Stage.COUNT_MISPREDICTIONS: [sum_over_tracks(count_mispredictions, tracked)],
        _Stage.PREDICT_FROM_FIT: [update_record(predict_from_fit)],
        _Stage.END_FRAME: [update_record(update_history), update_tracks(propagate_track, tracked)],
    }
    return generate_source(stages, _RECORD_TYPES)


class MotionPredictor:
    """For each frame, call `predict_motion`, match the tracks, and then call `fit_motion` and `end_frame`."""

    def __init__(self, rig: Rig, tracks: Buffer) -> None:
        self.config, self.prediction, self._history = MotionConfig(), MotionPrediction(), MotionHistory()
        self._inputs = MotionInput(
            focal_length_px=rig.left.fx * rig.left.paraxial_scale, camera_R_body=rig.body_T_left[:3, :3].T
        )
        self._equations, self._counts, self._mispredictions = NormalEquations(), MatchCounts(), MispredictionCount()
        records = self.config, self._inputs, self.prediction, self._history, MotionFit(), self._equations
        self._kernel = TrackKernel(_generate_source(), tracks, (*records, self._counts, self._mispredictions))
        self._time_offset_ns = rig.time_offset_ns
        self.reset()

    def reset(self) -> None:
        self.imu, self._previous_stamp_ns = ImuBuffer(), 0
        self._history.values[:] = MotionHistory.default

    def predict_motion(self, stamp_ns: int) -> None:
        """Sets `prediction` to the motion from the previous frame to `stamp_ns`."""
        inputs, begin_ns, offset_ns = self._inputs, self._previous_stamp_ns or stamp_ns, self._time_offset_ns
        intervals = self.imu.get_intervals(begin_ns + offset_ns, stamp_ns + offset_ns)
        np.matmul(intervals[:, 0], intervals[:, 1:], out=inputs.imu_integral)
        inputs.has_imu, inputs.interval_s = len(intervals) > 0, max(stamp_ns - begin_ns, 0) * 1e-9
        self.imu.discard_before(stamp_ns + min(offset_ns, 0))
        self._previous_stamp_ns = stamp_ns
        self._kernel.run_stage(_Stage.PREDICT)

    def fit_motion(self) -> None:
        """Fits the motion to the matched tracks, starting from `prediction`."""
        self._kernel.run_stage(_Stage.FIT)

    def correct_prediction(self) -> bool:
        """Replaces `prediction` by the fit if many tracks were lost and the two differ. Returns whether it did."""
        config, matched_count, lost_count = self.config, self._counts.matched_count, self._counts.lost_count
        if lost_count <= config.min_lost_fraction * (matched_count + lost_count):
            return False
        if self._equations.inlier_count < config.min_inlier_count:
            return False
        self._kernel.run_stage(_Stage.COUNT_MISPREDICTIONS)
        if self._mispredictions.track_count <= config.min_mispredicted_fraction * matched_count:
            return False
        self._kernel.run_stage(_Stage.PREDICT_FROM_FIT)
        return True

    def end_frame(self) -> None:
        """Updates the history and the tracks' ranges from the fit."""
        self._kernel.run_stage(_Stage.END_FRAME)
