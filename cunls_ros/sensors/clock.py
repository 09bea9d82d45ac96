"""The timestamp policy for `Odometry.process`, which must return at once and so cannot buffer a pending frame."""

from collections import Counter
from dataclasses import replace
from enum import Enum, auto

from cunls_ros.sensors.timestamps import FRAME_POLICY, SECOND_NS, StampAction, StampValidator

MAX_FRAME_GAP_NS = 600 * SECOND_NS  # the longest gap between frames across which the state is propagated
# A deferred frame is not solved here, so fewer frames are deferred than in a buffered stream.
_POLICY = replace(FRAME_POLICY, max_step_ns=SECOND_NS // 2, backward_confirmation_count=2, allows_zero_start=True)


class FrameAction(Enum):
    """What the odometry does with a frame."""

    SOLVE = auto()  # solves it
    PREDICT = auto()  # only predicts it: its stamp is pending, and the state stays unchanged
    RESTART = auto()  # initializes a new state with it


class FrameClock:
    """Maps each frame's stamp to an action. A single outlying stamp leaves the odometry's state unchanged."""

    def __init__(self, dropped: Counter[str]) -> None:
        self._dropped, self._validator = dropped, StampValidator(_POLICY)

    def validate_stamp(self, stamp_ns: int, is_covered_by_imu: bool) -> FrameAction:
        """Raises ValueError, and counts it in `dropped`, for a frame that must be dropped."""
        last_ns, is_repeated = self._validator.last_ns, stamp_ns in self._validator.pending_stamps_ns
        action = self._validator.validate(stamp_ns)
        if action is StampAction.REJECT_INVALID:
            raise self._count_drop(f"stamp_ns must be positive and below 2**62, got {stamp_ns}")
        if last_ns is None:
            return FrameAction.RESTART
        if action is StampAction.REJECT_OUT_OF_ORDER:
            raise self._count_drop(f"stamp_ns {stamp_ns} is not after the previous frame's, {last_ns}")
        step_ns = stamp_ns - last_ns
        if action is not StampAction.DEFER:
            return FrameAction.SOLVE if 0 < step_ns <= MAX_FRAME_GAP_NS else FrameAction.RESTART
        if 0 < step_ns <= (MAX_FRAME_GAP_NS if is_covered_by_imu else _POLICY.max_gap_ns) and not is_repeated:
            return FrameAction.PREDICT
        raise self._count_drop(f"stamp_ns jumps by {step_ns / SECOND_NS:+.3f} s")

    def _count_drop(self, reason: str) -> ValueError:
        self._dropped["frame_stamp"] += 1
        return ValueError(f"dropped a frame: {reason}")
