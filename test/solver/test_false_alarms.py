"""Loops that agree with the odometry by chance, and true loops that disagree more than the others."""

import math
from dataclasses import replace

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.datasets import read_g2o
from cunls_ros.evaluation.metrics import compute_ate
from cunls_ros.simulation.graph_scenes import FALSE_LOOP_TYPES, corrupt_loops, simulate_graph


def make_ring_graph(group, seed, pose_count=600, short_loop_sigma_ratio=0.02, false_loop_count=0):
    """A circle with a loop over every fifth step, and one last loop that closes it.

    The odometry has a heading bias within its stated noise, and the short loops are far more precise than stated.
    """
    rng, rotation_size = np.random.default_rng(seed), 1 if group is cr.SE2 else 3
    sigmas = np.repeat([0.003, 0.02], [rotation_size, group.dimension - rotation_size])
    heading, forward = np.eye(group.dimension)[[rotation_size - 1, rotation_size]]
    truth = np.array([group.exp(index * (2 * np.pi / pose_count * heading + forward)) for index in range(pose_count)])
    firsts = np.arange(0, pose_count - 5, 5)
    edges = np.r_[np.arange(pose_count - 1)[:, None] + [0, 1], firsts[:, None] + [0, 3], [[0, pose_count - 1]]]
    noise = rng.normal(0, sigmas * short_loop_sigma_ratio, (len(edges), group.dimension))
    noise[: pose_count - 1] += 2 * sigmas[0] / math.sqrt(pose_count) * heading
    is_false = np.isin(np.arange(len(edges)), pose_count + rng.permutation(len(firsts) - 1)[:false_loop_count])
    noise[is_false] = rng.uniform(-1.5, 1.5, (false_loop_count, group.dimension))
    steps = np.linalg.inv(truth[edges[:, 0]]) @ truth[edges[:, 1]] @ np.array([group.exp(row) for row in noise])
    return cr.PoseGraph(edges, steps, np.diag(sigmas**-2)), ~is_false


@pytest.mark.parametrize("group", [cr.SE2, cr.SE3])
@pytest.mark.parametrize("false_loop_count", [0, 10])
def test_long_true_loop_is_kept_among_precise_short_loops(group, false_loop_count):
    graph, is_true = make_ring_graph(group, 0, false_loop_count=false_loop_count)
    result = cr.optimize_pose_graph(graph)
    np.testing.assert_array_equal(result.inliers, is_true)
    assert 20 * np.median(result.errors[is_true & ~graph.trusted]) < result.errors[-1] <= result.threshold
    assert compute_ate(result.poses, cr.optimize_pose_graph(graph.only(is_true), math.inf).poses) < 1e-3


@pytest.mark.parametrize("group", [cr.SE2, cr.SE3])
@pytest.mark.parametrize("information_scale", [1, 1e-4])
def test_long_false_loop_is_rejected_among_precise_short_loops(group, information_scale):
    graph = make_ring_graph(group, 0)[0]
    graph.steps[-1] = graph.steps[-1] @ group.exp(2.5 * np.eye(group.dimension)[0])
    result = cr.optimize_pose_graph(replace(graph, information=information_scale * graph.information))
    assert result.rejected.tolist() == [len(graph.edges) - 1]


def assert_keeps_no_loop(graph):
    result = cr.optimize_pose_graph(graph)
    assert result.termination == "converged"
    np.testing.assert_array_equal(result.inliers, graph.trusted)
    np.testing.assert_allclose(result.poses, result.initial_poses, atol=1e-4)


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("false_loop_type", FALSE_LOOP_TYPES)
@pytest.mark.parametrize("information_scale", [1, 1e-3])
def test_simulated_graph_keeps_no_loop_if_all_are_false(dimensions, false_loop_type, information_scale):
    graph = corrupt_loops(simulate_graph(500, dimensions)[0], 1.0, 0, false_loop_type)[0]
    assert_keeps_no_loop(replace(graph, information=information_scale * graph.information))


@pytest.mark.parametrize("name", ["intel", "CSAIL", "parking-garage"])
def test_real_graph_keeps_no_loop_if_all_are_false(name, shared_data):
    assert_keeps_no_loop(corrupt_loops(read_g2o(shared_data / f"pose_graphs/{name}.g2o"), 1.0, 0)[0])


def test_loops_with_singular_information_are_kept():
    graph = simulate_graph(300)[0]
    information = np.where(graph.trusted[:, None, None], graph.information, graph.information * [0, 1, 1])
    assert cr.optimize_pose_graph(replace(graph, information=information)).inliers.all()
