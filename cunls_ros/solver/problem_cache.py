"""A per-thread cache of the problems behind the one-call solvers."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

_MAX_CACHED_PROBLEMS = 16


class _ProblemCache(threading.local):
    def __init__(self) -> None:
        self.get_or_build = functools.lru_cache(_MAX_CACHED_PROBLEMS)(lambda build, *structure: build(*structure))


_cache = _ProblemCache()


def get_cached_problem(build: Callable[..., Any], *structure: Hashable) -> Any:
    """Returns this thread's cached `build(*structure)`."""
    return _cache.get_or_build(build, *structure)
