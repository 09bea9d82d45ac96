"""The rigid transform of three point pairs, without branches, so that each SIMD lane can solve one sample."""

import numpy as np

from cunls_ros import math
from cunls_ros.geometry.manifold import Array
from cunls_ros.geometry.matrices import normalize_vector
from cunls_ros.geometry.poses import make_homogeneous


def _compute_triangle_frame(corners: Array) -> tuple[Array, Array, Array]:
    """Returns axes (rows) of which the first two span the triangle, its centroid, and its corners in those two axes."""
    center = corners.sum(axis=0) / 3
    tangent = normalize_vector(corners[1] - corners[0])
    normal = normalize_vector(math.cross(tangent, corners[2] - corners[0]))
    axes = np.array([tangent, math.cross(normal, tangent), normal])
    return axes, center, (corners - center) @ axes[:2].T


def align_triangles(source: Array, target: Array) -> Array:
    """The least-squares target_T_source of three points each: Horn's solution for coplanar points."""
    source_axes, source_center, a = _compute_triangle_frame(source)
    target_axes, target_center, b = _compute_triangle_frame(target)
    cos, sin = normalize_vector(np.array([(a * b).sum(), a[:, 0] @ b[:, 1] - a[:, 1] @ b[:, 0]]))
    rotation = target_axes.T @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ source_axes
    return make_homogeneous(rotation, target_center - rotation @ source_center)
