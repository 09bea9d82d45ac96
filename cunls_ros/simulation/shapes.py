"""Simulated matches for registration and shape alignment, as in the experiments of the GNC paper."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from cunls_ros.geometry import Array
from cunls_ros.simulation.scenes import draw_outlier_mask, make_pose, transform_points

NOISE = 0.01  # standard deviation of each coordinate, for objects that fit in a unit cube


class MatchFixture(NamedTuple):
    """The arrays in the solver's argument order, the true model, and the true inlier mask."""

    matches: tuple[Array, ...]
    truth: Array
    inliers: Array


def draw_uniform_pose(rng: Generator) -> Array:
    """The rotation is uniform on SO(3)."""
    return make_pose(Rotation.random(random_state=rng).as_rotvec(), rng.normal(size=3))


def scale_to_unit_cube(points: Array) -> Array:
    return (points - points.min(axis=0)) / np.ptp(points, axis=0).max()


def _draw_target_indices(rng: Generator, indices: Array, index_count: int, is_outlier: Array) -> Array:
    """Keeps each inlier's index, and replaces each outlier's by a different random one."""
    return np.where(is_outlier, (indices + rng.integers(1, index_count, len(indices))) % index_count, indices)


def draw_cloud_matches(
    rng: Generator, cloud: Array, count: int, outlier_ratio: float, noise: float = NOISE
) -> MatchFixture:
    """An outlier's target is another point of the same cloud, so its position alone does not identify it."""
    indices, is_outlier = rng.choice(len(cloud), count, replace=False), draw_outlier_mask(rng, count, outlier_ratio)
    truth = draw_uniform_pose(rng)
    target = transform_points(truth, cloud[_draw_target_indices(rng, indices, len(cloud), is_outlier)])
    return MatchFixture((cloud[indices], target + rng.normal(0, noise, (count, 3))), truth, ~is_outlier)


def _make_random_mesh(rng: Generator, vertex_count: int = 500) -> tuple[Array, Array]:
    """The vertices and triangles of a closed surface: an ellipsoid with a sinusoidal radial displacement."""
    rays = rng.normal(size=(vertex_count, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    radii: Array = np.exp(0.15 * np.sin(rays @ rng.normal(0, 2.5, (3, 6)) + rng.uniform(0, 2 * np.pi, 6)).sum(axis=1))
    return scale_to_unit_cube(rays * radii[:, None] * (1, 0.7, 0.5)), ConvexHull(rays).simplices


def draw_mesh_matches(
    rng: Generator, outlier_ratio: float, counts: tuple[int, int, int] = (40, 80, 80), noise: float = NOISE
) -> MatchFixture:
    """Points on a mesh's vertices, edges and faces. An outlier is matched to another primitive of the same type."""
    (vertices, triangles), truth = _make_random_mesh(rng), draw_uniform_pose(rng)
    is_outlier, groups = draw_outlier_mask(rng, sum(counts), outlier_ratio), []
    for corner_count, mask in enumerate(np.split(is_outlier, np.cumsum(counts)[:2]), 1):
        primitives = vertices[:, None]
        if corner_count > 1:
            primitives = vertices[rng.permuted(triangles, axis=1)[:, :corner_count]]
        indices = rng.integers(len(primitives), size=len(mask))
        points = np.einsum("nc,nck->nk", rng.dirichlet(np.ones(corner_count), len(mask)), primitives[indices])
        source = transform_points(np.linalg.inv(truth), points) + rng.normal(0, noise, (len(mask), 3))
        origins, *corners = primitives[_draw_target_indices(rng, indices, len(primitives), mask)].swapaxes(0, 1)
        edges = [corner - origins for corner in corners]
        groups.append((source, origins, np.cross(*edges)) if corner_count == 3 else (source, origins, *edges))
    return MatchFixture(tuple(groups), truth, ~is_outlier)


def draw_shape_matches(rng: Generator, outlier_ratio: float, count: int = 50, noise: float = 1.0) -> MatchFixture:
    """Keypoints on a box with a car's proportions, from a random viewpoint. An outlier has another point's pixel.

    The box is 100 to 300 pixels long, and `noise` is in pixels.
    """
    points = rng.uniform(-0.5, 0.5, (count, 3))
    points = points / (2 * np.abs(points).max(axis=1, keepdims=True)) * (1, 0.45, 0.35)
    scale, is_outlier = rng.uniform(100, 300), draw_outlier_mask(rng, count, outlier_ratio)
    truth = np.column_stack([scale * draw_uniform_pose(rng)[:2, :3], rng.uniform(200, 400, 2)])
    pixels = points[_draw_target_indices(rng, np.arange(count), count, is_outlier)] @ truth[:, :3].T + truth[:, 3]
    return MatchFixture((points, pixels + rng.normal(0, noise, (count, 2))), truth, ~is_outlier)


def compute_rotation_error(estimate: Array, truth: Array) -> float:
    """In degrees, between two poses or two weak-perspective models."""
    first, second = (Rotation.align_vectors(np.eye(3)[:2], model[:2, :3])[0] for model in (estimate, truth))
    return float(np.degrees((first * second.inv()).magnitude()))
