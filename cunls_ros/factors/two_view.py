"""Matches between two images."""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.factors.base import Ambiguity, ClosedForm, factor
from cunls_ros.geometry import SL3, Array, UnitSE3, make_homogeneous, skew
from cunls_ros.geometry.essential import compute_parallax, compute_planar_alternative, select_by_cheirality
from cunls_ros.geometry.five_point import solve_five_point
from cunls_ros.geometry.homography import solve_homography
from cunls_ros.geometry.matrices import compute_orthogonal_axes


def _solve_homography_sample(*rows: tuple[Array, Array]) -> list[Array]:
    return [solve_homography(*map(np.array, zip(*rows, strict=True)))]


@factor(SL3, shapes=((2,), (2,)), closed_form=ClosedForm(4, _solve_homography_sample), is_match=True)
def Homography(target_H_source: Array, source: Array, target: Array) -> Array:
    """The transfer error in the target image."""
    mapped = target_H_source @ np.array([*source, 1.0])
    return mapped[:2] / mapped[2] - target


def _get_rays(first: Array, second: Array, intrinsics: Array = ((1, 1, 0, 0),) * 2, *_: Any) -> list[Array]:
    return [
        np.array([(u - cx) / fx, (v - cy) / fy, 1.0])
        for (u, v), (fx, fy, cx, cy) in zip((first, second), intrinsics, strict=True)
    ]


def _solve_relative_pose(*rows: tuple[Array, ...]) -> list[Array]:
    return solve_five_point(*np.array([_get_rays(*row) for row in rows]).swapaxes(0, 1))


def _resolve_relative_pose(second_T_first: Array, *rows: tuple[Array, ...]) -> list[Array]:
    first, second = np.array([_get_rays(*row) for row in rows]).swapaxes(0, 1)
    pose = select_by_cheirality(second_T_first, first, second)
    # Under a pure rotation, any translation fits.
    perpendicular = make_homogeneous(pose[:3, :3], compute_orthogonal_axes(pose[:3, 3])[0])
    return [pose, compute_planar_alternative(pose, first, second), perpendicular]


def _compute_sampson_distance(second_T_first: Array, first: Array, second: Array, focal_lengths: Array = 1.0) -> Any:
    essential = skew(second_T_first[:3, 3]) @ second_T_first[:3, :3]
    line = essential @ first
    return second @ line / math.norm(np.array([*(second @ essential)[:2], *line[:2]]) / focal_lengths)


_relative_pose_factor = factor(
    UnitSE3,
    shapes=((2,), (2,), (2, 4), (1,)),
    closed_form=ClosedForm(5, _solve_relative_pose, is_default=True),
    ambiguity=Ambiguity(16, _resolve_relative_pose, is_strict=True),
    is_match=True,
)


@_relative_pose_factor
def Epipolar(second_T_first: Array, first: Array, second: Array) -> Array:
    """Sampson's distance for normalized coordinates."""
    return [_compute_sampson_distance(second_T_first, *_get_rays(first, second))]


@_relative_pose_factor
def RelativePose(second_T_first: Array, first: Array, second: Array, intrinsics: Array, tolerance: Array) -> Array:
    """Sampson's distance in pixels, given each camera's (fx, fy, cx, cy).

    A match is an outlier if its point is behind the cameras by more than `tolerance`, a parallax in radians.
    """
    first, second = _get_rays(first, second, intrinsics)
    distance = _compute_sampson_distance(second_T_first, first, second, intrinsics[:, :2].ravel())
    parallax, squared_scale = compute_parallax(second_T_first, first, second)
    return [math.where((parallax < 0) & (parallax**2 > tolerance[0] ** 2 * squared_scale), math.nan, distance)]
