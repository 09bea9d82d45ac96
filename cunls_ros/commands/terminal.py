"""Progress bars that Ctrl-C stops between two items, and messages that do not overwrite the bars."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import FrameType, TracebackType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@cache
def _import_tqdm() -> Any:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # tqdm's multiprocessing lock would start a resource tracker process
    return tqdm


def print_message(label: str, message: str) -> None:
    _import_tqdm().write(f"{label}: {message}", sys.stderr)


class Progress:
    """Inside its `with` block, the first Ctrl-C or SIGTERM only ends the loops, so that the results can be saved.

    KeyboardInterrupt is raised on exit. It is raised immediately on a second signal, or before the first item.
    """

    def __init__(self) -> None:
        self.is_interrupted = self._has_started = False

    def __enter__(self) -> Self:
        self._previous_handlers = [signal.signal(signal_number, self._handle_signal) for signal_number in _SIGNALS]
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for signal_number, handler in zip(_SIGNALS, self._previous_handlers, strict=True):
            signal.signal(signal_number, handler)
        if self.is_interrupted and error_type is None:
            raise KeyboardInterrupt

    def iterate[T](
        self, items: Iterable[T], total: int, unit: str = "frames", get_size: Callable[[T], int] = lambda _: 1
    ) -> Iterator[T]:
        """Yields `items`. The bar is shown only on a terminal."""
        if self.is_interrupted:
            raise KeyboardInterrupt  # no item is processed yet, so existing result files stay unchanged
        with _import_tqdm()(total=total, unit=f" {unit}", disable=None, leave=False, dynamic_ncols=True) as bar:
            for item in items:
                self._has_started = True
                yield item
                bar.update(get_size(item))
                if self.is_interrupted:
                    break

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.is_interrupted or not self._has_started:
            raise KeyboardInterrupt
        self.is_interrupted = True
