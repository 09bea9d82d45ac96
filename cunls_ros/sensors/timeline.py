"""Splits a recording into segments where its stamps jump backward."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from typing import Protocol

import numpy as np

from cunls_ros.sensors.sequence import Imu
from cunls_ros.sensors.timestamps import (
    FRAME_POLICY,
    IMU_POLICY,
    OUTLIER_REASON,
    DropCallback,
    StampFilter,
    StampPolicy,
)


class Stamped(Protocol):
    @property
    def stamp_ns(self) -> int: ...


def _label_segments[T](
    items: Iterator[tuple[int, T]], policy: StampPolicy, on_drop: DropCallback
) -> Iterator[tuple[int, T]]:
    """Filters (stamp, item) pairs into (segment index, item) pairs."""
    stamp_filter, segment_index, head = StampFilter[T](policy, on_drop), 0, list(islice(items, 3))
    # A live stream must accept its first stamp. In a recording, the next two can show that it is an outlier.
    if len(head) == 3 and all(stamp_ns > 0 for stamp_ns, _ in head):
        steps_ns = [stamp_ns - head[0][0] for stamp_ns, _ in head[1:]]
        if max(steps_ns) < -policy.max_reorder_ns or min(steps_ns) > policy.max_gap_ns:
            on_drop(OUTLIER_REASON, 1)
            del head[0]
    for stamp_ns, item in chain(head, items):
        previous_ns = stamp_filter.last_ns
        accepted = stamp_filter.push(stamp_ns, item)
        segment_index += stamp_filter.last_ns < previous_ns
        yield from ((segment_index, accepted_item) for _, accepted_item in accepted)
    yield from ((segment_index, accepted_item) for _, accepted_item in stamp_filter.flush())


def _split_imu(imu: Imu) -> list[Imu]:
    if np.diff(imu.stamps_ns).min(initial=0) >= -IMU_POLICY.max_reorder_ns:
        return [imu]
    stamped_rows = ((stamp_ns, row) for row, stamp_ns in enumerate(imu.stamps_ns.tolist()))
    labeled_rows = _label_segments(stamped_rows, IMU_POLICY, lambda *_: None)
    start_rows = [next(segment)[1] for _, segment in groupby(labeled_rows, itemgetter(0))]
    return [imu.select_rows(slice(*bounds)) for bounds in pairwise([0, *start_rows[1:], len(imu)])]


def split_at_time_jumps[T: Stamped](
    imu: Imu, frames: Iterable[T], on_drop: DropCallback
) -> Iterator[tuple[Imu, Iterator[T]]]:
    """For each segment: its IMU samples as recorded, and its frames that the timestamp policy accepts."""
    imu_segments = _split_imu(imu)
    labeled_frames = _label_segments(((frame.stamp_ns, frame) for frame in frames), FRAME_POLICY, on_drop)
    for index, segment in groupby(labeled_frames, itemgetter(0)):
        yield imu_segments[min(index, len(imu_segments) - 1)], (frame for _, frame in segment)
