"""A tracker that drops the tracks that the odometry repeatedly rejects."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros.frontend.tracker import Image, Tracker
from cunls_ros.sensors.measurements import Matches

LAG_FRAMES = 4  # a frame's inlier mask is applied this many frames later, so the tracker may run ahead of the odometry
_MAX_REJECTIONS = 8  # in consecutive frames; a track that reaches this count is dropped
_MAX_PENDING_FRAMES = 32  # a mask for an older frame is ignored


@dataclass(slots=True)
class _PendingFrame:
    stamp_ns: int
    ids: NDArray[Any]
    inliers: NDArray[np.bool_] | None = None


class CullingTracker(Tracker):
    """The lag is fixed, so the tracks do not depend on how early a mask arrives. A late mask is still applied."""

    def reset(self) -> None:
        super().reset()
        self._pending_frames: deque[_PendingFrame] = deque(maxlen=_MAX_PENDING_FRAMES)
        self._rejection_counts: dict[int, int] = {}

    def feed_back(self, stamp_ns: int, ids: ArrayLike, inliers: ArrayLike) -> None:
        """Stores a frame's inlier mask, from any thread. It is ignored unless `ids` are those of that frame."""
        mask = np.asarray(inliers, bool)
        for frame in self._pending_frames.copy():
            if frame.stamp_ns == stamp_ns and mask.shape == frame.ids.shape and np.array_equal(frame.ids, ids):
                frame.inliers = mask

    def track(
        self, stamp_ns: int, left: Image, right: Image | None = None, depth: NDArray[np.floating[Any]] | None = None
    ) -> Matches:
        for frame in list(self._pending_frames)[: 1 - LAG_FRAMES]:
            if frame.inliers is not None:
                self._apply_mask(frame.ids, frame.inliers)
                while self._pending_frames.popleft() is not frame:
                    pass
        matches = super().track(stamp_ns, left, right, depth)
        self._pending_frames.append(_PendingFrame(matches.stamp_ns, matches.ids))
        return matches

    def _apply_mask(self, ids: NDArray[Any], inliers: NDArray[np.bool_]) -> None:
        rejected_ids = ids[~inliers].tolist()
        if len(ids) - len(rejected_ids) < self.config.min_inliers:
            return  # without a consensus, a rejection is no evidence against a track
        self._rejection_counts = {track_id: self._rejection_counts.get(track_id, 0) + 1 for track_id in rejected_ids}
        self.drop([track_id for track_id, count in self._rejection_counts.items() if count == _MAX_REJECTIONS])
