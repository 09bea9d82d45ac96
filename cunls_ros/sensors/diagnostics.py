"""Message counters, and the faults that are active now."""

import time
from collections import Counter
from collections.abc import Callable

_ACTIVE_DURATION_S = 3.0  # a fault stays active for this long after its last report
_LOG_PERIOD_S = 10.0  # each fault is logged at most once in this period


class Diagnostics:
    def __init__(self, log_warning: Callable[[str], object], clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.counts: Counter[str] = Counter()
        self._log_warning = log_warning
        self._reports: dict[str, tuple[float, str]] = {}
        self._log_times_s: dict[str, float] = {}

    @property
    def active_faults(self) -> dict[str, str]:
        start_s = self.clock() - _ACTIVE_DURATION_S
        return {name: message for name, (report_s, message) in self._reports.items() if report_s > start_s}

    def report_fault(self, name: str, message: str) -> None:
        """`name` is the type of the fault, from a small fixed set. `message` gives the cause and the fix."""
        now_s = self.clock()
        self._reports[name] = now_s, message
        if name not in self._log_times_s or now_s - self._log_times_s[name] >= _LOG_PERIOD_S:
            self._log_times_s[name] = now_s
            self._log_warning(message)

    def report_drop(self, stream: str, reason: str, count: int = 1) -> None:
        """Counts dropped messages, and reports them as a fault."""
        if count:
            self.counts[name := f"dropped {stream}"] += count
            self.report_fault(name, f"{name} ({self.counts[name]} so far): {reason}")

    def clear_fault(self, name: str) -> None:
        self._reports.pop(name, None)
