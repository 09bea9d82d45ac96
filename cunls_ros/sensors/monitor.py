"""Detects faults of the sensors and of their configuration in the data stream."""

from collections import deque
from statistics import median

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros.sensors.match_check import MatchCheck
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.rotation_check import GYRO_IN_DEGREES_MESSAGE, RotationCheck

_BATCH_FRAMES, _BATCH_SAMPLES = 10, 1000  # the checks run on batches, which keeps their cost per frame small
_MATCH_CHECK_PERIOD_FRAMES = 5
_FAULT_HOLD_FRAMES = 100  # how long a transient fault stays active
_MIN_IMU_RATE_HZ, _MAX_GYRO_RAD_PER_S = 40, 15
_CLOCK_TOLERANCE_NS = 500_000_000
_MIN_UNCOVERED_FRAMES, _MIN_FRAMES_WITHOUT_IMU = 5, 20  # before "imu_coverage" is reported
_CLOCK_FIX = "stamp both from one clock, and check use_sim_time"


class StreamStatistics:
    """Counts one sensor's messages, invalid stamps and gaps."""

    def __init__(self, min_gap_s: float) -> None:
        self.count = self.invalid_count = self.gap_count = 0
        self.longest_gap_s = 0.0
        self._min_gap_s = min_gap_s
        self._periods_s: deque[float] = deque(maxlen=25)
        self._tail_ns = np.empty(0, np.int64)

    @property
    def rate_hz(self) -> float:
        """The recent rate; NaN until it is known."""
        return 1 / median(self._periods_s) if self._periods_s else np.nan

    def add(self, stamps_ns: NDArray[np.int64]) -> None:
        valid_ns = np.concatenate([self._tail_ns, stamps_ns[stamps_ns > 0]])
        steps_s = np.diff(valid_ns) * 1e-9
        new_steps_s = steps_s[max(len(self._tail_ns) - 1, 0) :]
        self.count += len(stamps_ns)
        self.invalid_count += int((stamps_ns <= 0).sum() + (new_steps_s <= 0).sum())
        if (new_steps_s > 0).any():
            self._periods_s.append(float(np.median(new_steps_s[new_steps_s > 0])))
        # A long step next to a backward step is an outlying stamp, not a gap.
        inner_s = steps_s[1:-1]
        gaps_s = inner_s[(inner_s > max(self._min_gap_s, 5 / self.rate_hz)) & (steps_s[:-2] >= 0) & (steps_s[2:] >= 0)]
        self.gap_count += len(gaps_s)
        self.longest_gap_s, self._tail_ns = float(gaps_s.max(initial=self.longest_gap_s)), valid_ns[-3:]


def _get_accel_fault(median_norm: float, interquartile_range: float) -> str | None:
    if 5 < median_norm < 60:
        return None
    reading = f"the accelerometer reads about {median_norm:.3g} where gravity alone gives 9.81 m/s^2"
    if 0.85 < median_norm < 1.2 and interquartile_range < 0.2:
        return f"{reading}: it is in g; multiply by 9.81"
    if median_norm < 60:
        return f"{reading}: gravity was removed; publish the raw specific force (REP-145)"
    return f"{reading}: convert its units to m/s^2"


class SensorMonitor:
    """Takes IMU samples and matches in arrival order, invalid ones included. It does not use the odometry's estimate.

    `faults` holds the active faults, and `history` all that have occurred. Each maps a stable name to a message with
    the cause and the fix.
    """

    def __init__(self, rig: Rig, use_imu: bool = True) -> None:
        self.history: dict[str, str] = {}
        self._rig, self._use_imu = rig, use_imu
        self._reset_state()

    def _reset_state(self) -> None:
        self.faults: dict[str, str] = {}
        self.imu, self.camera = StreamStatistics(min_gap_s=0.05), StreamStatistics(min_gap_s=0.5)
        self.matches, self.rotation = MatchCheck(self._rig), RotationCheck(self._rig)
        self._batch_imu_stamps_ns: list[NDArray[np.int64]] = []
        self._batch_samples: list[NDArray[np.float64]] = []
        self._batch_frame_stamps_ns: list[int] = []
        self._batch_sample_count = self._non_finite_count = self._uncovered_frame_count = 0
        self._match_check_countdown = 0
        self._imu_span_ns: tuple[int, int] | None = None
        self._has_imu_covered_frame = False
        # For each recent batch: the gyro's median norm, the accelerometer's, and the latter's interquartile range.
        self._norm_statistics: deque[tuple[float, float, float]] = deque(maxlen=20)
        self._last_increases: dict[str, tuple[int, int]] = {}  # by fault: its count, and the frame count at that time

    @property
    def accel_norm(self) -> float:
        """The recent median norm of the accelerometer's readings; NaN until it is known."""
        return median(norm for _, norm, _ in self._norm_statistics) if self._norm_statistics else np.nan

    def add_imu(self, stamp_ns: ArrayLike, gyro: ArrayLike, accel: ArrayLike) -> None:
        """Takes one sample, or arrays of samples."""
        if not (self._use_imu and len(stamps_ns := np.array(stamp_ns, np.int64).reshape(-1))):
            return
        self._batch_imu_stamps_ns.append(stamps_ns)
        self._batch_samples.append(np.hstack([np.reshape(gyro, (-1, 3)), np.reshape(accel, (-1, 3))], dtype=float))
        first_ns = min(self._imu_span_ns[0], int(stamps_ns[0])) if self._imu_span_ns else int(stamps_ns[0])
        self._imu_span_ns = first_ns, int(stamps_ns[-1])
        self._batch_sample_count += len(stamps_ns)
        if self._batch_sample_count >= _BATCH_SAMPLES:
            self.flush()

    def add_frame(self, matches: Matches) -> None:
        """Call it after adding the IMU samples up to this frame, if they have arrived."""
        self._batch_frame_stamps_ns.append(matches.stamp_ns)
        if self._use_imu and matches.stamp_ns > 0:
            self._check_coverage(matches.stamp_ns + self._rig.time_offset_ns)
            self.rotation.add_frame(matches)
        # Secondary images may have a lower rate, so the check waits up to one more period for a frame that has one.
        self._match_check_countdown -= 1
        is_monocular = matches.depths is None and matches.right_pixels is None
        if self._match_check_countdown <= (-_MATCH_CHECK_PERIOD_FRAMES if is_monocular else 0):
            self._match_check_countdown = _MATCH_CHECK_PERIOD_FRAMES
            self.matches.add_frame(matches)
        if len(self._batch_frame_stamps_ns) >= _BATCH_FRAMES:
            self.flush()

    def add_invalid_frames(self, count: int) -> None:
        """Counts frames that the timestamp policy has dropped."""
        self._batch_frame_stamps_ns += [0] * count

    def restart(self, jump_description: str) -> None:
        """Resets everything but `history`, to which it adds the fault "jump"."""
        self.flush()
        self._reset_state()
        fix = "check the clock, or split the recording"
        self.history["jump"] = f"{jump_description}, which restarts the odometry: {fix}"

    def check_clock_offset(self, offset_ns: int) -> None:
        """`offset_ns` is the IMU's stamp minus the camera's, for messages that arrived at the same time.

        It is accepted with or without the rig's time offset, which may be a delay that does not show in the arrivals.
        """
        offset_ns = min(offset_ns, offset_ns - self._rig.time_offset_ns, key=abs)
        direction = "ahead of" if offset_ns > 0 else "behind"
        message = f"the IMU's clock is {abs(offset_ns) * 1e-9:.3f} s {direction} the camera's: {_CLOCK_FIX}"
        self._set_fault("clock_offset", message if self._use_imu and abs(offset_ns) > _CLOCK_TOLERANCE_NS else None)

    def flush(self) -> None:
        """Checks the incomplete batch. Call it at the end of a recording."""
        self.camera.add(np.array(self._batch_frame_stamps_ns, np.int64))
        self._batch_frame_stamps_ns.clear()
        if self._batch_sample_count:
            self._check_imu(np.concatenate(self._batch_imu_stamps_ns), np.concatenate(self._batch_samples))
            self._batch_imu_stamps_ns, self._batch_samples, self._batch_sample_count = [], [], 0
        for name, sensor, stream in (("imu", "IMU", self.imu), ("camera", "camera", self.camera)):
            self._update_counted_fault(
                f"{name}_stamps",
                stream.invalid_count,
                f"{stream.invalid_count} {sensor} stamps were zero, repeated or out of order: "
                "check the driver, and for a second publisher",
            )
            self._update_counted_fault(
                f"{name}_gap",
                stream.gap_count,
                f"the {sensor} has {stream.gap_count} gap(s) of up to {stream.longest_gap_s:.2f} s: "
                "check the cable, the CPU load and the queue sizes",
            )
        message = f"{self._non_finite_count} IMU samples contain NaN: check the driver"
        self._update_counted_fault("imu_not_finite", self._non_finite_count, message)
        self._set_fault("matches", self.matches.fault)
        self._set_fault("gyro", self._get_gyro_unit_fault() or self.rotation.fault)

    def _check_imu(self, stamps_ns: NDArray[np.int64], samples: NDArray[np.float64]) -> None:
        self.imu.add(stamps_ns)
        is_finite = (np.abs(samples) < 1e30).all(axis=1)
        self._non_finite_count += int((~is_finite).sum())
        self.rotation.add_gyro(stamps_ns[is_finite], samples[is_finite, :3])
        if (count := int(is_finite.sum())) >= 5:
            gyro_norms, accel_norms = np.linalg.norm(samples[is_finite].reshape(-1, 2, 3), axis=2).T
            lower, accel_median, upper = np.sort(accel_norms)[[count // 4, count // 2, 3 * count // 4]]
            self._norm_statistics.append((float(np.sort(gyro_norms)[count // 2]), accel_median, upper - lower))
            interquartile_range = median(statistics[2] for statistics in self._norm_statistics)
            self._set_fault("accel_units", _get_accel_fault(self.accel_norm, interquartile_range))
        message = f"the IMU's rate is {self.imu.rate_hz:.0f} Hz: set it to 100 Hz or more"
        self._set_fault("imu_rate", message if self.imu.count > 20 and self.imu.rate_hz < _MIN_IMU_RATE_HZ else None)

    def _get_gyro_unit_fault(self) -> str | None:
        norms = [norm for norm, *_ in self._norm_statistics]
        return GYRO_IN_DEGREES_MESSAGE if len(norms) > 1 and median(norms) > _MAX_GYRO_RAD_PER_S else None

    def _check_coverage(self, stamp_ns: int) -> None:
        if self._imu_span_ns is None:
            message = "no IMU sample has arrived: check the IMU's topic, or set use_imu to false"
        elif (early_ns := self._imu_span_ns[0] - stamp_ns) > _CLOCK_TOLERANCE_NS:
            message = f"the IMU begins {early_ns * 1e-9:.1f} s after a frame; unless it starts late, {_CLOCK_FIX}"
        elif (late_ns := stamp_ns - self._imu_span_ns[1]) <= _CLOCK_TOLERANCE_NS:
            self._has_imu_covered_frame, self._uncovered_frame_count = True, 0
            self._set_fault("imu_coverage", None)
            return
        elif self._has_imu_covered_frame:
            message = f"the IMU stopped {late_ns * 1e-9:.1f} s before a frame: check its driver and cable"
        else:
            message = f"the IMU's clock is at least {late_ns * 1e-9:.1f} s behind the camera's: {_CLOCK_FIX}"
        self._uncovered_frame_count += 1
        if self._uncovered_frame_count >= (_MIN_UNCOVERED_FRAMES if self._imu_span_ns else _MIN_FRAMES_WITHOUT_IMU):
            self._set_fault("imu_coverage", message)

    def _update_counted_fault(self, name: str, count: int, message: str) -> None:
        """Keeps a fault active for `_FAULT_HOLD_FRAMES` after its count last increased."""
        if count > self._last_increases.get(name, (0, 0))[0]:
            self._last_increases[name] = count, self.camera.count
        is_active = count > 0 and self.camera.count - self._last_increases[name][1] < _FAULT_HOLD_FRAMES
        self._set_fault(name, message if is_active else None)

    def _set_fault(self, name: str, message: str | None) -> None:
        if message is None:
            self.faults.pop(name, None)
        else:
            self.faults[name] = self.history[name] = message
