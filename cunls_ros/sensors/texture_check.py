"""Finds the frames of a recording that are black or textureless."""

from collections.abc import Iterable

import numpy as np

from cunls_ros.sensors.measurements import Matches

_MAX_LISTED_INTERVALS = 3


def get_texture_fault(frames: Iterable[Matches], min_track_count: int) -> str | None:
    """Describes the frames that share fewer than `min_track_count` tracks with both of their neighbors.

    The feature count is not sufficient: sensor noise in a dark image gives corners, but they cannot be tracked.
    """
    stamps_ns, continued_counts, previous_ids = [], [], np.empty(0, np.int64)
    for matches in frames:
        stamps_ns.append(matches.stamp_ns)
        continued_counts.append(int(np.isin(matches.ids, previous_ids).sum()))
        previous_ids = matches.ids.astype(np.int64).ravel()
    if not stamps_ns:
        return "the recording has no usable frames"
    is_textureless = np.maximum(continued_counts, [*continued_counts[1:], 0]) < min_track_count
    if not is_textureless.any():
        return None
    times_s = (np.array(stamps_ns) - stamps_ns[0]) * 1e-9
    intervals = np.flatnonzero(np.diff(np.r_[False, is_textureless, False])).reshape(-1, 2)
    texts = [f"{times_s[start]:.1f} to {times_s[stop - 1]:.1f} s" for start, stop in intervals[:_MAX_LISTED_INTERVALS]]
    if len(intervals) > len(texts):
        texts.append(f"{len(intervals) - len(texts)} more intervals")
    return (
        f"{is_textureless.sum()} of {len(stamps_ns)} frames are black or textureless ({', '.join(texts)}), with almost "
        "no features to track: check the lighting, the exposure, the focus and the lens cap"
    )
