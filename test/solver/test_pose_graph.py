import math
from dataclasses import replace

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.datasets import read_g2o, write_g2o
from cunls_ros.evaluation.metrics import compute_ate
from cunls_ros.simulation.graph_scenes import FALSE_LOOP_TYPES, corrupt_loops, simulate_graph
from cunls_ros.solver.pose_graph import loop_selection
from cunls_ros.solver.pose_graph.initialization import compute_dead_reckoning


def compute_gtsam_optimum(path, is_3d):
    """GTSAM reads the file itself, so this also checks the order of the information's entries."""
    gtsam = pytest.importorskip("gtsam")
    graph, values = gtsam.readG2o(str(path), is_3d)
    prior, getter_name = (gtsam.PriorFactorPose3, "atPose3") if is_3d else (gtsam.PriorFactorPose2, "atPose2")
    graph.add(prior(0, getattr(values, getter_name)(0), gtsam.noiseModel.Isotropic.Sigma(6 if is_3d else 3, 1e-4)))
    parameters = gtsam.GaussNewtonParams()
    parameters.setRelativeErrorTol(1e-10)
    result = gtsam.GaussNewtonOptimizer(graph, values, parameters).optimize()
    return np.array([getattr(result, getter_name)(key).matrix() for key in range(result.size())]), graph.error(result)


def assert_finds_true_loops(graph, is_true):
    result, oracle = cr.optimize_pose_graph(graph), cr.optimize_pose_graph(graph.only(is_true), math.inf)
    np.testing.assert_array_equal(result.rejected, np.flatnonzero(~is_true))
    assert result.termination == "converged"
    assert compute_ate(result.poses, oracle.poses) < 1e-3


@pytest.mark.parametrize("dimensions", [2, 3])
def test_pose_graph_matches_gtsam_with_full_information_matrices(dimensions, tmp_path):
    graph = simulate_graph(200, dimensions)[0]
    mixing = np.eye(graph.group.dimension) + np.random.default_rng(0).uniform(-0.2, 0.2, graph.information.shape)
    graph = replace(
        graph, information=mixing @ graph.information @ mixing.swapaxes(1, 2), poses=compute_dead_reckoning(graph)
    )
    write_g2o(tmp_path / "graph.g2o", graph)
    poses, cost = compute_gtsam_optimum(tmp_path / "graph.g2o", dimensions == 3)
    result = cr.optimize_pose_graph(read_g2o(tmp_path / "graph.g2o"), math.inf)
    assert result.final_cost == pytest.approx(cost, rel=1e-5)
    np.testing.assert_allclose(result.poses, poses, atol=1e-3)


@pytest.mark.parametrize("name", ["intel", "CSAIL", "parking-garage"])
def test_real_graph_keeps_every_loop_and_matches_gtsam(name, shared_data):
    path = shared_data / f"pose_graphs/{name}.g2o"
    result = cr.optimize_pose_graph(read_g2o(path))
    (poses, cost) = compute_gtsam_optimum(path, name == "parking-garage")
    assert result.inliers.all()
    assert result.final_cost == pytest.approx(cost, rel=1e-5)
    assert compute_ate(result.poses, poses) < 1e-3


@pytest.mark.parametrize(("name", "fraction"), [("intel", 0.3), ("intel", 0.9), ("CSAIL", 0.5), ("CSAIL", 0.9)])
def test_real_graph_rejects_false_loops(name, fraction, shared_data):
    graph = read_g2o(shared_data / f"pose_graphs/{name}.g2o")
    assert_finds_true_loops(*corrupt_loops(graph, fraction, 0))


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("false_loop_type", FALSE_LOOP_TYPES[:2])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.8])
def test_simulated_graph_rejects_false_loops(dimensions, false_loop_type, fraction):
    assert_finds_true_loops(*corrupt_loops(simulate_graph(400, dimensions)[0], fraction, 1, false_loop_type))


@pytest.mark.parametrize("factor", [1e-6, 1e-2, 1e4])
def test_loop_selection_is_invariant_to_information_scale(factor):
    graph, is_true = corrupt_loops(simulate_graph(400)[0], 0.5, 2)
    assert_finds_true_loops(replace(graph, information=factor * graph.information), is_true)


def test_pose_graph_recovers_truth_from_exact_measurements():
    graph, truth = simulate_graph(300)
    graph = replace(graph, steps=np.linalg.inv(truth[graph.edges[:, 0]]) @ truth[graph.edges[:, 1]])
    graph, is_true = corrupt_loops(graph, 0.3, 0)
    result = cr.optimize_pose_graph(graph)
    np.testing.assert_array_equal(result.inliers, is_true)
    np.testing.assert_allclose(result.poses, truth, atol=1e-6)


def test_pose_graph_rejects_all_loops_if_all_are_false():
    assert_finds_true_loops(*corrupt_loops(simulate_graph(300)[0], 1.0, 0, "pair"))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_loop_selection_uses_stated_noise_for_few_loops(count):
    graph = simulate_graph(300)[0]
    assert_finds_true_loops(*corrupt_loops(graph.only(np.arange(299 + count)), 0.34, 0))


def test_odometry_segments_are_connected_by_true_loops():
    graph = simulate_graph(600)[0]
    assert_finds_true_loops(*corrupt_loops(graph.only(~np.isin(graph.edges[:, 0], [200, 400])), 0.4, 0, "pair"))


def test_pose_graph_fails_if_segment_links_disagree():
    graph = simulate_graph(300)[0]
    crosses = (graph.edges[:, 0] < 150) & (graph.edges[:, 1] >= 150)
    links = np.flatnonzero(crosses & ~graph.trusted)[[0, -1]]
    graph = graph.only(np.append(np.flatnonzero(~crosses), links))
    assert cr.optimize_pose_graph(graph).inliers.all()
    graph.steps[-1] = graph.steps[-1] @ cr.SE2.exp(np.array([2.0, 3, 0]))
    result = cr.optimize_pose_graph(graph)
    assert (result.success, result.termination) == (False, "no_consensus")


@pytest.mark.parametrize("dimensions", [2, 3])
def test_pose_graph_keeps_edges_without_odometry(dimensions):
    graph = simulate_graph(400, dimensions)[0]
    result = cr.optimize_pose_graph(replace(graph, trusted=np.zeros(len(graph.edges), bool)))
    assert result.inliers.all()
    assert result.final_cost == pytest.approx(cr.optimize_pose_graph(graph, math.inf).final_cost)


def test_pose_graph_accepts_edges_in_any_order_and_direction():
    graph, rng = simulate_graph(200)[0], np.random.default_rng(0)
    order, is_reversed = rng.permutation(len(graph.edges)), rng.random(len(graph.edges)) < 0.5
    edges = np.where(is_reversed[:, None], graph.edges[:, ::-1], graph.edges)
    steps = np.where(is_reversed[:, None, None], np.linalg.inv(graph.steps), graph.steps)
    mixed = cr.PoseGraph(edges[order], steps[order], graph.information[order])
    np.testing.assert_allclose(compute_dead_reckoning(mixed), compute_dead_reckoning(graph), atol=1e-9)
    np.testing.assert_array_equal(mixed.trusted, graph.trusted[order])


def test_second_edge_between_consecutive_poses_is_untrusted():
    graph = simulate_graph(200)[0]
    graph = graph.only(np.append(np.arange(len(graph.edges)), 50))
    graph.steps[-1, :2, 2] += 3
    assert cr.optimize_pose_graph(replace(graph, trusted=None)).rejected.tolist() == [len(graph.edges) - 1]


def test_fixed_poses_are_unchanged_far_from_origin():
    graph, truth = simulate_graph(200)
    truth = cr.SE2.exp(np.array([0.7, 4e5, 5e6])) @ truth
    result = cr.optimize_pose_graph(replace(graph, poses=truth, fixed=[40, 150]))
    np.testing.assert_array_equal(result.poses[[40, 150]], truth[[40, 150]])
    assert result.inliers.all()
    assert abs(result.poses - truth).max() < 0.3


def test_pose_graph_uses_given_poses_if_dead_reckoning_drifts():
    graph = simulate_graph(1500, seed=1, sigma_rad=0.1, sigma_m=0.05)[0]
    graph = graph.only(corrupt_loops(graph, 0.3, 0)[1])
    unguided = cr.optimize_pose_graph(graph, math.inf)
    guided = cr.optimize_pose_graph(replace(graph, poses=cr.optimize_pose_graph(graph).poses), math.inf)
    assert guided.final_cost < 0.7 * unguided.final_cost


@pytest.mark.parametrize(("work", "tolerance"), [(math.inf, 0.02), (0, 1.5)])
def test_loop_error_equals_cost_increase(work, tolerance, monkeypatch):
    monkeypatch.setattr(loop_selection, "_MAX_EXACT_WORK", work)
    graph = simulate_graph(300)[0]
    result = cr.optimize_pose_graph(graph, 2.5)
    assert (result.errors[result.inliers & ~graph.trusted] <= 2.5).all()
    for edge in [*result.rejected[:3], *np.flatnonzero(~graph.trusted)[::40]]:
        flipped = cr.optimize_pose_graph(graph.only(result.inliers ^ (np.arange(len(graph.edges)) == edge)), math.inf)
        change = 2 * abs(flipped.final_cost - result.final_cost)
        assert abs(math.log(result.errors[edge] ** 2 / change)) < math.log1p(tolerance)


def test_pose_graph_fails_if_information_leaves_pose_unconstrained():
    graph = simulate_graph(20)[0].only(np.arange(19))
    result = cr.optimize_pose_graph(replace(graph, information=np.diag([1.0, 1, 0])))
    assert (result.success, result.termination) == (False, "degenerate")
    np.testing.assert_array_equal(result.poses, result.initial_poses)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edges": [[0, 1], [1, 1]]}, "1 -> 1 joins a pose to itself"),
        ({"edges": [[0, 1], [2, 3]]}, r"disconnected.* 2 of its 4 poses \(2, 3\)"),
        ({"edges": [[0, 1], [1, 10**12]]}, "number them from 0"),
        ({"edges": [[0, 1], [1, -2]]}, "non-negative integers"),
        ({"steps": np.full((2, 3, 3), np.nan)}, "not finite"),
        ({"steps": [np.diag([2, 2, 1])] * 2}, "not orthonormal"),
        ({"information": np.eye(6)}, "information must have the shape"),
        ({"information": np.diag([1, -1, 1])}, "negative eigenvalue"),
        ({"information": np.triu(np.ones((3, 3)))}, "not symmetric"),
        ({"poses": [np.eye(3)] * 2}, "pose index 2 is out of range"),
        ({"fixed": [0, 2]}, "has no values for them"),
        ({"trusted": [0, 1]}, "mask"),
    ],
)
def test_invalid_graph_raises_descriptive_error(change, message):
    parts = {"edges": [[0, 1], [1, 2]], "steps": [np.eye(3)] * 2, "information": np.eye(3)}
    with pytest.raises(ValueError, match=message):
        cr.optimize_pose_graph(cr.PoseGraph(**parts | change))
