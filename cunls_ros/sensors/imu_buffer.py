"""Buffers IMU samples and interpolates them over the time between frames."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, Table, field, flag
from cunls_ros.sensors.timestamps import IMU_POLICY, StampFilter

MAX_SAMPLES = 120_000  # five minutes at 400 Hz; a single larger array is stored completely
_MAX_READING = 1e4  # above the range of every IMU, in any unit
_NOMINAL_PERIOD_S = 0.02  # interpolation over a longer period counts as stale
_UNBOUNDED_NS = 1e19  # the time of the sentinel samples before the first sample and after the last
_POLICY = replace(IMU_POLICY, allows_zero_start=True)
_kernels = KernelGroup()


class ImuIntervals(Table):
    """The intervals between consecutive samples, clipped to a time span. Times are relative to the span's start."""

    seconds = field()
    reading = field(6)  # at the interval's midpoint
    staleness_s = field()
    end_s = field()
    is_whole = flag()  # the interval lies between two samples and is not clipped
    first, second = field(7), field(7)  # the two samples: the time in nanoseconds, then the readings


class _Span(Record):
    span_ns = field()


@_kernels.for_each_row
def _interpolate(interval: ImuIntervals, span: _Span) -> None:
    (first_ns, *first), (second_ns, *second) = interval.first, interval.second
    period_ns, is_first, is_last = second_ns - first_ns, first_ns == -_UNBOUNDED_NS, second_ns == _UNBOUNDED_NS
    begin_ns, end_ns = (math.clip(time_ns, 0, span.span_ns) for time_ns in (first_ns, second_ns))
    midpoint = np.add(first, np.subtract(second, first) * (((begin_ns + end_ns) / 2 - first_ns) / period_ns))
    interval.seconds, interval.end_s = (end_ns - begin_ns) * 1e-9, end_ns * 1e-9
    interval.reading = math.where(is_first, second, math.where(is_last, first, midpoint))
    extrapolated_ns = math.where(is_last, span.span_ns - first_ns, second_ns)
    gap_s = math.where(
        is_first | is_last, extrapolated_ns * 1e-9, math.maximum(period_ns * 1e-9 - _NOMINAL_PERIOD_S, 0)
    )
    interval.staleness_s = math.where(end_ns > begin_ns, gap_s / 2, 0.0)
    interval.is_whole = (begin_ns == first_ns) & (end_ns == second_ns)


class ImuBuffer:
    """Samples in stamp order, as rows of gyro and accelerometer readings. `dropped` counts the invalid ones.

    The stamps follow the IMU's timestamp policy. A confirmed backward jump empties the buffer.
    """

    def __init__(self) -> None:
        dropped = self.dropped = Counter[str]()
        self._filter = StampFilter[NDArray[np.float64]](_POLICY, lambda _, count: dropped.update(imu_stamp=count))
        self._stamps_ns, self._samples = np.empty(0, np.int64), np.empty((0, 6))
        self._stamp_view = memoryview(self._stamps_ns)  # faster than NumPy for single elements
        self._begin = self._end = 0
        self._capacity, self.intervals, self._span = MAX_SAMPLES, ImuIntervals(), _Span()
        _kernels.build()

    def __len__(self) -> int:
        return self._end - self._begin

    @property
    def stamps_ns(self) -> NDArray[np.int64]:
        return self._stamps_ns[self._begin : self._end]

    def has_reached(self, stamp_ns: int) -> bool:
        return self._end > self._begin and self._stamp_view[self._end - 1] >= stamp_ns

    def add(self, stamp_ns: ArrayLike, gyro: ArrayLike, accel: ArrayLike) -> None:
        stamps_ns = np.asarray(stamp_ns, np.int64).reshape(-1)
        readings, count = [np.asarray(values, np.float64) for values in (gyro, accel)], len(stamps_ns)
        if any(values.size != 3 * count or (values.size and values.shape[-1] != 3) for values in readings):
            raise ValueError(
                f"gyro and accel must have shape ({count}, 3) for {count} IMU stamps, "
                f"got {readings[0].shape} and {readings[1].shape}"
            )
        samples = np.concatenate([values.reshape(-1, 3) for values in readings], axis=1)
        self._capacity = max(self._capacity, len(self) + count if count > MAX_SAMPLES else 0)
        is_valid, boundaries = np.abs(samples).max(axis=1) < _MAX_READING, []
        if count > 1:
            steps_ns = stamps_ns[1:] - stamps_ns[:-1]
            is_irregular = (steps_ns < _POLICY.min_step_ns) | (steps_ns > _POLICY.max_step_ns)
            boundaries = (np.flatnonzero(is_irregular | ~is_valid[1:] | ~is_valid[:-1]) + 1).tolist()
        for begin, end in zip([0, *boundaries], [*boundaries, count], strict=True):
            if begin < end and not is_valid[begin]:
                self.dropped["imu_not_finite"] += 1
            else:
                self._add_regular_samples(stamps_ns[begin:end], samples[begin:end])

    def _add_regular_samples(self, stamps_ns: NDArray[np.int64], samples: NDArray[np.float64]) -> None:
        """All steps are regular, so the samples after the first accepted one need no validation."""
        previous_ns = self._filter.last_ns
        for index in range(len(stamps_ns)):
            if accepted := self._filter.push(int(stamps_ns[index]), samples[index]):
                if accepted[0][0] < previous_ns:
                    self._begin = self._end
                for pending_ns, sample in accepted[:-1]:
                    self._append(np.array([pending_ns]), sample)
                self._append(stamps_ns[index:], samples[index:])
                self._filter.advance(int(stamps_ns[-1]))
                return

    def _append(self, stamps_ns: NDArray[np.int64], samples: NDArray[np.float64]) -> None:
        if self._end + len(stamps_ns) > len(self._stamps_ns):
            used_rows, free_count = slice(self._begin, self._end), len(stamps_ns) + max(len(self) // 4, 256)
            self._stamps_ns = np.concatenate([self._stamps_ns[used_rows], np.empty(free_count, np.int64)])
            self._samples = np.concatenate([self._samples[used_rows], np.empty((free_count, 6))])
            self._begin, self._end, self._stamp_view = 0, len(self), memoryview(self._stamps_ns)
        new_rows = slice(self._end, self._end + len(stamps_ns))
        self._stamps_ns[new_rows], self._samples[new_rows] = stamps_ns, samples
        self._begin, self._end = max(self._begin, new_rows.stop - self._capacity), new_rows.stop

    def discard_before(self, stamp_ns: int) -> None:
        """Keeps the one earlier sample that interpolation needs."""
        self._begin = max(bisect_left(self._stamp_view, stamp_ns, self._begin, self._end) - 1, self._begin)

    def interpolate(self, begin_ns: int, end_ns: int, horizon_ns: int | None = None) -> int:
        """Writes the intervals that tile the span, of which some may be empty, to the table. Returns their count.

        Only the first sample at or after `horizon_ns` is read, so the result does not depend on later samples.
        """
        stamps_ns, horizon_ns = self._stamp_view, end_ns if horizon_ns is None else min(horizon_ns, end_ns)
        last = min(bisect_left(stamps_ns, horizon_ns, self._begin, self._end), self._end - 1)
        is_past_horizon = last > self._begin and stamps_ns[last] >= horizon_ns
        if is_past_horizon and stamps_ns[last] - stamps_ns[last - 1] > _POLICY.max_step_ns:
            last -= 1  # without the later samples, it would still be pending
        if last < self._begin or end_ns <= begin_ns:
            return 0
        first = max(bisect_right(stamps_ns, begin_ns, self._begin, last + 1) - 1, self._begin)
        intervals, count = self.intervals, last + 1 - first
        if count >= intervals.rows:
            intervals.resize(2 * count + 1)
        before, after, intervals.used = intervals.first, intervals.second, count + 1
        after[0, :count] = self._stamps_ns[first : last + 1] - begin_ns
        after[1:, :count] = self._samples[first : last + 1].T
        before[:, 1 : count + 1] = after[:, :count]
        # The first and the last sample are extrapolated to the ends of the span with a zero-order hold.
        before[0, 0], after[0, count], self._span.span_ns = -_UNBOUNDED_NS, _UNBOUNDED_NS, end_ns - begin_ns
        _interpolate(intervals, self._span)
        return count + 1

    def get_intervals(self, begin_ns: int, end_ns: int, horizon_ns: int | None = None) -> NDArray[np.float64]:
        """The same intervals as rows of duration, six readings and staleness. The view is valid until the next call."""
        count = self.interpolate(begin_ns, end_ns, horizon_ns)
        return np.asarray(self.intervals.values[:8, :count].T)
