"""Distances from source points, transformed by target_T_source, to points, lines or planes of a target."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.factors.base import ClosedForm, Factor, GenericBatch
from cunls_ros.geometry import SE3, Array, Manifold, transform
from cunls_ros.geometry.matrices import compute_orthogonal_axes
from cunls_ros.geometry.poses import Rigid
from cunls_ros.geometry.rigid_alignment import align_triangles
from cunls_ros.geometry.rotations import Rotations


def _compute_offset(target_T_source: Array, source: Array, target: Array) -> Array:
    is_rotation = len(target_T_source) == len(source)
    return (target_T_source @ source if is_rotation else transform(target_T_source, source)) - target


def _point_to_point(target_T_source: Array, source: Array, target: Array) -> Array:
    return _compute_offset(target_T_source, source, target)


def _point_to_line(target_T_source: Array, source: Array, target: Array, directions: Array) -> Array:
    offset, unit = _compute_offset(target_T_source, source, target), directions / math.norm(directions)
    return compute_orthogonal_axes(unit) @ offset if len(unit) == 3 else [offset[0] * unit[1] - offset[1] * unit[0]]


def _point_to_plane(target_T_source: Array, source: Array, target: Array, normals: Array) -> Array:
    return [_compute_offset(target_T_source, source, target) @ normals / math.norm(normals)]


def _solve_alignment(*rows: tuple[Array, Array]) -> list[Array]:
    return [align_triangles(*map(np.array, zip(*rows, strict=True)))]


@functools.cache
def _make_factor(residual: Callable[..., Array], manifold: Manifold) -> Factor:
    if not isinstance(manifold, Rigid | Rotations):
        raise ValueError(f"{residual.__name__[1:]} requires a rotation, a pose or a similarity, got {manifold!r}")
    shapes = ((manifold.shape[0] - isinstance(manifold, Rigid),),) * 3
    is_match = residual is _point_to_point  # many points lie on one line or plane
    if manifold is not SE3:
        return Factor(residual, (manifold,), shapes, is_match=is_match)
    closed_form = ClosedForm(3, _solve_alignment) if residual is _point_to_point else None
    return Factor(residual, (SE3,), shapes, closed_form=closed_form, frames=(0, 1), is_match=is_match)


def PointToPoint(source: Any, target: Any) -> GenericBatch:
    """The offset between matched points. All three factors accept SO2, SO3, SE2, SE3, Sim2 and Sim3."""
    return GenericBatch(functools.partial(_make_factor, _point_to_point), source, target)


def PointToLine(source: Any, target: Any, directions: Any) -> GenericBatch:
    """The distance from the line through `target` along `directions`."""
    return GenericBatch(functools.partial(_make_factor, _point_to_line), source, target, directions)


def PointToPlane(source: Any, target: Any, normals: Any) -> GenericBatch:
    """The signed distance from the plane through `target` with those normals."""
    return GenericBatch(functools.partial(_make_factor, _point_to_plane), source, target, normals)
