"""Projections of world points. Poses are camera_T_world, and a point behind the camera is an outlier."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend.arrays import to_host
from cunls_ros.factors.base import Ambiguity, Batch, ClosedForm, factor
from cunls_ros.geometry import SE3, Array, Camera, Vector, transform
from cunls_ros.geometry.p3p import solve_p3p
from cunls_ros.geometry.planar_pose import mirror_pose

_MIN_DEPTH = 1e-6


def project_point(point: Array) -> Array:
    """Normalized image coordinates; NaN behind the camera."""
    return point[:2] / math.where(point[2] > _MIN_DEPTH, point[2], math.nan)


def _solve_pnp(*rows: tuple[Array, ...]) -> list[Array]:
    points, rays = [], []
    for point, image_point, *intrinsics in rows:
        points.append(point)
        rays.append([*((image_point - intrinsics[0][2:]) / intrinsics[0][:2] if intrinsics else image_point), 1.0])
    return solve_p3p(np.array(points), np.array(rays))


def make_planar_ambiguity(mirror: Callable[..., Array]) -> Ambiguity:
    """For a factor whose first array holds world points. `mirror(state, points, *a row's arrays after the second)`."""
    return Ambiguity(8, lambda state, *rows: (state, mirror(state, np.array([row[0] for row in rows]), *rows[0][2:])))


def _mirror_rig_pose(rig_T_world: Array, points: Array, camera_T_rig: Array) -> Array:
    return SE3.inverse(camera_T_rig) @ mirror_pose(camera_T_rig @ rig_T_world, points)


@factor(
    SE3,
    shapes=((3,), (2,), (4,)),
    closed_form=ClosedForm(3, _solve_pnp),
    frames=(0,),
    ambiguity=make_planar_ambiguity(lambda camera_T_world, points, *_: mirror_pose(camera_T_world, points)),
    is_match=True,
)
def _pnp(camera_T_world: Array, points: Array, observations: Array, intrinsics: Array = None) -> Array:
    image_point = project_point(transform(camera_T_world, points))
    return (
        image_point - observations
        if intrinsics is None
        else image_point * intrinsics[:2] + (intrinsics[2:] - observations)
    )


def PnP(points: Any, observations: Any, intrinsics: Any = None) -> Batch:
    """Known points and their observations: normalized, or in pixels given `intrinsics` (fx, fy, cx, cy)."""
    return _pnp(points, observations) if intrinsics is None else _pnp(points, observations, intrinsics)


def undistort_pixels(pixels: Any, camera: Any) -> tuple[Any, Any]:
    """Returns undistorted pixels and the intrinsics that `PnP` takes, for a `Camera` or a 3x3 matrix."""
    if isinstance(camera, Camera):
        intrinsics = np.array(
            [camera.fx * camera.paraxial_scale, camera.fy * camera.paraxial_scale, camera.cx, camera.cy]
        )
        if camera.model != "pinhole" and pixels.shape[-1:] == (2,):
            rays = camera.normalize(to_host(pixels, "observations")).reshape(pixels.shape)
            pixels = rays * intrinsics[:2] + intrinsics[2:]
        return pixels, intrinsics
    K = to_host(camera, "camera")
    if K.shape != (3, 3) or K[2].tolist() != [0, 0, 1] or K[0, 1] or K[1, 0] or not (K[0, 0] > 0 and K[1, 1] > 0):
        raise ValueError(
            f"camera must be a cr.Camera or [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0, got {K.tolist()}"
        )
    return pixels, K[(0, 1, 0, 1), (0, 1, 2, 2)]


@factor(SE3, Vector(1), shapes=((3,), (2,)), is_match=True)
def FocalPnP(camera_T_world: Array, focal: Array, points: Array, pixels: Array) -> Array:
    """PnP with the focal length as a second state. `pixels` are relative to the principal point."""
    return project_point(transform(camera_T_world, points)) * math.where(focal[0] > 0, focal[0], math.nan) - pixels


@factor(SE3, shapes=((3,), (2,), (4, 4)), frames=(0,), ambiguity=make_planar_ambiguity(_mirror_rig_pose), is_match=True)
def RigPnP(rig_T_world: Array, points: Array, observations: Array, camera_T_rig: Array) -> Array:
    """PnP for a rig. Each row may come from a different camera."""
    return project_point(transform(camera_T_rig, transform(rig_T_world, points))) - observations


@factor(SE3, Vector(3), shapes=((2,),))
def Reprojection(camera_T_world: Array, landmark: Array, observations: Array) -> Array:
    """The projection of a landmark that is a state, free or constant."""
    return project_point(transform(camera_T_world, landmark)) - observations
