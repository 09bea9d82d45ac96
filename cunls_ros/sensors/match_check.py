"""Checks the stereo matches or the depths against the calibration."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig

type Floats = NDArray[np.float64]

_MIN_MATCH_COUNT, _MAX_MATCH_COUNT, _WINDOW_FRAMES = 10, 60, 7
_MIN_DEPTH_FRACTION, _MAX_EPIPOLAR_ERROR_PX, _DEPTH_RANGE_M = 0.1, 3.0, (0.03, 300.0)
_SWAP_FIX = "swap the left and right topics, or correct the baseline's sign"


def triangulate_matches(rig: Rig, matches: Matches, rows: NDArray[np.intp]) -> tuple[Floats, Floats, Floats]:
    """For `rows`: the left rays at unit depth, the signed inverse depths, and the epipolar errors in pixels."""
    missing = np.full(len(rows), np.nan)
    with np.errstate(all="ignore"):
        rays = np.c_[rig.left.normalize(matches.pixels[rows]), np.ones(len(rows))]
        depths = missing if matches.depths is None else matches.depths[rows]
        measured = np.where((depths > 0) & (depths < np.inf), 1 / depths, np.nan)
        if rig.right is None or matches.right_pixels is None:
            return rays, measured, missing
        right_T_left, observations = rig.right_T_left, rig.right.normalize(matches.right_pixels[rows])
        rotated, translation = rays @ right_T_left[:3, :3].T, right_T_left[:3, 3]
        # The right camera observes rotated + inverse_depth * translation, so inverse_depth * direction = disparity.
        direction = translation[:2] - observations * translation[2]
        disparity = observations * rotated[:, 2:] - rotated[:, :2]
        inverse_depths = (direction * disparity).sum(axis=1) / (direction * direction).sum(axis=1)
        residuals = disparity - inverse_depths[:, None] * direction
        errors_px = rig.right.fx * rig.right.paraxial_scale * np.hypot(*residuals.T)
        return rays, np.where(np.isfinite(inverse_depths), inverse_depths, measured), errors_px


def _compute_finite_median(values: Floats) -> float:
    finite = np.sort(values[np.isfinite(values)])
    return float(finite[len(finite) // 2]) if len(finite) else np.nan


class MatchCheck:
    """Uses medians over the matches and then over recent frames, so outliers cause no false alarm."""

    def __init__(self, rig: Rig) -> None:
        self.fault: str | None = None
        self.depth_fraction = self.inverse_depth = self.epipolar_error_px = np.nan
        self._rig = rig
        self._window: deque[tuple[float, ...]] = deque(maxlen=_WINDOW_FRAMES)
        self._faultless_frame_count = 0

    def add_frame(self, matches: Matches) -> None:
        self._faultless_frame_count += 1
        # After two windows without a fault, only every fourth frame is checked.
        is_skipped = self._faultless_frame_count > 2 * _WINDOW_FRAMES and self._faultless_frame_count % 4
        if len(matches.ids) < _MIN_MATCH_COUNT or is_skipped:
            return
        rows = np.arange(0, len(matches.ids), -(-len(matches.ids) // _MAX_MATCH_COUNT))
        _, inverse_depths, errors_px = triangulate_matches(self._rig, matches, rows)
        depth_fraction = float(np.isfinite(inverse_depths).mean())
        self._window.append((depth_fraction, *map(_compute_finite_median, (inverse_depths, errors_px))))
        medians = map(_compute_finite_median, np.array(self._window).T)
        self.depth_fraction, self.inverse_depth, self.epipolar_error_px = medians
        self.fault = self._classify_fault() if len(self._window) > 1 else None
        if self.fault:
            self._faultless_frame_count = 0

    def _classify_fault(self) -> str | None:
        rig, has_few_depths = self._rig, self.depth_fraction < _MIN_DEPTH_FRACTION
        if np.isfinite(self.epipolar_error_px) or (rig.right and has_few_depths):
            focal_px = rig.left.fx * rig.left.paraxial_scale
            if self.inverse_depth * focal_px * np.linalg.norm(rig.right_T_left[:3, 3]) < -1:
                return f"stereo matches lie behind the cameras, so the cameras are swapped: {_SWAP_FIX}"
            if has_few_depths:
                return (
                    f"{self.depth_fraction:.0%} of the features are found in the right image: if the cameras are "
                    f"swapped, {_SWAP_FIX}; otherwise check that they are synchronized and calibrated"
                )
            if self.epipolar_error_px > _MAX_EPIPOLAR_ERROR_PX:
                return (
                    f"stereo matches miss their epipolar lines by {self.epipolar_error_px:.1f} px: recalibrate the "
                    "pair, and check that rectified images are not given a raw calibration, or the reverse"
                )
        elif has_few_depths:
            return f"{self.depth_fraction:.0%} of the features have a depth: check the depth topic and its stamps"
        elif not _DEPTH_RANGE_M[0] < (depth_m := 1 / self.inverse_depth) < _DEPTH_RANGE_M[1]:
            return f"the median depth is {depth_m:.4g} m: check its units, 16UC1 in millimeters or 32FC1 in meters"
        return None
