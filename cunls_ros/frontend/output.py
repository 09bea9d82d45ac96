"""Ends a frame: looks up the tracks' depths, advances their states, and returns them as `Matches`."""

from ctypes import Structure, c_int, c_void_p
from enum import IntEnum, auto
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from cunls_ros import math
from cunls_ros.backend import Buffer, codegen, disk_cached
from cunls_ros.backend.arrays import get_address
from cunls_ros.backend.records import Record, field, flag
from cunls_ros.frontend.structures import declare_fields
from cunls_ros.frontend.tracing import Vector2
from cunls_ros.frontend.track_loops import TrackKernel, call_loop, generate_source, update_tracks
from cunls_ros.frontend.tracks import Track, TrackEvent, TrackState, get_next_state
from cunls_ros.frontend.warps import interpolate_bilinear
from cunls_ros.sensors.measurements import Matches

_STENCIL_RADIUS_PX = 2
_WINDOW_SIDE_PX = 2 * _STENCIL_RADIUS_PX + 2
DepthWindow = Annotated[Any, (_WINDOW_SIDE_PX, _WINDOW_SIDE_PX)]


class DepthConfig(Record):
    # Second differences of the inverse depth, as a fraction of it. They are 0 on a plane of any slant.
    max_curvature = field(default=0.05)


class FrameInput(Record):
    has_right_image, has_depth_image = flag(), flag()


class FrameBuffers(Structure):
    """The data of the loops in kernels/tracker/output.h."""

    _fields_ = (
        *declare_fields(c_void_p, "ids pixels right_pixels depths depth_image"),
        *declare_fields(c_int, "width match_count"),
    )


def look_up_depth(track: Track, window: DepthWindow, fraction: Vector2, config: DepthConfig) -> None:
    """Interpolates the inverse depth. Next to a hole or a depth discontinuity, the track's depth is NaN."""
    inverse_depths = np.array([[math.where((z > 0) & (z < math.inf), 1 / z, math.nan) for z in row] for row in window])

    def sample_inverse_depth(offset: NDArray[np.int_]) -> Any:
        column, row = offset + _STENCIL_RADIUS_PX
        top, bottom = inverse_depths[row : row + 2, column : column + 2]
        return interpolate_bilinear(top, bottom, fraction)

    center, is_planar = sample_inverse_depth(np.zeros(2, int)), True
    for axis in np.eye(2, dtype=int):
        before, adjacent, after = (sample_inverse_depth(axis * distance) for distance in (-2, 1, 2))
        # The central difference is 0 for a discontinuity exactly at the center, so a one-sided difference is added.
        curvature = abs(after + before - 2 * center) + abs(after + center - 2 * adjacent)
        is_planar &= curvature < config.max_curvature * center
    track.depth = math.where(is_planar, 1 / center, math.nan)


def end_track_frame(track: Track, frame: FrameInput) -> None:
    has_ray = abs(track.ray[2]) < math.inf  # false where the camera model has no inverse
    track.state = math.where(
        has_ray, get_next_state(track.state, TrackEvent.END_FRAME), get_next_state(track.state, TrackEvent.DROP)
    )
    has_depth, has_right_pixel = frame.has_depth_image & (track.depth > 0), frame.has_right_image & track.has_range
    track.inverse_range = math.where(has_depth, track.ray[2] / track.depth, track.inverse_range)
    track.right_pixel = math.where(has_right_pixel, track.right_pixel, math.nan)
    has_range_image = frame.has_right_image | frame.has_depth_image
    track.has_range = math.where(has_range_image, has_right_pixel | has_depth, track.has_range)


class _Stage(IntEnum):
    LOOK_UP_DEPTHS = auto()
    END_FRAME = auto()


@disk_cached
def _generate_source() -> str:
    stages = {
        _Stage.LOOK_UP_DEPTHS: [call_loop("sample_depth_image", {TrackState.TRACKED}, look_up_depth)],
        _Stage.END_FRAME: [
            update_tracks(end_track_frame, {TrackState.TRACKED, TrackState.PENDING}),
            call_loop("gather_matches", {TrackState.PENDING}),
        ],
    }
    declarations = (
        codegen.generate_structures(FrameBuffers)
        + codegen.generate_constants(DEPTH_WINDOW_SIDE=_WINDOW_SIDE_PX)
        + '#include "tracker/output.h"\n'
    )
    return generate_source(stages, (DepthConfig, FrameInput), declarations)


class MatchBuilder:
    def __init__(self, tracks: Buffer, slot_count: int, image_width: int) -> None:
        self.config, self._frame = DepthConfig(), FrameInput()
        self._ids, self._depths = np.zeros(slot_count, np.int64), np.zeros(slot_count, np.float32)
        self._pixels, self._right_pixels = np.zeros((2, slot_count, 2), np.float32)
        addresses = map(get_address, (self._ids, self._pixels, self._right_pixels, self._depths))
        self._buffers = FrameBuffers(*addresses, width=image_width)
        self._kernel = TrackKernel(_generate_source(), tracks, (self.config, self._frame), self._buffers)

    def build_matches(self, stamp_ns: int, has_right_image: bool, depth: NDArray[Any] | None) -> Matches:
        """Ends the frame for all tracks, and returns those that it contains. `depth` is C-contiguous float32."""
        self._frame.has_right_image, self._frame.has_depth_image = has_right_image, depth is not None
        if depth is not None:
            self._buffers.depth_image = get_address(depth)
            self._kernel.run_stage(_Stage.LOOK_UP_DEPTHS)
        self._kernel.run_stage(_Stage.END_FRAME)
        count = self._buffers.match_count
        return Matches(
            stamp_ns,
            self._ids[:count].copy(),
            self._pixels[:count].copy(),
            self._right_pixels[:count].copy() if has_right_image else None,
            None if depth is None else self._depths[:count].copy(),
        )
