"""Assembles messages that arrive in any order into frames, each with its secondary images and its IMU samples."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.pairing import ImageGroup, ImagePairer
from cunls_ros.sensors.sequence import Imu
from cunls_ros.sensors.timestamps import FRAME_POLICY, IMU_POLICY, StampFilter, TimeJump

PERSISTENT_FAULT_FRAMES = 10  # consecutive frames without an input before its absence is reported
PAIRING_FIX = "trigger the cameras together, or raise sync_matching_threshold_ms"
_CLOCK_FIX = "stamp both from one clock, and check use_sim_time in the drivers"
_MAX_IMU_LEAD_S = 1.0  # an IMU that is further ahead of the frames has another clock
_IMU_SILENCE_S = 0.1  # an IMU whose last sample arrived this long before a frame has stopped


@dataclass(frozen=True)
class SynchronizerConfig:
    use_imu: bool = True  # whether frames wait for the IMU
    max_wait_s: float = 0.0  # how long a frame waits for its IMU samples and secondary images
    frame_capacity: int = 50  # waiting frames; above it, the oldest is dropped
    imu_capacity: int = 4000  # IMU samples that are retained for a restart
    drops_imu_overflow: bool = True  # whether `imu_capacity` also limits the samples that are not delivered yet
    tolerances_ns: Mapping[str, int] = field(default_factory=dict)  # for pairing, by secondary stream


@dataclass(frozen=True, eq=False)
class SynchronizedFrame[T]:
    """The inputs of one frame."""

    stamp_ns: int
    data: T  # a message, images or matches
    secondaries: Mapping[str, Any]  # the paired messages, by stream name
    imu: Imu | None  # the samples that have not been delivered before
    jump: TimeJump | None  # since the previous frame
    arrival_s: float  # on the monotonic clock

    def with_data[U](self, data: U) -> "SynchronizedFrame[U]":
        return replace(cast("SynchronizedFrame[U]", self), data=data)


class Synchronizer[T]:
    """A frame waits up to `max_wait_s` for its other inputs.

    After a timeout, frames do not wait for that stream until it sends again. A failed sensor adds latency only once.
    """

    def __init__(self, config: SynchronizerConfig, diagnostics: Diagnostics) -> None:
        self.imu_lead_ns = 0  # how far past a frame's stamp the IMU must reach
        self.imu_R_accel: NDArray[np.float64] | None = None  # for an accelerometer with axes of its own
        self._config, self._diagnostics = config, diagnostics
        self._frame_filter = StampFilter[ImageGroup[T]](FRAME_POLICY, partial(diagnostics.report_drop, "frames"))
        self._imu_filter = StampFilter[Sequence[float]](IMU_POLICY, partial(diagnostics.report_drop, "IMU samples"))
        self._pairer = ImagePairer[T](config.tolerances_ns, config.frame_capacity)
        self._pairer.active_streams = ()
        self._imu_samples: deque[tuple[int, Sequence[float]]] = deque(
            maxlen=config.imu_capacity if config.drops_imu_overflow else None
        )
        self._undelivered_imu_count = 0
        self._imu_arrival_s = -math.inf
        self._timed_out_streams: set[str] = set()
        self._miss_counts: Counter[str] = Counter()
        self._jump: TimeJump | None = None

    @property
    def has_frames(self) -> bool:
        return bool(self._pairer.groups)

    @property
    def last_imu_ns(self) -> int:
        """The last accepted IMU stamp, or 0."""
        return self._imu_filter.last_ns

    @property
    def imu_horizon_ns(self) -> int:
        """The latest frame stamp that the IMU covers."""
        return self.last_imu_ns - self.imu_lead_ns

    def select_secondary_streams(self, *names: str) -> None:
        """Sets the streams of `tolerances_ns` that frames are paired with. Initially there are none."""
        self._pairer.active_streams = names

    def add_imu(self, stamp_ns: int, sample: Sequence[float]) -> None:
        """`sample` is the gyro's x, y, z, then the accelerometer's."""
        self._diagnostics.counts["IMU samples"] += 1
        if not math.isfinite(sum(sample)):
            self._diagnostics.report_drop("IMU samples", "NaN or infinite values")
            return
        previous_ns = self._imu_filter.last_ns
        if accepted := self._imu_filter.push(stamp_ns, sample):
            # Only stamps that were pending can be a jump.
            if len(accepted) > 1 and self._record_jump(
                IMU_POLICY.classify_jump(accepted[0][0], previous_ns, self._frame_filter.last_ns)
            ):
                self._imu_samples.clear()
            self._imu_samples.extend(accepted)
            self._undelivered_imu_count += len(accepted)
            self._imu_arrival_s = self._diagnostics.clock()
            self._timed_out_streams.discard("imu")
            previous_frame_ns = self._frame_filter.last_ns
            if confirmed := self._frame_filter.confirm_pending(stamp_ns):
                self._enqueue_frames(confirmed, previous_frame_ns)

    def add_frame(self, stamp_ns: int, data: T) -> None:
        """Adds a message of the primary stream."""
        self._diagnostics.counts["frames"] += 1
        previous_ns, group = self._frame_filter.last_ns, ImageGroup(stamp_ns, data, self._diagnostics.clock())
        if accepted := self._frame_filter.push(stamp_ns, group) or self._frame_filter.confirm_pending(self.last_imu_ns):
            self._enqueue_frames(accepted, previous_ns)

    def add_secondary(self, name: str, stamp_ns: int, image: Any) -> None:
        self._pairer.queues[name].add(stamp_ns, image)
        self._timed_out_streams.discard(name)

    def flush(self) -> None:
        """Resolves a pending frame at the end of a recording."""
        previous_ns = self._frame_filter.last_ns
        if accepted := self._frame_filter.flush():
            self._enqueue_frames(accepted, previous_ns)

    def discard_frames(self) -> None:
        self._frame_filter.discard_pending()
        self._pairer.groups.clear()

    def rewind_imu(self) -> None:
        """Delivers the retained samples again, for a consumer that has restarted."""
        self._undelivered_imu_count = len(self._imu_samples)

    def pop_jump(self) -> TimeJump | None:
        """The time jump since the last call. The consumer must restart on it, so the IMU is rewound."""
        jump, self._jump = self._jump, None
        if jump:
            self.rewind_imu()
        return jump

    def pop_imu(self) -> Imu | None:
        """The samples that have not been delivered yet."""
        rows = list(islice(reversed(self._imu_samples), self._undelivered_imu_count))[::-1]
        self._undelivered_imu_count = 0
        for _ in range(len(self._imu_samples) - self._config.imu_capacity):
            self._imu_samples.popleft()
        if not rows:
            return None
        stamps_ns, samples = zip(*rows, strict=True)
        readings = np.array(samples)
        accel = readings[:, 3:] if self.imu_R_accel is None else readings[:, 3:] @ self.imu_R_accel.T
        return Imu(np.array(stamps_ns, np.int64), readings[:, :3], accel)

    def pop_frame(self) -> SynchronizedFrame[T] | None:
        """The oldest frame, once it is complete or has timed out. It includes `pop_jump` and `pop_imu`."""
        if not self._pairer.groups:
            return None
        group = self._pairer.groups[0]
        missing_streams = self._pairer.get_incomplete_streams(group.stamp_ns)
        if self._config.use_imu and self.imu_horizon_ns < group.stamp_ns:
            missing_streams.add("imu")
        wait_s = self._diagnostics.clock() - group.arrival_s
        if missing_streams - self._timed_out_streams and wait_s < self._config.max_wait_s:
            return None
        self._timed_out_streams |= missing_streams
        self._check_pairing(self._pairer.pop_group())
        if self._config.use_imu:
            self._check_imu(group, wait_s)
        jump = self.pop_jump()
        return SynchronizedFrame(
            group.stamp_ns, group.primary, group.secondaries, self.pop_imu(), jump, group.arrival_s
        )

    def _record_jump(self, jump: TimeJump | None) -> bool:
        if jump and self._jump is not TimeJump.BACKWARD:
            self._jump = jump
        return jump is not None

    def _enqueue_frames(self, accepted: list[tuple[int, ImageGroup[T]]], previous_ns: int) -> None:
        groups = self._pairer.groups
        if self._record_jump(FRAME_POLICY.classify_jump(accepted[0][0], previous_ns, self.last_imu_ns)):
            self._diagnostics.report_drop("frames", "the stamps jumped while they were queued", len(groups))
            groups.clear()
        groups.extend(group for _, group in accepted)
        while len(groups) > self._config.frame_capacity:
            groups.popleft()
            self._diagnostics.report_drop("frames", "the queue is full; lower the rate, unless an input is missing")

    def _check_pairing(self, group: ImageGroup[T]) -> None:
        for name in self._pairer.active_streams:
            if is_unpaired := name in group.unpaired_offsets_ns:
                self._diagnostics.counts[f"frames without {name} image"] += 1
            if self._update_miss_count(name, is_unpaired) >= PERSISTENT_FAULT_FRAMES:
                self._diagnostics.report_fault(
                    name,
                    f"no {name} images arrive; check {name}_image_topic and the driver"
                    if (offset_ns := group.unpaired_offsets_ns[name]) is None
                    else f"the nearest {name} image is {offset_ns / 1e6:.1f} ms from the left one; {PAIRING_FIX}",
                )

    def _check_imu(self, group: ImageGroup[T], wait_s: float) -> None:
        offset_s = (self.imu_horizon_ns - group.stamp_ns) / 1e9
        if offset_s < 0:
            self._diagnostics.counts["frames without IMU"] += 1
        if self._update_miss_count("imu", not 0 <= offset_s < _MAX_IMU_LEAD_S + wait_s) < PERSISTENT_FAULT_FRAMES:
            return
        if self._imu_arrival_s > group.arrival_s - _IMU_SILENCE_S:
            direction = "ahead of" if offset_s > 0 else "behind"
            message = f"the IMU's stamps are {abs(offset_s - wait_s):.2f} s {direction} the camera's; {_CLOCK_FIX}"
            self._diagnostics.report_fault("imu", message)
        elif offset_s < 0:
            self._diagnostics.report_fault("imu", "no IMU samples arrive; check imu_topic, or set use_imu to false")

    def _update_miss_count(self, stream: str, is_missing: bool) -> int:
        self._miss_counts[stream] = self._miss_counts[stream] + 1 if is_missing else 0
        return self._miss_counts[stream]
