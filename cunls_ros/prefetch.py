"""Prefetching on worker threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat


def prefetch_results[T](calls: Iterable[Callable[[], T]], thread_count: int, prefetch_count: int) -> Iterator[T]:
    """The results of `calls`, in order. At most `prefetch_count` calls after the current one have been submitted."""
    pool, futures = ThreadPoolExecutor(thread_count), deque[Future[T]]()
    try:
        for call in calls:
            futures.append(pool.submit(call))
            if len(futures) > prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_items[T](items: Iterator[T], prefetch_count: int) -> Iterator[T]:
    """The same items, produced on a worker thread. None must not be an item."""
    for item in prefetch_results(repeat(lambda: next(items, None)), 1, prefetch_count):
        if item is None:
            return
        yield item
