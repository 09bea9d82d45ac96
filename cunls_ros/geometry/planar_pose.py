"""The two-fold ambiguity of the pose of a planar target."""

import numpy as np

from cunls_ros.geometry.manifold import Array
from cunls_ros.geometry.matrices import compute_adjugate, normalize_vector, select_longest
from cunls_ros.geometry.poses import make_homogeneous, transform


def mirror_pose(camera_T_world: Array, points: Array) -> Array:
    """The pose that tilts the points' plane the other way, and gives the same image under weak perspective."""
    center = points.sum(axis=0) / len(points)
    scatter = (points - center).T @ (points - center)
    cofactors = compute_adjugate(scatter / np.trace(scatter))
    normal = normalize_vector(cofactors @ normalize_vector(select_longest(cofactors)))  # by inverse iteration
    rotation, camera_center = camera_T_world[:3, :3], transform(camera_T_world, center)
    ray = normalize_vector(camera_center)
    rotation = rotation - np.outer(2 * ray, ray @ rotation)
    rotation = rotation - np.outer(rotation @ normal, 2 * normal)
    return make_homogeneous(rotation, camera_center - rotation @ center)
