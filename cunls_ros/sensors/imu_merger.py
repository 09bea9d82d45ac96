"""Combines a gyro and an accelerometer that publish on separate topics."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from cunls_ros.io.messages import TransformTree

type Sample = tuple[int, Sequence[float]]  # a stamp in nanoseconds, and readings

_BUFFER_SIZE = 1000  # samples by which one stream may arrive ahead of the other
_MAX_ACCEL_INTERVAL_NS = 100_000_000


def _is_bracketed(stamp_ns: int, before: Sample, after: Sample) -> bool:
    return before[0] <= stamp_ns <= after[0] and 0 < after[0] - before[0] <= _MAX_ACCEL_INTERVAL_NS


def _interpolate(gyro: Sample, before: Sample, after: Sample) -> Sample:
    fraction = (gyro[0] - before[0]) / (after[0] - before[0])
    return gyro[0], (*gyro[1], *(a + fraction * (b - a) for a, b in zip(before[1], after[1], strict=True)))


class ImuMerger:
    """Interpolates the accelerometer linearly at the gyro's stamps. Gyro samples in a longer gap are dropped.

    Both methods return the six-axis samples that are complete now.
    """

    def __init__(self) -> None:
        self._gyro: deque[Sample] = deque(maxlen=_BUFFER_SIZE)
        self._accel: deque[Sample] = deque(maxlen=_BUFFER_SIZE)

    def add_gyro(self, stamp_ns: int, gyro: Sequence[float]) -> list[Sample]:
        accel = self._accel
        for index in range(len(accel) - 1):
            if _is_bracketed(stamp_ns, accel[index], accel[index + 1]):
                for _ in range(index):
                    accel.popleft()
                self._gyro.clear()
                return [_interpolate((stamp_ns, gyro), accel[0], accel[1])]
        self._gyro.append((stamp_ns, gyro))
        return []

    def add_accel(self, stamp_ns: int, accel: Sequence[float]) -> list[Sample]:
        self._accel.append(after := (stamp_ns, accel))
        before = self._accel[max(len(self._accel) - 2, 0)]
        indices = [index for index, gyro in enumerate(self._gyro) if _is_bracketed(gyro[0], before, after)]
        samples = [_interpolate(self._gyro[index], before, after) for index in indices]
        if indices:
            for _ in range(indices[-1] + 1):
                self._gyro.popleft()
            self._accel = deque((before, after), _BUFFER_SIZE)
        return samples


def get_accel_rotation(
    tree: "TransformTree", imu_frame: str | None, accel_frame: str | None
) -> NDArray[np.float64] | None:
    """imu_R_accel, or None where TF does not link the frames: the two sensors of one chip share their axes."""
    if not (imu_frame and accel_frame and tree.is_connected(imu_frame, accel_frame)):
        return None
    return np.asarray(tree.lookup_transform(imu_frame, accel_frame)[:3, :3])
