"""Simulated pose graphs and false loop closures, for tests and benchmarks."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cunls_ros.solver.pose_graph import PoseGraph

FALSE_LOOP_TYPES = ("measurement", "pair", "alias")


def _make_poses(rotations: Any, translations: Any) -> Any:
    """`rotations` are rotation vectors in 3-D, and angles in 2-D."""
    size = translations.shape[1]
    matrices = Rotation.from_rotvec(np.pad(rotations, ((0, 0), (3 - rotations.shape[1], 0)))).as_matrix()
    poses = np.tile(np.eye(size + 1), (len(translations), 1, 1))
    poses[:, :size, :size], poses[:, :size, size] = matrices[:, :size, :size], translations
    return poses


def simulate_graph(
    count: int, dimensions: int = 2, seed: int = 0, *, sigma_rad: float = 0.005, sigma_m: float = 0.02
) -> tuple[PoseGraph, Any]:
    """A random walk of 1 m steps on a Manhattan grid, with a loop closure at each revisit, and its true poses."""
    rng, rotation_size = np.random.default_rng(seed), 1 if dimensions == 2 else 3
    grid_size = max(3, round(count ** (1 / dimensions) / 2.5))
    headings = np.repeat(rng.integers(2 * dimensions, size=count // 4 + 1), 4)[:count]
    walk = np.cumsum(np.concatenate([np.eye(dimensions), -np.eye(dimensions)])[headings], axis=0)
    positions = abs((walk + 2 * grid_size) % (4 * grid_size) - 2 * grid_size)  # reflected at the grid's boundary
    truth = _make_poses(rng.uniform(-1.5, 1.5, (count, rotation_size)), positions)
    truth = np.linalg.inv(truth[0]) @ truth
    pairs = KDTree(truth[:, :-1, -1]).query_pairs(0.1, output_type="ndarray")
    previous_visits = np.full(count, -1)
    np.maximum.at(previous_visits, *pairs[pairs[:, 1] - pairs[:, 0] > 8].T[::-1])
    loops = np.column_stack([previous_visits, np.arange(count)])[previous_visits >= 0]
    edges = np.concatenate([np.arange(count - 1)[:, None] + np.arange(2), loops])
    sigmas = np.repeat([sigma_rad, sigma_m], [rotation_size, dimensions])
    noise = _make_poses(*np.split(rng.normal(0, sigmas, (len(edges), len(sigmas))), [rotation_size], axis=1))
    return PoseGraph(edges, np.linalg.inv(truth[edges[:, 0]]) @ truth[edges[:, 1]] @ noise, np.diag(sigmas**-2)), truth


def corrupt_loops(
    graph: PoseGraph, outlier_ratio: float, seed: int, outlier_type: str = "measurement"
) -> tuple[PoseGraph, Any]:
    """Corrupts a fraction of the loop closures. Returns the graph without poses, and the mask of its true edges.

    "measurement" draws any rotation and up to 5 m along each axis. "pair" also connects two random poses.
    "alias" connects two random poses with another loop's measurement, as in perceptual aliasing.
    """
    if outlier_type not in FALSE_LOOP_TYPES:
        raise ValueError(f"outlier_type must be one of {FALSE_LOOP_TYPES}, got {outlier_type!r}")
    rng, loop_indices, size = np.random.default_rng(seed), np.flatnonzero(~graph.trusted), graph.steps.shape[1] - 1
    outlier_indices = rng.choice(loop_indices, count := round(outlier_ratio * len(loop_indices)), replace=False)
    edges, steps = graph.edges.copy(), graph.steps.copy()
    rotations = rng.uniform(-np.pi, np.pi, (count, 1))
    if size == 3:
        rotations = Rotation.from_quat(rng.normal(size=(count + 1, 4))).as_rotvec()[:count]
    steps[outlier_indices] = _make_poses(rotations, rng.uniform(-5, 5, (count, size)))
    if outlier_type != "measurement":
        edges[outlier_indices] = np.sort(rng.integers(len(graph.ids) - 2, size=(count, 2))) + np.array([0, 2])
    if outlier_type == "alias":
        steps[outlier_indices] = graph.steps[rng.choice(loop_indices, count)]
    return replace(graph, edges=edges, steps=steps, poses=None), ~np.isin(np.arange(len(edges)), outlier_indices)
