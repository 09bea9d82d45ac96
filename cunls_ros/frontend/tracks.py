"""A track's fields and lifecycle."""

from enum import Enum, IntEnum, auto
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend import codegen
from cunls_ros.backend.records import Record, field, flag
from cunls_ros.frontend.structures import TILE_SIDE_PX, Corner, Mat2, Vec2, Vec3, make_structure


class TrackState(IntEnum):
    FREE = 0  # the slot has no track
    PENDING = 1  # the track was in the previous frame, and has no match in the current frame yet
    TRACKED = 2  # the track has a pixel in the current frame


class TrackEvent(Enum):
    START = auto()  # feature selection assigns a corner to the slot, replacing a track that was not matched
    MATCH = auto()  # the image kernel matches the track in the left image
    END_FRAME = auto()
    DROP = auto()  # the caller drops the track, feature selection evicts it, or its pixel has no ray


_TRANSITIONS = {
    TrackEvent.START: {TrackState.FREE: TrackState.TRACKED, TrackState.PENDING: TrackState.TRACKED},
    TrackEvent.MATCH: {TrackState.PENDING: TrackState.TRACKED},
    TrackEvent.END_FRAME: {TrackState.TRACKED: TrackState.PENDING, TrackState.PENDING: TrackState.FREE},
    TrackEvent.DROP: {TrackState.TRACKED: TrackState.FREE, TrackState.PENDING: TrackState.FREE},
}


def get_next_state(state: Any, event: TrackEvent) -> Any:
    """The state after `event`. `state` is a number or a traced value."""
    next_state = state
    for source, target in _TRANSITIONS[event].items():
        next_state = math.where(state == source, target, next_state)
    return next_state


class Track(Record):
    """One slot of the track table, as traced functions see it. It is stored as a `TrackStructure`.

    The structure has 128 bytes, so that a warp transfers it in one access.
    """

    id = field()
    state = field()
    age = field()  # frames since the track started
    needs_template = flag()
    has_range = flag()  # inverse_range was measured in the latest right or depth image
    is_motion_outlier = flag()  # of the latest motion fit

    pixel = field(2)
    right_pixel = field(2)
    flow = field(2)  # px, from the previous frame
    warp = field(2, 2, default=np.eye(2))  # from the template to the left image
    stereo_warp = field(2, 2, default=np.eye(2))  # from the left image to the right image
    ray = field(3)  # unit vector in the left camera's frame
    previous_ray = field(3)
    residual_flow = field(3)  # the ray's change per frame that the camera's motion does not explain
    inverse_range = field()  # 1/m
    corner_score = field()  # when the track started
    depth = field()  # m, from the depth image


_INTEGER_COUNT = Track.pixel.first
TrackStructure = make_structure(Track, _INTEGER_COUNT)


def generate_track_declarations() -> str:
    """The C++ types and constants that all of the tracker's kernels use."""
    return codegen.generate_structures(Vec2, Vec3, Mat2, Corner, TrackStructure) + codegen.generate_constants(
        TILE_SIDE_PX=TILE_SIDE_PX,
        TRACK_INTEGER_COUNT=_INTEGER_COUNT,
        STATE_AFTER_MATCH=get_next_state(TrackState.PENDING, TrackEvent.MATCH),
        **TrackState.__members__,
    )
