"""The timestamp policy: which stamps of a stream are accepted, and which time jumps restart the odometry."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

SECOND_NS = 1_000_000_000
MAX_STAMP_NS = 2**62  # the difference of two stamps must fit an int64
OUTLIER_REASON = "an outlying stamp, far from the stamps before and after it"

type DropCallback = Callable[[str, int], None]  # takes the reason and the number of dropped messages


class StampAction(Enum):
    """The classification of a stream's next stamp."""

    ACCEPT = auto()  # the first stamp, or a regular step; the pending stamps were outliers
    DEFER = auto()  # an outlier or a time jump: the stamp is pending until later stamps show which
    CONFIRM = auto()  # the stamp confirms the pending stamps, and is accepted with them
    REJECT_INVALID = auto()  # zero, negative or too large
    REJECT_OUT_OF_ORDER = auto()  # repeated, or a little older than the last accepted stamp


class TimeJump(Enum):
    """A confirmed discontinuity that restarts the odometry."""

    BACKWARD = "backward"
    FORWARD = "forward"


@dataclass(frozen=True, slots=True)
class StampPolicy:
    """The thresholds of one stream. A step is a stamp minus the last accepted stamp."""

    max_step_ns: int  # a longer step is deferred
    max_step_periods: int = 0  # raises max_step_ns to this many periods of a slow stream
    max_period_ns: int = SECOND_NS  # the upper limit of that period
    min_step_ns: int = 1  # a shorter step is a repeated stamp
    max_reorder_ns: int = SECOND_NS // 2  # a step back of up to this is out of order; a longer one is deferred
    max_gap_ns: int = 5 * SECOND_NS  # a longer gap in all streams is a time jump; a confirming stamp is within it
    forward_confirmation_count: int = 2  # consecutive stamps that confirm a long step
    backward_confirmation_count: int = 3  # the same for a step back, which restarts at the origin
    allows_zero_start: bool = False  # in a ROS message, zero means that the stamp is not set

    def classify_jump(self, stamp_ns: int, previous_ns: int, other_stream_ns: int) -> TimeJump | None:
        """Classifies an accepted stamp, given the last stamps of its own stream and of another (0 for none)."""
        if stamp_ns < previous_ns:
            return TimeJump.BACKWARD
        if previous_ns and stamp_ns > max(previous_ns, other_stream_ns) + self.max_gap_ns:
            return TimeJump.FORWARD
        return None


FRAME_POLICY = StampPolicy(max_step_ns=250_000_000, max_step_periods=3, min_step_ns=100_000)
IMU_POLICY = StampPolicy(max_step_ns=110_000_000)


class StampValidator:
    """The state of one stream under a policy."""

    def __init__(self, policy: StampPolicy) -> None:
        self.policy = policy
        self.last_ns: int | None = None  # the last accepted stamp
        self.pending_stamps_ns: list[int] = []
        self._period_ns, self._max_step_ns = 0, policy.max_step_ns

    def validate(self, stamp_ns: int) -> StampAction:
        """The transition function: classifies the next stamp and updates the state."""
        policy, last_ns, pending_ns = self.policy, self.last_ns, self.pending_stamps_ns
        if not (0 < stamp_ns < MAX_STAMP_NS or (stamp_ns == 0 and last_ns is None and policy.allows_zero_start)):
            return StampAction.REJECT_INVALID
        if last_ns is None or policy.min_step_ns <= (step_ns := stamp_ns - last_ns) <= self._max_step_ns:
            self.accept(stamp_ns)
            return StampAction.ACCEPT
        if -policy.max_reorder_ns <= step_ns < policy.min_step_ns:
            return StampAction.REJECT_OUT_OF_ORDER
        if pending_ns and not (
            policy.min_step_ns <= stamp_ns - pending_ns[-1] <= policy.max_gap_ns
            and (step_ns > 0) == (pending_ns[-1] > last_ns)
        ):
            pending_ns.clear()
        required_count = policy.forward_confirmation_count if step_ns > 0 else policy.backward_confirmation_count
        if len(pending_ns) + 1 < required_count:
            pending_ns.append(stamp_ns)
            return StampAction.DEFER
        self.last_ns, self._period_ns = pending_ns[-1], 0  # the period is estimated again after the jump
        self.accept(stamp_ns)
        return StampAction.CONFIRM

    def accept(self, stamp_ns: int) -> None:
        """Makes `stamp_ns`, which must be later than `last_ns`, the last accepted stamp without validating it."""
        policy = self.policy
        if policy.max_step_periods and self.last_ns is not None:
            # The period at most doubles in one step, so that a single gap does not widen the threshold much.
            self._period_ns = min(stamp_ns - self.last_ns, 2 * self._period_ns or MAX_STAMP_NS, policy.max_period_ns)
            self._max_step_ns = max(policy.max_step_ns, policy.max_step_periods * self._period_ns)
        self.last_ns = stamp_ns
        self.pending_stamps_ns.clear()


class StampFilter[T]:
    """Applies a policy to messages: it drops those with rejected stamps, and buffers those with pending stamps.

    The methods that return a list return the (stamp, message) pairs that are accepted by the call, in order.
    """

    def __init__(self, policy: StampPolicy, on_drop: DropCallback) -> None:
        self._validator, self._on_drop = StampValidator(policy), on_drop
        self._pending: list[tuple[int, T]] = []

    @property
    def last_ns(self) -> int:
        """The last accepted stamp, or 0."""
        return self._validator.last_ns or 0

    def push(self, stamp_ns: int, message: T) -> list[tuple[int, T]]:
        match self._validator.validate(stamp_ns):
            case StampAction.ACCEPT:
                if self._pending:
                    self._drop_outliers()
                return [(stamp_ns, message)]
            case StampAction.CONFIRM:
                accepted, self._pending = [*self._pending, (stamp_ns, message)], []
                return accepted
            case StampAction.DEFER:
                if len(self._validator.pending_stamps_ns) == 1:  # it does not continue the earlier pending stamps
                    self._drop_outliers()
                self._pending.append((stamp_ns, message))
            case StampAction.REJECT_INVALID:
                self._on_drop(f"the stamp is {stamp_ns} ns; configure the driver to stamp its messages", 1)
            case StampAction.REJECT_OUT_OF_ORDER:
                self._on_drop("repeated or out-of-order stamps; check for a second publisher", 1)
        return []

    def advance(self, stamp_ns: int) -> None:
        """Skips to the end of a series of regular steps, which the caller has checked as an array."""
        self._validator.accept(stamp_ns)

    def confirm_pending(self, other_stream_ns: int) -> list[tuple[int, T]]:
        """Accepts the message after a gap if the last stamp of another stream has just passed its stamp."""
        if self._pending and 0 <= other_stream_ns - self._pending[0][0] <= self._validator.policy.max_reorder_ns:
            return self._accept_pending(MAX_STAMP_NS)
        return []

    def flush(self) -> list[tuple[int, T]]:
        """At the end of a stream: accepts the message after a gap of up to `max_gap_ns`, and drops any other."""
        accepted = self._accept_pending(self._validator.policy.max_gap_ns)
        self.discard_pending()
        return accepted

    def discard_pending(self) -> None:
        self._validator.pending_stamps_ns.clear()
        self._drop_outliers()

    def _accept_pending(self, max_step_ns: int) -> list[tuple[int, T]]:
        if not (self._pending and 0 < self._pending[0][0] - self.last_ns <= max_step_ns):
            return []
        accepted, self._pending = self._pending, []
        self._validator.accept(accepted[-1][0])
        return accepted

    def _drop_outliers(self) -> None:
        if self._pending:
            self._on_drop(OUTLIER_REASON, len(self._pending))
            self._pending = []
