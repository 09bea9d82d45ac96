"""Feeds a recording to the synchronizer in the order of live sensors, and monitors its sensors."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.monitor import SensorMonitor
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Frame, Imu
from cunls_ros.sensors.synchronizer import (
    PAIRING_FIX,
    PERSISTENT_FAULT_FRAMES,
    SynchronizedFrame,
    Synchronizer,
    SynchronizerConfig,
)
from cunls_ros.sensors.timeline import Stamped, split_at_time_jumps
from cunls_ros.sensors.timestamps import TimeJump

_UNPAIRED_MESSAGE = (
    f"{PERSISTENT_FAULT_FRAMES} consecutive left images have no right or depth image near their stamps: {PAIRING_FIX}"
)


class RecordingSource:
    """One pass over a recording. Add each frame's matches to `monitor` before reading the next frame.

    `imu_clock_offset_ns` is the IMU's stamp minus the camera's, for messages that were recorded at the same time.
    """

    def __init__(self, rig: Rig, imu: Imu, use_imu: bool = True, imu_clock_offset_ns: int = 0) -> None:
        self.monitor = SensorMonitor(rig, use_imu)
        self.monitor.check_clock_offset(imu_clock_offset_ns)
        self.dropped_frame_count = 0
        self.rig, self._imu = rig, imu if use_imu else Imu()
        self._config = SynchronizerConfig(use_imu, drops_imu_overflow=False)
        self._unpaired_count = 0

    def read_frames[T: Stamped](self, frames: Iterable[T]) -> Iterator[SynchronizedFrame[T]]:
        previous_ns = 0
        for imu, segment in split_at_time_jumps(self._imu, frames, self._count_dropped_frames):
            for index, (frame, raw_imu) in enumerate(self._synchronize_segment(imu, segment)):
                if index == 0:
                    frame = replace(frame, jump=TimeJump.BACKWARD if previous_ns else None)
                if frame.jump:
                    self.monitor.restart(f"the stamps jumped {frame.jump.value} at {previous_ns * 1e-9:.1f} s")
                self.monitor.add_imu(raw_imu.stamps_ns, raw_imu.gyro, raw_imu.accel)
                if isinstance(frame.data, Frame):
                    self._check_pairing(frame.data)
                previous_ns = frame.stamp_ns
                yield frame
        self.monitor.flush()

    def _synchronize_segment[T: Stamped](
        self, imu: Imu, frames: Iterator[T]
    ) -> Iterator[tuple[SynchronizedFrame[T], Imu]]:
        """The frames, each with the recorded IMU samples up to it, invalid ones included, for the monitor."""
        # The monitor reports a recording's faults, so the synchronizer's warnings are not needed.
        diagnostics = Diagnostics(lambda _: None)
        synchronizer = Synchronizer[T](self._config, diagnostics)
        synchronizer.imu_lead_ns = self.rig.imu_lead_ns
        # The synchronizer gets the finite samples, sorted, with one for each stamp.
        rows = np.flatnonzero((imu.stamps_ns > 0) & np.isfinite(imu.gyro + imu.accel).all(axis=1))
        stamps_ns, unique_indices = np.unique(imu.stamps_ns[rows], return_index=True)
        rows = rows[unique_indices]
        readings, begin, raw_begin = np.hstack([imu.gyro[rows], imu.accel[rows]]), 0, 0

        def count_required_samples(stamp_ns: int) -> int:
            """Up to and including the first sample that covers the frame."""
            return min(int(stamps_ns.searchsorted(stamp_ns + self.rig.imu_lead_ns)) + 1, len(rows))

        def pop_frames() -> Iterator[tuple[SynchronizedFrame[T], Imu]]:
            nonlocal raw_begin
            while frame := synchronizer.pop_frame():
                count = count_required_samples(frame.stamp_ns)
                raw_end = max(int(rows[count - 1]) + 1 if count < len(rows) else len(imu), raw_begin)
                yield frame, imu.select_rows(slice(raw_begin, raw_end))
                raw_begin = raw_end

        for data in frames:
            end = count_required_samples(data.stamp_ns)
            for stamp_ns, sample in zip(stamps_ns[begin:end].tolist(), readings[begin:end].tolist(), strict=True):
                synchronizer.add_imu(stamp_ns, sample)
            begin = end
            synchronizer.add_frame(data.stamp_ns, data)
            yield from pop_frames()
        synchronizer.flush()
        yield from pop_frames()
        self.dropped_frame_count += diagnostics.counts["dropped frames"]

    def _check_pairing(self, images: Frame) -> None:
        self._unpaired_count = self._unpaired_count + 1 if images.right is None and images.depth is None else 0
        if self._unpaired_count == PERSISTENT_FAULT_FRAMES:
            self.monitor.history["unpaired"] = _UNPAIRED_MESSAGE

    def _count_dropped_frames(self, _reason: str, count: int) -> None:
        self.dropped_frame_count += count
        self.monitor.add_invalid_frames(count)
