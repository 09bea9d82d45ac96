"""The perspective-three-point problem, without branches, so that each SIMD lane can solve one sample."""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.geometry.manifold import Array
from cunls_ros.geometry.matrices import compute_adjugate, normalize_vector, select_longest, skew
from cunls_ros.geometry.rigid_alignment import align_triangles


def _find_outer_root(c0: Any, c1: Any, c2: Any) -> Any:
    """The real root of x^3 + c2 x^2 + c1 x + c0 that lies farthest from the mean of all three."""
    p, q = c1 - c2 * c2 / 3, c0 + c2 * (2 * c2 * c2 / 27 - c1 / 3)
    # The distance u solves u^3 + p u = |q|, which is convex, so Newton's method converges from an approximate cube
    # root.
    quarter = math.sqrt(math.sqrt(abs(q)))
    u = math.sqrt(math.maximum(-p, 0.0)) + quarter * math.sqrt(math.sqrt(quarter * math.sqrt(math.sqrt(quarter))))
    for _ in range(5):
        u = (2 * u * u * u + abs(q)) / (3 * u * u + p)
    return -math.sign(q) * u - c2 / 3


def _intersect_conics(first: Array, second: Array) -> list[Array]:
    """Four homogeneous points, NaN where they are not real. The pencil of two conics contains a pair of lines."""
    a, b = compute_adjugate(first), compute_adjugate(second)
    cubic = np.array([first[0] @ a[0], (a * second).sum(), (b * first).sum(), second[0] @ b[0]])
    should_swap = abs(cubic[0]) > abs(cubic[3])
    cubic, first, second = (
        math.where(should_swap, x, y) for x, y in ((cubic[::-1], cubic), (second, first), (first, second))
    )
    pencil_parameter = _find_outer_root(*(cubic[:3] / cubic[3]))
    pair, other = np.array([first + second * pencil_parameter, second - first * pencil_parameter]) / math.sqrt(
        1 + pencil_parameter * pencil_parameter
    )
    # The pair's adjugate is -c c', with c where its lines cross; adding skew(c) leaves the product of the lines.
    intersections = compute_adjugate(pair)
    intersection = normalize_vector(select_longest(intersections))
    product = pair + skew(intersection * math.sqrt(-np.trace(intersections)))
    points = []
    for line in (select_longest(product), select_longest(product.T)):
        tangent = normalize_vector(math.cross(line, intersection))
        A, B, C = intersection @ other @ intersection, intersection @ other @ tangent, tangent @ other @ tangent
        root = -B - math.sign(B) * math.sqrt(B * B - A * C)
        points += [intersection * root + tangent * A, intersection * C + tangent * root]
    return points


def solve_p3p(points: Array, rays: Array) -> list[Array]:
    """The up to four camera_T_world that put three world points on three rays."""
    rays, pairs = np.array([normalize_vector(ray) for ray in rays]), ((0, 1), (0, 2), (1, 2))
    sides = np.array([math.dot(points[i] - points[j], points[i] - points[j]) for i, j in pairs])
    ray_distances_sq = np.array([math.dot(rays[i] - rays[j], rays[i] - rays[j]) for i, j in pairs])
    # Depths are (z + x, z + y, z), with z scaled by the rays' separation, so that float32 suffices for a narrow view.
    separation = math.sqrt(ray_distances_sq.sum())
    depths = np.array([[1, 0, 1 / separation], [0, 1, 1 / separation], [0, 0, 1 / separation]])
    forms = []  # the squared length of each side
    for (i, j), ray_distance_sq in zip(pairs, ray_distances_sq, strict=True):
        product = np.outer(depths[i], depths[j]) * (ray_distance_sq / 2)
        forms.append(np.outer(depths[i] - depths[j], depths[i] - depths[j]) + (product + product.T))
    fractions = sides / sides.sum()
    poses = []
    for solution in _intersect_conics(
        forms[0] * fractions[2] - forms[2] * fractions[0], forms[1] * fractions[2] - forms[2] * fractions[1]
    ):
        ranges = (
            depths @ solution * (math.sign(solution[2]) * math.sqrt(sides.sum() / (solution @ sum(forms) @ solution)))
        )
        ranges[2] = math.where((ranges[0] > 0) & (ranges[1] > 0), ranges[2], math.nan)
        poses.append(align_triangles(points, rays * ranges[:, None]))
    return poses
