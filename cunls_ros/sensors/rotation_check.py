"""Compares the gyro with the camera's rotation, and finds the simplest cause of a disagreement.

The camera's rotation comes from OpenCV, so the check does not depend on the estimator, which a wrong IMU disturbs.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cunls_ros.sensors.match_check import Floats, triangulate_matches
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig

GYRO_IN_DEGREES_MESSAGE = "the gyro is in degrees per second: multiply by pi / 180 to get rad/s"

_MIN_SPAN_NS, _MAX_SPAN_NS = 90_000_000, 500_000_000  # of one measurement of the camera's rotation
_MIN_POINT_COUNT, _MAX_POINT_COUNT, _MAX_DEPTH_M, _INLIER_THRESHOLD_PX = 15, 60, 100, 2.0
_MIN_ROTATION_COUNT, _MAX_ROTATION_COUNT, _GYRO_HISTORY_NS = 12, 80, 20_000_000_000
_OFFSETS_S = np.linspace(-0.3, 0.3, 61)
_MAX_ESTIMATED_OFFSET_S = 0.055  # the odometry estimates a smaller time offset itself
_MIN_EXCITATION, _NOISE_FLOOR = 0.04, 0.01  # rad/s
_FINAL_CONFIDENCE = 30  # the check stops at this score
_MAX_CAUSE_ERROR = 0.2  # relative difference in the rates up to which a known cause explains a rotation
_BODY_R_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # REP-103


@dataclass(frozen=True)
class RateFit:
    """gyro(t + offset_s) = scale * rotation @ camera(t) + bias, with the median residual in the camera's rad/s."""

    residual: float
    offset_s: float
    scale: float
    rotation: Floats


def _fit_rates(
    camera_rates: Floats, gyro_rates: Floats, offsets_s: Floats, *, fit_rotation: bool = False, fit_scale: bool = False
) -> RateFit:
    """The best fit over `offsets_s`, by iteratively reweighted least squares. `gyro_rates` has a row for each."""
    weights = np.ones((*gyro_rates.shape[:2], 1))
    rotations, scales = np.tile(np.eye(3), (len(gyro_rates), 1, 1)), np.ones((len(gyro_rates), 1, 1))
    for _ in range(3):
        weights /= weights.sum(axis=1, keepdims=True)
        camera, gyro = (rates - (weights * rates).sum(axis=1, keepdims=True) for rates in (camera_rates, gyro_rates))
        if fit_scale:
            gyro_variance, camera_variance = (
                (weights * rates**2).sum(axis=(1, 2), keepdims=True) for rates in (gyro, camera)
            )
            scales = np.sqrt((gyro_variance + 1e-18) / (camera_variance + 1e-18))
        if fit_rotation:  # a mirrored axis is a common mistake too, so reflections are allowed
            cross_covariances = (weights * gyro).swapaxes(1, 2) @ camera
            # The regularization selects the smallest rotation where the motion does not determine it.
            U, _, Vt = np.linalg.svd(cross_covariances + 1e-3 * np.abs(cross_covariances).max() * np.eye(3))
            rotations = U @ Vt
        errors = np.linalg.norm(gyro / scales - camera @ rotations.swapaxes(1, 2), axis=2, keepdims=True)
        residuals = np.sort(errors, axis=1)[:, len(camera_rates) // 2, None]
        weights = 1 / (1 + (errors / (2 * residuals + 1e-6)) ** 2)
    best = int(residuals.argmin())
    return RateFit(residuals[best].item(), float(offsets_s[best]), scales[best].item(), rotations[best])


def _compute_angle_deg(rotation: Floats) -> float:
    return float(np.degrees(np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1))))


def _describe_extrinsic_fault(rotation: Floats, body_R_left: Floats, rates: Floats) -> str:
    """Compares known causes with `rotation` by their effect on `rates`, which seldom excite all three axes."""

    def compute_error(candidate: Floats) -> float:
        return float(np.linalg.norm(rates @ (candidate - rotation).T) / np.linalg.norm(rates))

    optical_fix = "a body frame (x forward) is given for the camera; give its optical frame (z forward)"
    causes = [
        ("it looks inverted; give the camera's pose in the IMU's frame", body_R_left.T @ body_R_left.T),
        (optical_fix, body_R_left @ _BODY_R_OPTICAL @ body_R_left.T),
        *(("", np.diag(signs)) for signs in ((-1.0, 1, 1), (1.0, -1, 1), (1.0, 1, -1))),
    ]
    fix, cause_rotation = min(causes, key=lambda cause: compute_error(cause[1]))
    if compute_error(cause_rotation) < _MAX_CAUSE_ERROR:
        rotation = cause_rotation
    elif _compute_angle_deg(body_R_left) < 1:
        fix = "it is the identity; calibrate it"
    else:
        fix = "correct TF or the calibration"
    if np.linalg.det(rotation) < 0:
        return "the gyro's axes mirror the camera's: an axis has the wrong sign, or the extrinsic is wrong; check both"
    angle_deg = _compute_angle_deg(rotation)
    return f"gyro and camera rotation show that the camera-IMU extrinsic is {angle_deg:.0f} degrees off: {fix}"


class RotationCheck:
    """Stops once motion about several axes has confirmed the calibration. `confirming_fit` is the last such fit."""

    def __init__(self, rig: Rig) -> None:
        self.fault: str | None = None
        self.confirming_fit: RateFit | None = None
        self._rig, self._confidence, self._new_rotation_count = rig, 0, 0
        self._reference: tuple[int, NDArray[np.int64], Floats] | None = None  # a frame's stamp, ids and points
        # The camera's rotations: the start stamp, the end stamp, and the rotation vector in the body frame.
        self._rotations: deque[tuple[int, int, Floats]] = deque(maxlen=_MAX_ROTATION_COUNT)
        self._stamps_ns, self._gyro = np.empty(0, np.int64), np.empty((0, 3))

    def add_gyro(self, stamps_ns: NDArray[np.int64], gyro: Floats) -> None:
        if self._confidence >= _FINAL_CONFIDENCE or not len(stamps_ns):
            return
        merged_ns, order = np.unique(np.r_[self._stamps_ns, stamps_ns], return_index=True)
        is_recent = np.abs(merged_ns - stamps_ns[len(stamps_ns) // 2]) < _GYRO_HISTORY_NS
        self._stamps_ns, self._gyro = merged_ns[is_recent], np.r_[self._gyro, gyro][order[is_recent]]
        if self._new_rotation_count >= 5:
            self._new_rotation_count = 0
            self._update_fault()

    def add_frame(self, matches: Matches) -> None:
        span_ns = matches.stamp_ns - self._reference[0] if self._reference else -1
        if self._confidence >= _FINAL_CONFIDENCE or 0 <= span_ns < _MIN_SPAN_NS:
            return
        rows = np.arange(0, len(matches.ids), max(len(matches.ids) // (4 * _MAX_POINT_COUNT), 1))
        rays, inverse_depths, _ = triangulate_matches(self._rig, matches, rows)
        if self._reference and 0 < span_ns <= _MAX_SPAN_NS:
            begin_ns, ids, points = self._reference
            has_ray = np.isfinite(rays).all(axis=1)
            _, point_rows, ray_rows = np.intersect1d(ids, matches.ids[rows][has_ray], return_indices=True)
            stride = max(len(ray_rows) // _MAX_POINT_COUNT, 1)
            rotation = self._estimate_rotation(points[point_rows[::stride]], rays[has_ray][ray_rows[::stride], :2])
            if rotation is not None:
                self._rotations.append((begin_ns, matches.stamp_ns, self._rig.body_T_left[:3, :3] @ rotation))
                self._new_rotation_count += 1
        points = rays / np.maximum(np.abs(inverse_depths), 1 / _MAX_DEPTH_M)[:, None]
        is_finite = np.isfinite(points).all(axis=1)
        self._reference = matches.stamp_ns, matches.ids[rows][is_finite].astype(np.int64), points[is_finite]

    def _estimate_rotation(self, points: Floats, observations: Floats) -> Floats | None:
        """The rotation vector from the camera frame of `points` to the camera frame of `observations`."""
        import cv2

        if len(points) < _MIN_POINT_COUNT:
            return None
        K, distortion = np.eye(3), np.zeros(4)
        threshold = _INLIER_THRESHOLD_PX / (self._rig.left.fx * self._rig.left.paraxial_scale)
        try:
            success, rotation, translation, inliers = cv2.solvePnPRansac(
                points,
                observations,
                K,
                distortion,
                iterationsCount=40,
                reprojectionError=threshold,
                flags=cv2.SOLVEPNP_AP3P,
            )
            if not success or len(inliers) < max(_MIN_POINT_COUNT, 0.4 * len(points)):
                return None
            rows = np.asarray(inliers, np.intp).ravel()
            rotation, _ = cv2.solvePnPRefineLM(points[rows], observations[rows], K, distortion, rotation, translation)
        except cv2.error:  # degenerate points
            return None
        return -np.asarray(rotation, np.float64).ravel() if np.isfinite(rotation).all() else None

    def _compute_rates(self) -> tuple[Floats, Floats]:
        """The camera's mean rates, and the gyro's at each offset, for the spans that the gyro covers without a gap."""
        times_s = (self._stamps_ns - self._stamps_ns[0]) * 1e-9
        spans_ns = np.array([entry[:2] for entry in self._rotations])
        spans_s = (spans_ns - self._stamps_ns[0]) * 1e-9 + self._rig.time_offset_s
        first, last = times_s.searchsorted(spans_s + _OFFSETS_S[[0, -1]]).T
        gap_counts = np.r_[0, np.cumsum(np.diff(times_s) > 0.05), -1]
        is_covered = (first > 0) & (gap_counts[first - 1] == gap_counts[last])
        increments = np.diff(times_s)[:, None] * (self._gyro[1:] + self._gyro[:-1]) / 2
        angles = np.r_[np.zeros((1, 3)), np.cumsum(increments, axis=0)]
        bounds_s = spans_s[is_covered] + _OFFSETS_S[:, None, None]
        bound_angles = np.stack([np.interp(bounds_s, times_s, axis_angles) for axis_angles in angles.T], -1)
        durations_s, rotations = np.diff(spans_s[is_covered]), np.array([entry[2] for entry in self._rotations])
        return rotations[is_covered] / durations_s, (bound_angles[:, :, 1] - bound_angles[:, :, 0]) / durations_s

    def _update_fault(self) -> None:
        camera_rates, gyro_rates = self._compute_rates()
        if (count := len(camera_rates)) < _MIN_ROTATION_COUNT:
            return
        centered_rates = camera_rates - np.median(camera_rates, axis=0)
        if (excitation := float(np.median(np.linalg.norm(centered_rates, axis=1)))) < _MIN_EXCITATION:
            return
        is_small = np.abs(_OFFSETS_S) < _MAX_ESTIMATED_OFFSET_S / 2
        fit_small_offsets = partial(_fit_rates, camera_rates, gyro_rates[is_small], _OFFSETS_S[is_small])
        fit_all_offsets = partial(_fit_rates, camera_rates, gyro_rates, _OFFSETS_S)
        nominal_fit, full_fit = fit_small_offsets(), fit_all_offsets(fit_rotation=True, fit_scale=True)
        # Over a short, smooth motion, a combination of causes can fit as well as the true one: prefer a single cause.
        single_fits = fit_all_offsets(), fit_small_offsets(fit_scale=True), fit_small_offsets(fit_rotation=True)
        best_fit = min(single_fits, key=lambda fit: fit.residual)
        best_fit = best_fit if best_fit.residual < 2 * full_fit.residual + _NOISE_FLOOR else full_fit
        if best_fit.residual > 0.3 * excitation:
            if count >= _MAX_ROTATION_COUNT // 2 and excitation > 3 * _MIN_EXCITATION and self._confidence < 10:
                self.fault = (
                    "gyro and camera rotation agree under no extrinsic, scale or offset within 0.3 s: check that both "
                    "are stamped from one clock and fixed to one body"
                )
            return
        fault = self._describe_fault(best_fit, centered_rates)
        if fault and nominal_fit.residual > (1.2 + 8 / count) * best_fit.residual:
            self.fault = fault
        elif not (self.fault and fault):
            self.fault, self.confirming_fit = None, nominal_fit
            second_axis_excitation = np.linalg.svd(centered_rates, compute_uv=False)[1] / np.sqrt(count)
            self._confidence += 10 if second_axis_excitation > _MIN_EXCITATION and count > 30 else 1

    def _describe_fault(self, fit: RateFit, rates: Floats) -> str | None:
        if 40 < fit.scale < 80:
            return GYRO_IN_DEGREES_MESSAGE
        if not 0.8 < fit.scale < 1.25:
            return f"the gyro reads {fit.scale:.3g} times the camera's rotation: check its range and the focal length"
        if _compute_angle_deg(fit.rotation) > 10:
            return _describe_extrinsic_fault(fit.rotation, self._rig.body_T_left[:3, :3], rates)
        if abs(fit.offset_s) > _MAX_ESTIMATED_OFFSET_S:
            return (
                f"gyro and camera rotation show a time offset of {fit.offset_s + self._rig.time_offset_s:+.2f} s "
                "(t_imu = t_camera + offset): correct the stamps, or give it as timeshift_cam_imu in a Kalibr file"
            )
        return None
