"""The times of a frame."""

from typing import NamedTuple


class FrameTime(NamedTuple):
    stamp_ns: int  # on the camera's clock
    imu_time_ns: int  # the stamp plus the estimated time offset; the frame's state is at this time
    elapsed_s: float  # since the first frame
    period_s: float  # since the previous frame
