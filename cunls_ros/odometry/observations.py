"""Converts a frame's matches to whitened observations and single-frame landmarks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, pose_field
from cunls_ros.config import Config
from cunls_ros.geometry import Array
from cunls_ros.geometry.camera import Distortion, unproject
from cunls_ros.odometry.landmarks import INVERSE_RANGE, UNKNOWN_INVERSE_RANGE, UNKNOWN_VARIANCE, VARIANCE
from cunls_ros.odometry.track_table import ABSENT_MATCH, Track, TrackIndex, build_join_kernel
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig


@dataclass(frozen=True)
class ObservationConfig:
    close_range_sigma_px: float = 0.2  # added noise at 1 m, for appearance change and calibration errors
    max_negative_disparity_sigmas: float = 4.0  # a right pixel farther beyond infinity is ignored
    max_stationary_flow_px: float = 0.02  # less than the noise of a live sensor

    # A frame's points are all fixed at infinity if few are near and the mean disparity is below either minimum.
    near_sigmas: float = 4.0  # a point with a more significant inverse range is near
    min_near_count: int = 3
    min_mean_disparity_px: float = 0.3
    min_mean_disparity_sigmas: float = 0.4
    infinity_sigma: float = 1e-6  # 1/m, of an inverse range that is fixed at zero

    # Adaptation of the pixel noise. Each keyframe multiplies the sigma by a power of the measured variance ratio.
    min_ratio_count: int = 10  # tracks
    sigma_margin: float = 1.1  # factor on the measured sigma
    ratio_range: tuple[float, float] = (0.25, 4.0)
    slow_exponent: float = 0.06
    fast_exponent: float = 0.2  # for ratios above fast_ratio, because gates that are too tight reject most matches
    fast_ratio: float = 2.0
    sigma_scale_range: tuple[float, float] = (0.5, 4.0)  # factors on Config.pixel_sigma


_OBSERVATION = ObservationConfig()
_ABSENT_ROW = np.array([ABSENT_MATCH])


class _RigParameters(Record):
    intrinsics = field(2, 12)
    right_T_left = pose_field()
    max_depth, inverse_depth_sigma, pixel_sigma = field(), field(), field()
    now_s, last_frame_s = field(), field()


class ObservationStats(Record):
    """Sums over a frame's matches."""

    valid_count = field()
    continued_count = field()  # seen before
    stationary_count = field()  # seen before at the same pixel
    reappeared_count = field()  # seen before, but not in the previous frame
    depth_count = field()  # with a right pixel or a depth
    near_count = field()
    significance_sum = field()  # of the measured inverse ranges, in sigmas


def _convert_match(models: tuple[Distortion, ...], match: Array, rig: _RigParameters) -> tuple[Array, Array, Any]:
    """Returns the observation, the landmark in the left camera frame, and the number of measured values."""
    (left, left_jacobian), (right, right_jacobian) = map(unproject, models, rig.intrinsics, match[:4].reshape(2, 2))
    depth, sigma, right_T_left = match[4], match[5] * rig.pixel_sigma, rig.right_T_left
    ray = np.array([*left, 1.0]) / math.sqrt(left @ left + 1)
    has_left, has_depth = ray[2] > 0, (depth > 0) & (depth <= rig.max_depth)

    # The error in the right image is linear in the inverse range. It has the noise of both images, hence the 1/2.
    right_ray, baseline = right_T_left[:3, :3] @ ray, right_T_left[:3, 3]
    offset, slope = (right_jacobian @ (v[:2] - right * v[2]) / (sigma * right_ray[2]) for v in (right_ray, baseline))
    stereo_weight, stereo_sum = slope @ slope / 2, -(offset @ slope) / 2
    min_stereo_sum = -_OBSERVATION.max_negative_disparity_sigmas * math.sqrt(stereo_weight)
    has_right = (right_ray[2] > 0) & (stereo_sum > min_stereo_sum)

    depth_weight = 1 / (rig.inverse_depth_sigma * ray[2]) ** 2
    weight = math.where(has_right, stereo_weight, 0.0) + math.where(has_depth, depth_weight, 0.0)
    weighted_sum = math.where(has_right, stereo_sum, 0.0) + math.where(has_depth, depth_weight * ray[2] / depth, 0.0)
    has_range = weight > 1 / UNKNOWN_VARIANCE
    inverse_range, variance = math.where(
        has_range, [weighted_sum / weight, 1 / weight], [UNKNOWN_INVERSE_RANGE, UNKNOWN_VARIANCE]
    )

    sigma = math.sqrt(sigma**2 + (_OBSERVATION.close_range_sigma_px * inverse_range**2 * has_range) ** 2)
    parts = left, [1 / depth], right, left_jacobian / sigma, [1 / rig.inverse_depth_sigma], right_jacobian / sigma
    masks = (has_left, has_depth, has_right) * 2
    observation = [math.where(has_left & mask, part, 0.0) for mask, part in zip(masks, parts, strict=True)]
    point = np.array([0.0, 0.0, 0.0, *ray, inverse_range, variance])
    return np.concatenate(observation, axis=None), point, has_left * (2 + has_depth + 2 * has_right)


def _write_observation(
    left: Distortion, right: Distortion, track: Track, rig: _RigParameters, stats: ObservationStats
) -> None:
    track.is_new = track.last_seen_s == -np.inf
    track.observation, track.camera_point, track.dimension = _convert_match((left, right), track.match, rig)
    is_present, flow_px = track.dimension > 0, abs(track.match[:2] - track.pixel).sum()
    is_continued = is_present & ~track.is_new
    stats.valid_count, stats.continued_count = is_present, is_continued
    stats.stationary_count = is_continued & (flow_px < _OBSERVATION.max_stationary_flow_px)
    stats.reappeared_count = is_continued & (track.last_seen_s < rig.last_frame_s)
    track.pixel = math.where(is_present, track.match[:2], track.pixel)
    track.last_seen_s = math.where(is_present, rig.now_s, track.last_seen_s)
    track.match = ABSENT_MATCH

    significance = track.camera_point[INVERSE_RANGE] / math.sqrt(track.camera_point[VARIANCE])
    stats.depth_count, stats.near_count = track.dimension > 2, is_present & (significance > _OBSERVATION.near_sigmas)
    stats.significance_sum = math.where(stats.depth_count, significance, 0.0)


@functools.cache
def _build_observation_kernel(*models: Distortion) -> Callable[..., None]:
    kernels = KernelGroup(*models)
    kernel = kernels.for_each_row(_write_observation)
    kernels.build()
    return kernel


def build_kernels(rig: Rig) -> None:
    """Builds the kernels that an `ObservationBuilder` for `rig` runs."""
    build_join_kernel()
    _build_observation_kernel(rig.left.distort, (rig.right or rig.left).distort)


class ObservationBuilder:
    """Writes frames into `table`. Matches without a valid left pixel, or with a repeated id, count as absent."""

    def __init__(self, rig: Rig, config: Config) -> None:
        left, right = rig.left, rig.right or rig.left
        self._parameters = _RigParameters(
            intrinsics=(left.intrinsics, right.intrinsics),
            right_T_left=rig.right_T_left,
            max_depth=config.max_depth_m,
            inverse_depth_sigma=config.inverse_depth_sigma,
            pixel_sigma=config.pixel_sigma,
        )
        self._write_observations = _build_observation_kernel(left.distort, right.distort)
        self._config, self._is_stereo, self._index = config, rig.right is not None, TrackIndex()
        self.table, self.stats = self._index.table, ObservationStats()

    @property
    def release_time_s(self) -> float:
        """A track that was last seen before this time has ended."""
        return self._index.release_time_s

    def add_frame(self, matches: Matches, now_s: float) -> Array:
        """Returns the row of each match."""
        values, parameters, stats = _ABSENT_ROW.repeat(len(matches.ids), axis=0), self._parameters, self.stats
        values[:, :2] = matches.pixels
        if self._is_stereo and matches.right_pixels is not None:
            values[:, 2:4] = matches.right_pixels
        if matches.depths is not None:
            values[:, 4] = matches.depths
        if matches.levels is not None:
            values[:, 5] = self._config.level_scale ** matches.levels.clip(0, 32).astype(np.float64)
        rows = self._index.assign_rows(np.ascontiguousarray(matches.ids), values, now_s)
        parameters.last_frame_s, parameters.now_s = parameters.now_s, now_s
        self._write_observations(self.table, parameters, stats)
        if stats.reappeared_count:
            self._index.extend_retention(now_s)
        if stats.near_count < _OBSERVATION.min_near_count and self._has_negligible_disparity():
            self._fix_at_infinity(rows)
        return rows

    def discard_frame(self) -> None:
        """Marks all tracks absent in the current frame."""
        self._write_observations(self.table, self._parameters, ObservationStats())

    def adapt_pixel_sigma(self, variance_ratios: Array) -> None:
        """Matches the 90th percentile of the smoother's `variance_ratios`, because the errors are heavy-tailed."""
        ratios, config = variance_ratios[variance_ratios.nonzero()], _OBSERVATION
        if not self._config.adapt_noise or len(ratios) < config.min_ratio_count:
            return
        ratios.sort()
        (min_ratio, max_ratio), (min_scale, max_scale) = config.ratio_range, config.sigma_scale_range
        ratio = min(max(ratios.item(len(ratios) * 9 // 10) * config.sigma_margin**2, min_ratio), max_ratio)
        exponent = config.fast_exponent if ratio > config.fast_ratio else config.slow_exponent
        sigma, nominal_sigma = self._parameters.pixel_sigma * ratio**exponent, self._config.pixel_sigma
        self._parameters.pixel_sigma = min(max(sigma, nominal_sigma * min_scale), nominal_sigma * max_scale)

    def _has_negligible_disparity(self) -> bool:
        disparity_sigma_px = self._parameters.pixel_sigma * 2**0.5
        threshold = max(_OBSERVATION.min_mean_disparity_sigmas, _OBSERVATION.min_mean_disparity_px / disparity_sigma_px)
        return bool(self.stats.significance_sum < threshold * self.stats.depth_count)

    def _fix_at_infinity(self, rows: Array) -> None:
        """Adds a measurement of zero inverse range to each match.

        Free ranges would fit the noise together with a spurious translation of the body, which corrupts its tilt.
        """
        observation, point = self.table.observation, self.table.camera_point
        observation[2, rows], observation[9, rows] = 0, 1 / _OBSERVATION.infinity_sigma
        point[INVERSE_RANGE, rows], point[VARIANCE, rows] = 0, _OBSERVATION.infinity_sigma**2
