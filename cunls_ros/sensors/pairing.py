"""Pairs each primary image with the nearest image of each secondary stream, such as right or depth."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cunls_ros.sensors.timestamps import SECOND_NS

_MAX_RECORDING_LAG_FRAMES = 60  # by which one stream may be recorded ahead of another
_INITIAL_PERIOD_NS = 12_500_000  # assumed until a stream has two images


class SecondaryQueue[T]:
    """The images of one secondary stream, from which each primary image takes the one with the nearest stamp."""

    def __init__(self, tolerance_ns: int, capacity: int) -> None:
        self._tolerance_ns = tolerance_ns
        self._images: deque[tuple[int, T]] = deque(maxlen=capacity)
        self._last_match: list[tuple[int, T]] = []  # it may also be the nearest to the next primary image
        self._latest_ns: int | None = None
        self._min_period_ns: int | None = None

    def add(self, stamp_ns: int, image: T) -> None:
        if self._latest_ns is not None and (period_ns := stamp_ns - self._latest_ns) > 0:
            self._min_period_ns = min(self._min_period_ns or period_ns, period_ns)
        self._latest_ns = stamp_ns
        self._images.append((stamp_ns, image))

    def is_complete(self, stamp_ns: int) -> bool:
        """Whether no future image can be nearer to `stamp_ns` than the queued ones."""
        margin_ns = min(self._tolerance_ns, 0.4 * (self._min_period_ns or _INITIAL_PERIOD_NS))
        horizon_ns = min(stamp_ns + SECOND_NS, self._latest_ns or 0)  # excludes outlying stamps
        return any(stamp_ns <= other_ns <= horizon_ns for other_ns, _ in self._images) or any(
            -margin_ns <= other_ns - stamp_ns <= self._tolerance_ns
            for other_ns, _ in (*self._last_match, *self._images)
        )

    def get_nearest_offset_ns(self, stamp_ns: int) -> int | None:
        """The distance to the nearest image that is not paired yet."""
        return min((abs(other_ns - stamp_ns) for other_ns, _ in self._images), default=None)

    def pop_nearest(self, stamp_ns: int) -> T | None:
        """The nearest image within the tolerance. The images that arrived before it are discarded."""
        candidates = [*self._last_match, *self._images]
        offsets_ns = [abs(other_ns - stamp_ns) for other_ns, _ in candidates]
        if not offsets_ns or min(offsets_ns) > self._tolerance_ns:
            while self._images and 0 < stamp_ns - self._images[0][0] <= SECOND_NS:
                self._images.popleft()
            return None
        index = offsets_ns.index(min(offsets_ns))
        for _ in range(index + 1 - len(self._last_match)):
            self._images.popleft()
        self._last_match = [candidates[index]]
        return candidates[index][1]


@dataclass(eq=False)
class ImageGroup[T]:
    """A primary message and the secondary images that are paired with it, by stream name."""

    stamp_ns: int
    primary: T
    arrival_s: float = 0.0  # of the primary message, on the monotonic clock
    secondaries: dict[str, Any] = field(default_factory=dict)
    # For each stream without an image in tolerance: the distance to its nearest image, if it has any.
    unpaired_offsets_ns: dict[str, int | None] = field(default_factory=dict)


class ImagePairer[T]:
    """Queues the primary and the secondary streams. The caller decides how long an incomplete group waits."""

    def __init__(self, tolerances_ns: Mapping[str, int], capacity: int) -> None:
        self.groups: deque[ImageGroup[T]] = deque()
        self.queues = {name: SecondaryQueue[Any](tolerance, 2 * capacity) for name, tolerance in tolerances_ns.items()}
        self.active_streams = tuple(tolerances_ns)  # the other streams are queued, but not paired

    def get_incomplete_streams(self, stamp_ns: int) -> set[str]:
        return {name for name in self.active_streams if not self.queues[name].is_complete(stamp_ns)}

    def pop_group(self) -> ImageGroup[T]:
        """The oldest group, paired with the images that are queued now."""
        group = self.groups.popleft()
        for name in self.active_streams:
            offset_ns = self.queues[name].get_nearest_offset_ns(group.stamp_ns)
            if (image := self.queues[name].pop_nearest(group.stamp_ns)) is None:
                group.unpaired_offsets_ns[name] = offset_ns
            else:
                group.secondaries[name] = image
        return group


def pair_images[T](items: Iterable[tuple[int, bool, T]], tolerance_ns: int) -> Iterator[tuple[int, T, T | None]]:
    """Pairs a recording's (stamp, is_primary, image) items, in any interleaving, into (stamp, primary, secondary).

    A primary image waits until it or a later one is complete, or until too many are waiting.
    """
    pairer = ImagePairer[T]({"secondary": tolerance_ns}, _MAX_RECORDING_LAG_FRAMES)

    def pop_pairs(count: int) -> Iterator[tuple[int, T, T | None]]:
        for _ in range(count):
            group = pairer.pop_group()
            yield group.stamp_ns, group.primary, group.secondaries.get("secondary")

    for stamp_ns, is_primary, image in items:
        if is_primary:
            pairer.groups.append(ImageGroup(stamp_ns, image))
        else:
            pairer.queues["secondary"].add(stamp_ns, image)
        complete_counts = (
            count for count, group in enumerate(pairer.groups, 1) if not pairer.get_incomplete_streams(group.stamp_ns)
        )
        yield from pop_pairs(max(complete_counts, default=len(pairer.groups) - _MAX_RECORDING_LAG_FRAMES))
    yield from pop_pairs(len(pairer.groups))


def get_tolerance_ns(is_stereo: bool, sync_tolerance_ns: int, depth_tolerance_ns: int) -> int:
    """A stereo pair must be exposed together, but depth sensors often run unsynchronized with their camera."""
    return sync_tolerance_ns if is_stereo else max(sync_tolerance_ns, depth_tolerance_ns)
