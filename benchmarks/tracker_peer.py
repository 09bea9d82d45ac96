"""OpenCV's corners and pyramidal Lucas-Kanade, initialized from the gyro, with a forward-backward check."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros.config import Config
from cunls_ros.sensors.imu_buffer import ImuBuffer
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig

type Image = NDArray[np.uint8]
type Pixels = NDArray[np.float32]

_MAX_BACKWARD_ERROR_PX, _MAX_EPIPOLAR_ERROR_PX, _BORDER_PX, _MAX_DEPTH_RANGE_RATIO = 0.5, 1.5, 4, 0.05


def _track_pixels(source: Image, target: Image, pixels: Pixels, initial: NDArray[Any]) -> Pixels:
    """The pixels' positions in `target`, or NaN where the forward-backward check fails."""
    if not len(pixels):
        return pixels.copy()
    initial = np.where(np.isfinite(initial), initial, pixels).astype(np.float32)
    options: dict[str, Any] = {
        "winSize": (15, 15),
        "maxLevel": 3,
        "flags": cv2.OPTFLOW_USE_INITIAL_FLOW,
        "minEigThreshold": 1e-5,
    }
    tracked, forward, _ = cv2.calcOpticalFlowPyrLK(source, target, pixels, initial.copy(), **options)
    returned, backward, _ = cv2.calcOpticalFlowPyrLK(target, source, tracked, tracked + pixels - initial, **options)
    is_valid = (forward & backward).ravel().astype(bool) & (np.hypot(*(returned - pixels).T) < _MAX_BACKWARD_ERROR_PX)
    is_valid &= ((tracked >= _BORDER_PX) & (tracked < np.subtract(target.shape[::-1], _BORDER_PX + 1))).all(axis=1)
    return np.where(is_valid[:, None], tracked, np.nan).astype(np.float32)


def _make_rays(normalized: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.column_stack([normalized, np.ones(len(normalized))])


class OpenCvTracker:
    """Has the interface of `cunls_ros.Tracker`."""

    def __init__(self, rig: Rig, config: Config | None = None, device: str = "auto") -> None:
        self.rig, self.config, self.device = rig, config or Config(), "cpu"
        self._imu = ImuBuffer()
        self._previous: tuple[int, Image] | None = None
        self._ids, self._next_id = np.empty(0, np.int64), 0
        self._pixels = np.empty((0, 2), np.float32)

    def add_imu(self, stamp_ns: ArrayLike, gyro: ArrayLike, accel: ArrayLike) -> None:
        """One sample, or arrays of them."""
        self._imu.add(stamp_ns, gyro, accel)

    def track(
        self, stamp_ns: int, left: Image, right: Image | None = None, depth: NDArray[np.float32] | None = None
    ) -> Matches:
        """Takes gray images, and depth in meters registered to the left one."""
        for name, image, camera in (
            ("left", left, self.rig.left),
            ("right", right, self.rig.right),
            ("depth", depth, self.rig.left),
        ):
            if image is not None and camera is not None and image.shape != (camera.height, camera.width):
                raise ValueError(
                    f"the {name} image has shape {image.shape}, its calibration {(camera.height, camera.width)}"
                )
        if self._previous is not None:
            predicted = self._predict_pixels(self._previous[0], stamp_ns)
            tracked = _track_pixels(self._previous[1], left, self._pixels, predicted)
            is_tracked = np.isfinite(tracked[:, 0])
            self._ids, self._pixels = self._ids[is_tracked], tracked[is_tracked]
        self._previous = stamp_ns, left
        self._imu.discard_before(stamp_ns)
        self._detect_features(left)
        right_pixels = None if right is None else self._match_stereo(left, right)
        return Matches(
            stamp_ns, self._ids, self._pixels, right_pixels, None if depth is None else self._sample_depth(depth)
        )

    def _predict_pixels(self, begin_ns: int, end_ns: int) -> NDArray[np.float64]:
        """Predicts the tracks' pixels from the gyro's rotation."""
        steps = self._imu.get_intervals(begin_ns, end_ns)
        previous_R_current = cv2.Rodrigues(steps[:, 0] @ steps[:, 1:4] @ self.rig.body_T_left[:3, :3])[0]
        return self.rig.left.project(_make_rays(self.rig.left.normalize(self._pixels)) @ previous_R_current)

    def _detect_features(self, image: Image) -> None:
        if (missing_count := self.config.max_features - len(self._ids)) <= 0:
            return
        mask = np.zeros_like(image)
        mask[2 * _BORDER_PX : -2 * _BORDER_PX, 2 * _BORDER_PX : -2 * _BORDER_PX] = 1
        for u, v in self._pixels.round().astype(int).tolist():
            cv2.circle(mask, (u, v), self.config.feature_spacing_px, 0, -1)
        corners = cv2.goodFeaturesToTrack(
            image, missing_count, 0.005, self.config.feature_spacing_px, mask=mask, blockSize=5
        )
        if corners is not None:
            self._pixels = np.concatenate([self._pixels, corners.reshape(-1, 2)], dtype=np.float32)
            self._ids = np.concatenate([self._ids, (self._next_id + np.arange(len(corners))) % 2**32])
            self._next_id += len(corners)

    def _match_stereo(self, left: Image, right: Image) -> Pixels | None:
        if self.rig.right is None:
            return None
        right_T_left = self.rig.right_T_left
        rays = _make_rays(self.rig.left.normalize(self._pixels)) @ right_T_left[:3, :3].T
        gain = np.float32(left.mean() / max(right.mean(), 1))
        tracked = _track_pixels(
            left, (right * gain).clip(0, 255).astype(np.uint8), self._pixels, self.rig.right.project(rays)
        )
        lines = np.cross(right_T_left[:3, 3], rays)
        distance = np.abs((lines * _make_rays(self.rig.right.normalize(tracked))).sum(axis=1)) / np.hypot(*lines.T[:2])
        tracked[~(distance * self.rig.right.fx < _MAX_EPIPOLAR_ERROR_PX)] = np.nan
        return tracked

    def _sample_depth(self, depth: NDArray[np.float32]) -> NDArray[np.float32]:
        """Bilinear depth; NaN at a depth discontinuity."""
        u, v = self._pixels.astype(int).T
        du, dv = (self._pixels % 1).T
        corners = np.stack([depth[v, u], depth[v, u + 1], depth[v + 1, u], depth[v + 1, u + 1]])
        corners[~(np.isfinite(corners) & (corners > 0))] = np.nan
        value = (corners * [(1 - du) * (1 - dv), du * (1 - dv), (1 - du) * dv, du * dv]).sum(axis=0)
        return np.where(np.ptp(corners, axis=0) < _MAX_DEPTH_RANGE_RATIO * value, value, np.nan).astype(np.float32)
