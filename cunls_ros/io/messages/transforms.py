"""TF as a source of extrinsics: only transforms that stay constant are returned."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from cunls_ros.geometry.conversions import convert_rows_to_poses
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.messages.fields import get_pose_row, get_stamp_ns
from cunls_ros.sensors.sequence import Floats

# About three sigmas of the default extrinsic prior. The jitter of a stationary joint is smaller.
_MAX_TRANSLATION_M, _MAX_ROTATION_RAD = 5e-3, 5e-3
_MAX_UNVERIFIED_NS = 500_000_000
_WORLD_FRAMES = ("world", "earth", "map", "odom")

type Row = tuple[float, ...]


class MissingTransformError(ValueError):
    """TF does not connect two frames, or not yet."""


class MovingTransformError(ValueError):
    """Two frames move relative to each other."""


@dataclass
class _Link:
    parent: str
    first_row: Row
    latest_row: Row
    stamp_ns: int | None = None  # of `latest_row`; None for a link from /tf_static
    sample_count: int = 1
    is_moving: bool = False


@dataclass
class _Pair:
    """The transform between two frames, at the stamps that all its /tf links share."""

    reference: Floats | None = None
    verified_ns: int | None = None
    has_changed: bool = False


def _is_same_pose(first: Floats, second: Floats) -> bool:
    rotation_rad = np.linalg.norm(first[:3, :3] - second[:3, :3]) / 2**0.5
    return bool(np.linalg.norm(first[:3, 3] - second[:3, 3]) < _MAX_TRANSLATION_M and rotation_rad < _MAX_ROTATION_RAD)


class TransformTree:
    """The links of /tf_static, and those of /tf once they have `min_sample_count` samples.

    Two frames are rigidly attached if no link between them moves, or if the motions cancel, as they do for two
    sensors whose poses in the world are published with one stamp.
    """

    def __init__(self, min_sample_count: int = 1) -> None:
        self._min_sample_count = min_sample_count
        self._links: dict[str, _Link] = {}
        self._pairs: dict[tuple[str, str], _Pair] = {}

    @property
    def uses_dynamic_links(self) -> bool:
        """Whether a monitored pair of frames depends on /tf."""
        return any(self._get_dynamic_links(*frames) for frames in self._pairs)

    def add_static(self, message: Any) -> None:
        """Takes a TFMessage from /tf_static."""
        for stamped in message.transforms:
            row = get_pose_row(stamped.transform.translation, stamped.transform.rotation)
            self._links[stamped.child_frame_id.lstrip("/")] = _Link(stamped.header.frame_id.lstrip("/"), row, row)

    def add_dynamic(self, message: Any, ignored_parent: str | None = None) -> bool:
        """Takes a TFMessage from /tf, and returns whether a lookup may now give another result."""
        state, updated_frames = self._get_state(), set()
        for stamped in message.transforms:
            child, parent = stamped.child_frame_id.lstrip("/"), stamped.header.frame_id.lstrip("/")
            if parent == ignored_parent:
                continue
            row = get_pose_row(stamped.transform.translation, stamped.transform.rotation)
            link = self._links.setdefault(child, _Link(parent, row, row, get_stamp_ns(stamped), sample_count=0))
            if link.stamp_ns is None or link.parent != parent:
                continue
            if not link.is_moving and row != link.latest_row:
                with suppress(ValueError):  # an invalid link fails only the lookups that use it
                    link.is_moving = not _is_same_pose(*convert_rows_to_poses([link.first_row, row]))
            link.latest_row, link.stamp_ns, link.sample_count = row, get_stamp_ns(stamped), link.sample_count + 1
            updated_frames.add(child)
        for frames in self._pairs:
            if not updated_frames.isdisjoint(self._get_dynamic_links(*frames)):
                self._verify_pair(*frames)
        return self._get_state() != state

    def monitor_pair(self, target: str, source: str) -> None:
        """Checks from now on that the two frames stay rigidly attached."""
        if (target, source) not in self._pairs:
            self._pairs[target, source] = _Pair()
            self._verify_pair(target, source)

    def is_connected(self, target: str, source: str) -> bool:
        return self._find_branches(target, source) is not None

    def lookup_transform(self, target: str, source: str) -> Floats:
        """target_T_source, which is monitored from now on. Uses only the links between the two frames."""
        self.monitor_pair(target, source)
        if not self.is_connected(target, source):
            raise MissingTransformError(f"TF has no transform between {target!r} and {source!r}")
        if not (moving_links := self._get_moving_links(target, source)):
            return self._compose_links(target, source, use_latest=False)
        if (reference := self._pairs[target, source].reference) is None or not self._is_rigid(target, source):
            links = ", ".join(f"{link.parent} -> {child}" for child, link in moving_links.items())
            raise MovingTransformError(
                f"{target!r} and {source!r} must be rigidly attached, but /tf has moving links between them: {links}; "
                "publish their constant transform on /tf_static"
            )
        return reference

    def find_root(self, frame: str, upper_bound: str = "", sibling: str | None = None) -> str:
        """The root of the frame's static tree, or the child of `upper_bound` that is an ancestor of `frame`.

        Links from /tf count only between `frame` and `sibling`, and only if they attach both to the robot.
        """
        frames, sibling = self._get_ancestors(frame), frame if sibling is None else sibling
        rigid_links = {} if self._get_moving_links(frame, sibling) else self._get_dynamic_links(frame, sibling)
        for child in frames[:-1]:
            link = self._links[child]
            is_rigid = link.stamp_ns is None or (child in rigid_links and link.parent not in _WORLD_FRAMES)
            if link.parent == upper_bound or not is_rigid:
                return child
        return frames[-1]

    def get_parent(self, frame: str) -> str | None:
        return next(iter(self._get_ancestors(frame)[1:]), None)

    def _is_available(self, link: _Link) -> bool:
        return link.stamp_ns is None or link.sample_count >= self._min_sample_count

    def _get_ancestors(self, frame: str) -> list[str]:
        frames = [frame.lstrip("/")]
        while (link := self._links.get(frames[-1])) and self._is_available(link) and link.parent not in frames:
            frames.append(link.parent)
        return frames

    def _find_branches(self, target: str, source: str) -> tuple[list[str], list[str]] | None:
        """The frames from each of the two up to their common ancestor, which is excluded."""
        targets, sources = self._get_ancestors(target), self._get_ancestors(source)
        common = next((frame for frame in targets if frame in sources), None)
        return None if common is None else (targets[: targets.index(common)], sources[: sources.index(common)])

    def _get_dynamic_links(self, target: str, source: str) -> dict[str, _Link]:
        frames = (frame for branch in self._find_branches(target, source) or () for frame in branch)
        return {frame: self._links[frame] for frame in frames if self._links[frame].stamp_ns is not None}

    def _get_moving_links(self, target: str, source: str) -> dict[str, _Link]:
        return {frame: link for frame, link in self._get_dynamic_links(target, source).items() if link.is_moving}

    def _get_state(self) -> list[tuple[bool, bool, bool]]:
        return [
            (self.is_connected(*frames), bool(self._get_moving_links(*frames)), self._is_rigid(*frames))
            for frames in self._pairs
        ]

    def _is_rigid(self, target: str, source: str) -> bool:
        pair, links = self._pairs[target, source], self._get_moving_links(target, source).values()
        if not links:
            return True
        if pair.verified_ns is None or pair.has_changed:
            return False
        return max(link.stamp_ns or 0 for link in links) - pair.verified_ns <= _MAX_UNVERIFIED_NS

    def _verify_pair(self, target: str, source: str) -> None:
        pair = self._pairs[target, source]
        stamps_ns = {link.stamp_ns for link in self._get_dynamic_links(target, source).values()}
        if len(stamps_ns) == 1 and not pair.has_changed:
            with suppress(ValueError):  # a lookup reports the invalid link
                pose = self._compose_links(target, source, use_latest=True)
                pair.reference = pose if pair.reference is None else pair.reference
                pair.verified_ns, pair.has_changed = stamps_ns.pop(), not _is_same_pose(pair.reference, pose)

    def _compose_links(self, target: str, source: str, use_latest: bool) -> Floats:
        common_T_ends = []
        for branch in self._find_branches(target, source) or ():
            common_T_end = np.eye(4)
            for frame in branch:
                link = self._links[frame]
                with add_error_context(f"the transform of {frame!r}"):
                    common_T_end = (
                        convert_rows_to_poses(link.latest_row if use_latest else link.first_row) @ common_T_end
                    )
            common_T_ends.append(common_T_end)
        return np.asarray(np.linalg.solve(*common_T_ends), np.float64)
