"""Projections into cameras mounted on a body. The state is world_T_body, and observations are normalized."""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.factors.base import factor
from cunls_ros.factors.projection import make_planar_ambiguity
from cunls_ros.geometry import SE3, Array, transform
from cunls_ros.geometry.planar_pose import mirror_pose


def _divide_by_depth(point: Array, last: Any) -> Array:
    return np.array([point[0], point[1], last]) / math.where(point[2] > 0, point[2], math.nan)


def project_into_rig(left_point: Array, scale: Any, right_T_left: Array) -> Array:
    """Left x and y, inverse depth, and right x and y of the homogeneous point (left_point, scale); NaN if behind."""
    right_point = right_T_left[:3, :3] @ left_point + right_T_left[:3, 3] * scale
    return np.concatenate([_divide_by_depth(left_point, scale), _divide_by_depth(right_point, scale)[:2]])


def _project_world_point(world_T_body: Array, point: Array, body_T_left: Array, right_T_left: Array) -> Array:
    body_point = (point - world_T_body[:3, 3]) @ world_T_body[:3, :3]
    return project_into_rig(transform(SE3.inverse(body_T_left), body_point), 1.0, right_T_left)


def _mirror_body_pose(world_T_body: Array, points: Array, body_T_camera: Array) -> Array:
    return SE3.inverse(body_T_camera @ mirror_pose(SE3.inverse(world_T_body @ body_T_camera), points))


@factor(SE3, shapes=((3,), (2,), (4, 4)), ambiguity=make_planar_ambiguity(_mirror_body_pose), is_match=True)
def MonoProjection(world_T_body: Array, points: Array, observations: Array, body_T_camera: Array) -> Array:
    """An observation is (x, y)."""
    return _project_world_point(world_T_body, points, body_T_camera, np.eye(4))[:2] - observations


@factor(SE3, shapes=((3,), (3,), (4, 4)), is_match=True)
def DepthProjection(world_T_body: Array, points: Array, observations: Array, body_T_camera: Array) -> Array:
    """An observation is (x, y, 1 / depth): the noise of stereo and structured light is uniform in inverse depth."""
    return _project_world_point(world_T_body, points, body_T_camera, np.eye(4))[:3] - observations


@factor(SE3, shapes=((3,), (4,), (4, 4), (4, 4)), is_match=True)
def StereoProjection(
    world_T_body: Array, points: Array, observations: Array, body_T_left: Array, right_T_left: Array
) -> Array:
    """An observation is the left (x, y), then the right (x, y); the pair need not be rectified."""
    return _project_world_point(world_T_body, points, body_T_left, right_T_left)[[0, 1, 3, 4]] - observations
