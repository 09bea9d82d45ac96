"""Starts new tracks at the detected corners, so that the tracks cover the image evenly."""

from ctypes import Structure, c_double, c_float, c_int, c_uint, c_void_p
from enum import IntEnum, auto
from typing import Any

from cunls_ros import math
from cunls_ros.backend import Buffer, codegen, disk_cached
from cunls_ros.backend.records import Record, field
from cunls_ros.frontend.structures import declare_fields, make_structure
from cunls_ros.frontend.tracing import Number, Vector2
from cunls_ros.frontend.track_loops import (
    TrackKernel,
    call_loop,
    generate_source,
    min_over_tracks,
    sum_over_tracks,
    update_record,
    update_tracks,
)
from cunls_ros.frontend.tracks import Track, TrackEvent, TrackState, get_next_state

_REGIONS_PER_SIDE = 8  # along the image's longer side
_MAX_MASKED_POINTS = 128


class SelectionConfig(Record):
    # The score threshold. Scores are mean squared gradients, in (gray levels per pixel)^2.
    min_score_threshold, max_score_threshold = field(default=0.04), field(default=10.0)
    weak_score_ratio = field(default=2.0)  # a new track is weak if its score is below this multiple of the lowest
    weak_match_weight = field(default=2.0)  # how many lost weak tracks one matched weak track offsets
    max_weak_losses = field(default=4)  # tracks, after that offset; more indicate corners caused by sensor noise
    threshold_margin = field(default=1.2)  # on noise the threshold rises to this multiple of the lowest score
    max_threshold_growth = field(default=2.0)  # factor per frame
    threshold_decay = field(default=0.95)  # factor per frame without noise

    # Eviction of tracks from the region that has the most
    max_evictions = field(default=4)  # per frame
    min_count_ratio = field(default=4.0)  # of that region's track count to the new track's region's
    min_priority_ratio = field(default=2.0)  # of the new track's priority to the evicted track's

    mask_frames = field(default=15)  # for which new tracks avoid the position of a dropped track


class ScoreThreshold(Record):
    """The minimum score of a new track. It rises while sensor noise causes corners."""

    score = field()


class LowestScore(Record):
    """Among the tracks that started in the previous frame."""

    score = field()


class TrackStatistics(Record):
    weak_losses = field()  # lost minus weighted matched tracks, among the weak ones that started in the previous frame
    old_losses = field()  # lost minus matched tracks, among those that started earlier
    ranged_count, inverse_range_sum = field(), field()  # of the matched tracks with a measured range


class MaskedPoint(Record):
    """The position of a dropped track. Corners near it are used only when no other corner is left."""

    pixel = field(2)
    remaining_frames = field()


MaskedPointStructure = make_structure(MaskedPoint)


class CornerGrid(Structure):
    """The data of the loops in kernels/tracker/feature_selection.h."""

    _fields_ = (
        ("corners", c_void_p),  # one per tile
        *declare_fields(c_int, "tile_columns tile_rows region_side_tiles"),
        ("spacing_px", c_float),
        ("next_id", c_uint),
        ("is_successful", c_int),  # the result of the last stage
        *declare_fields(c_int * _REGIONS_PER_SIDE**2, "track_counts best_tiles"),
        ("priorities", c_double * _REGIONS_PER_SIDE**2),
        ("masked_points", MaskedPointStructure * _MAX_MASKED_POINTS),
    )


def find_lowest_score(lowest: LowestScore, track: Track) -> None:
    lowest.score = math.where(track.age == 0, track.corner_score, math.inf)


def _clip_score(lowest: LowestScore, config: SelectionConfig) -> Any:
    return math.minimum(lowest.score, config.max_score_threshold)


def sum_statistics(statistics: TrackStatistics, track: Track, lowest: LowestScore, config: SelectionConfig) -> None:
    is_lost = track.state == TrackState.PENDING
    is_weak = (track.age == 0) & (track.corner_score < config.weak_score_ratio * _clip_score(lowest, config))
    statistics.weak_losses = is_weak * math.where(is_lost, 1.0, -config.weak_match_weight)
    statistics.old_losses = (track.age > 0) * math.where(is_lost, 1.0, -1.0)
    statistics.ranged_count = is_ranged = ~is_lost & track.has_range
    statistics.inverse_range_sum = math.where(is_ranged, track.inverse_range, 0.0)


def adapt_threshold(
    threshold: ScoreThreshold, statistics: TrackStatistics, lowest: LowestScore, config: SelectionConfig
) -> None:
    """Corners caused by sensor noise are weak, and their tracks are lost after one frame while older ones survive."""
    is_noise = (statistics.weak_losses > config.max_weak_losses) & (statistics.old_losses < 0)
    raised_score = math.minimum(
        config.threshold_margin * _clip_score(lowest, config), config.max_threshold_growth * threshold.score
    )
    score = math.where(is_noise, raised_score, config.threshold_decay * threshold.score)
    threshold.score = math.clip(score, config.min_score_threshold, config.max_score_threshold)


def increment_age(track: Track) -> None:
    track.age += 1


def compute_masked_point_distance(track: Track, point: MaskedPoint) -> Any:
    """The squared distance in the previous frame."""
    offset = track.pixel - track.flow - point.pixel
    return offset @ offset


def advance_masked_point(point: MaskedPoint, nearest_flow: Vector2) -> None:
    point.pixel, point.remaining_frames = point.pixel + nearest_flow, point.remaining_frames - 1


def _compute_track_priority(corner_score: Any, track_count: Any) -> Any:
    """The fourth root makes the corner's score much less important than the number of tracks in its region."""
    return math.sqrt(math.sqrt(corner_score)) / track_count


def compute_region_priority(corner_score: Number, track_count: Number, threshold: ScoreThreshold) -> Any:
    """The priority of a new track at the region's best corner, or 0 if that corner is too weak."""
    return math.where(corner_score > threshold.score, _compute_track_priority(corner_score, track_count + 1), 0.0)


def start_track(
    track: Track, track_id: Number, pixel: Vector2, corner_score: Number, statistics: TrackStatistics
) -> None:
    """The initial inverse range is the mean of the measured ones, or 0 if there are none."""
    state = get_next_state(track.state, TrackEvent.START)
    track.values[:] = Track.default
    track.id, track.state, track.needs_template = track_id, state, True
    track.pixel, track.corner_score = pixel, corner_score
    track.inverse_range = statistics.inverse_range_sum / (statistics.ranged_count + 1e-3)


def is_unbalanced(source_count: Number, target_count: Number, config: SelectionConfig) -> Any:
    return source_count >= config.min_count_ratio * (target_count + 1)


def get_eviction_key(track: Track) -> Any:
    """The youngest track is evicted first, but never one that started in this frame."""
    return math.where(track.age > 0, track.age, math.inf)


def evict_track(track: Track, source_count: Number, target_priority: Number, config: SelectionConfig) -> None:
    """Drops the track if its priority is much lower than that of the track that would replace it."""
    priority = _compute_track_priority(track.corner_score, source_count)
    is_evicted = config.min_priority_ratio * priority <= target_priority
    track.state = math.where(is_evicted, get_next_state(track.state, TrackEvent.DROP), track.state)


class _Stage(IntEnum):
    FILL = auto()
    FILL_FROM_MASKED = auto()
    REASSIGN = auto()


_RECORD_TYPES = SelectionConfig, ScoreThreshold, LowestScore, TrackStatistics


@disk_cached
def _generate_source() -> str:
    occupied, start_functions = {TrackState.TRACKED, TrackState.PENDING}, (compute_region_priority, start_track)
    stages = {
        _Stage.FILL: [
            min_over_tracks(find_lowest_score, occupied),
            sum_over_tracks(sum_statistics, occupied),
            update_record(adapt_threshold),
            update_tracks(increment_age, {TrackState.TRACKED}),
            call_loop("insert_tracks"),
            call_loop("mask_corners", compute_masked_point_distance, advance_masked_point),
            call_loop("fill_slots", *start_functions),
        ],
        _Stage.FILL_FROM_MASKED: [call_loop("unmask_corners"), call_loop("fill_slots", *start_functions)],
        _Stage.REASSIGN: [call_loop("reassign_slot", is_unbalanced, get_eviction_key, evict_track, *start_functions)],
    }
    declarations = (
        codegen.generate_structures(MaskedPointStructure, CornerGrid)
        + codegen.generate_constants(REGIONS_PER_SIDE=_REGIONS_PER_SIDE)
        + '#include "tracker/feature_selection.h"\n'
    )
    return generate_source(stages, _RECORD_TYPES, declarations)


class FeatureSelector:
    def __init__(self, tracks: Buffer, corners: Buffer, tile_columns: int, tile_rows: int, spacing_px: float) -> None:
        """`spacing_px` is the minimum distance between a new track and any other."""
        self.config, self._threshold = SelectionConfig(), ScoreThreshold()
        region_side_tiles = -(-max(tile_columns, tile_rows) // _REGIONS_PER_SIDE)
        self._grid = CornerGrid(corners.address, tile_columns, tile_rows, region_side_tiles, spacing_px)
        records = self.config, self._threshold, LowestScore(), TrackStatistics()
        self._kernel = TrackKernel(_generate_source(), tracks, records, self._grid)
        self.reset()

    def reset(self) -> None:
        """Keeps the id counter, so that ids are not reused."""
        self._threshold.score, self._next_mask_index = 0, 0
        self._grid.masked_points = ()

    def mask_point(self, pixel: tuple[float, float]) -> None:
        """Makes new tracks avoid `pixel` for `mask_frames` frames. If the buffer is full, replaces its oldest point."""
        self._grid.masked_points[self._next_mask_index] = pixel, self.config.mask_frames
        self._next_mask_index = (self._next_mask_index + 1) % _MAX_MASKED_POINTS

    def select_features(self) -> None:
        """Starts a track in each slot without a match, and then moves slots from dense regions to sparse ones."""
        grid, run_stage = self._grid, self._kernel.run_stage
        run_stage(_Stage.FILL)
        if not grid.is_successful:
            run_stage(_Stage.FILL_FROM_MASKED)
        for _ in range(int(self.config.max_evictions)):
            if not grid.is_successful:
                break
            run_stage(_Stage.REASSIGN)
