import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares

import cunls_ros as cr
from cunls_ros.evaluation.metrics import compute_ate
from cunls_ros.simulation.graph_scenes import corrupt_loops, simulate_graph
from cunls_ros.solver.pose_graph.optimize import create_graph_problem
from cunls_ros.solver.sparse import cholesky
from cunls_ros.solver.sparse.pattern import BlockPattern

LEAST_SQUARES_MINIMIZERS = [cr.GaussNewtonMinimizer, cr.LevenbergMarquardtMinimizer]
TIGHT = {"cost_tolerance": 1e-14, "state_tolerance": 1e-20, "max_iterations": 200}


@cr.factor(cr.Vector(2), cr.Vector(1), cr.Vector(2))
def ranging(point, bias, beacon, distance):
    return [cr.math.norm(point - beacon) + bias[0] - distance]


class RangeProblem:
    """Points, of which two are known, with a common bias on their ranges to known beacons."""

    def __init__(self, count=50, loss=None, jacobian=None):
        rng = np.random.default_rng(3)
        truth, self.beacons = rng.uniform(-5, 5, (count, 2)), np.array([[-9, -9], [9, -9], [9, 9], [-9, 9.0]])
        self.point, self.beacon = np.divmod(np.arange(4 * count), 4)
        self.sigma = rng.uniform(0.05, 0.2, 4 * count)
        self.distances = np.linalg.norm(truth[self.point] - self.beacons[self.beacon], axis=1) + 0.3
        self.distances += rng.normal(0, self.sigma)
        self.start = np.concatenate([truth[:2], truth[2:] + rng.normal(0, 1, (count - 2, 2))])
        self.points, self.bias = cr.States(cr.Vector(2), self.start, constant=[0, 1]), cr.States(cr.Vector(1), [0.0])
        beacons, self.problem = cr.States(cr.Vector(2), self.beacons, constant=True), cr.Problem()
        states = self.points[self.point], self.bias, beacons[self.beacon]
        self.term = self.problem.add(ranging(self.distances), *states, sigma=self.sigma, loss=loss, jacobian=jacobian)

    def compute_residuals(self, x):
        points = np.concatenate([self.start[:2], x[:-1].reshape(-1, 2)])
        ranges = np.linalg.norm(points[self.point] - self.beacons[self.beacon], axis=1)
        return (ranges + x[-1] - self.distances) / self.sigma

    def solve_with_scipy(self, **options):
        start = np.append(self.start[2:], 0)
        return least_squares(self.compute_residuals, start, "3-point", ftol=1e-14, xtol=1e-14, gtol=1e-14, **options)

    def get_solution(self):
        return np.append(self.points.values[2:], self.bias.values)


@pytest.mark.parametrize("minimizer", LEAST_SQUARES_MINIMIZERS)
@pytest.mark.parametrize("jacobian", ["analytic", "numeric"])
def test_sparse_solver_matches_scipy_optimum_and_covariance(minimizer, jacobian):
    fixture = RangeProblem(jacobian=jacobian)
    summary, reference = minimizer(**TIGHT).minimize(fixture.problem), fixture.solve_with_scipy()
    assert summary.termination == "converged"
    np.testing.assert_allclose(fixture.get_solution(), reference.x, atol=1e-6)
    np.testing.assert_array_equal(fixture.points.values[:2], fixture.start[:2])
    assert summary.initial_cost == pytest.approx(
        np.square(fixture.compute_residuals(np.append(fixture.start[2:], 0))).sum() / 2
    )
    assert summary.final_cost == pytest.approx(reference.cost) == summary.iteration_costs[-1]
    covariance = np.linalg.inv(reference.jac.T @ reference.jac)
    np.testing.assert_allclose(summary.covariance, covariance, atol=1e-8)
    indices = np.ix_(*[[-1, 6, 7]] * 2)
    np.testing.assert_allclose(summary.covariance_of(fixture.bias, fixture.points[5]), covariance[indices], atol=1e-8)


def test_sparse_solver_with_loss_matches_scipy():
    fixture = RangeProblem(loss=cr.SoftL1(0.7))
    summary = cr.LevenbergMarquardtMinimizer(**TIGHT).minimize(fixture.problem)
    reference = fixture.solve_with_scipy(loss="soft_l1", f_scale=0.7)
    np.testing.assert_allclose(fixture.get_solution(), reference.x, atol=1e-5)
    assert summary.final_cost == pytest.approx(reference.cost)


def test_sparse_solver_uses_updated_data_and_skips_nan_row():
    fixture, minimizer = RangeProblem(), cr.GaussNewtonMinimizer(**TIGHT)
    minimizer.minimize(fixture.problem)
    fixture.distances = fixture.distances + 0.5
    fixture.term.update(np.where(np.arange(200) == 17, np.nan, fixture.distances))
    assert minimizer.minimize(fixture.problem).num_skipped == 1
    fixture.sigma = np.where(np.arange(200) == 17, np.inf, fixture.sigma)
    np.testing.assert_allclose(fixture.get_solution(), fixture.solve_with_scipy().x, atol=1e-6)


@pytest.mark.parametrize("minimizer", LEAST_SQUARES_MINIMIZERS)
def test_sparse_solver_fails_and_leaves_states_unchanged_if_degenerate(minimizer):
    fixture = RangeProblem()
    fixture.term.update(np.where((fixture.point == 9) & (fixture.beacon > 0), np.nan, fixture.distances))
    summary = minimizer().minimize(fixture.problem)
    assert (summary.success, summary.termination) == (False, "degenerate")
    np.testing.assert_array_equal(fixture.points.values, fixture.start)
    assert summary.covariance_of(fixture.bias) == np.inf


@pytest.mark.parametrize(("gauge_freedom", "success"), [(0, False), (2, False), (3, True)])
def test_unanchored_graph_requires_gauge_freedom(gauge_freedom, success):
    problem, poses = create_graph_problem(simulate_graph(300)[0])
    anchored = cr.GaussNewtonMinimizer().minimize(problem).final_cost
    poses.constant = False
    summary = cr.GaussNewtonMinimizer(gauge_freedom=gauge_freedom).minimize(problem)
    assert summary.success == success
    assert summary.final_cost == pytest.approx(anchored)


def test_long_chain_is_not_degenerate():
    steps = np.tile(cr.SE2.exp(np.array([0, 1.0, 0])), (30_000, 1, 1))
    problem, poses = create_graph_problem(cr.PoseGraph(np.arange(30_000)[:, None] + [0, 1], steps, np.eye(3)))
    assert cr.GaussNewtonMinimizer().minimize(problem).termination == "converged"
    np.testing.assert_allclose(poses.values[-1, :2, 2], [30_000, 0], atol=1e-6)


@pytest.mark.parametrize("loss", ["tls", "gm"])
@pytest.mark.parametrize("false_loop_type", ["measurement", "pair"])
def test_sparse_gnc_finds_true_loops(loss, false_loop_type):
    graph, is_true = corrupt_loops(simulate_graph(500)[0], 0.4, 0, false_loop_type)
    (problem, poses), (oracle, optimum) = create_graph_problem(graph, 5.0), create_graph_problem(graph.only(is_true))
    summary, reference = cr.GncMinimizer(loss=loss).minimize(problem), cr.GaussNewtonMinimizer().minimize(oracle)
    np.testing.assert_array_equal(summary.inlier_mask(problem.terms[0]), is_true[~graph.trusted])
    assert summary.inlier_ratio == pytest.approx(0.6, abs=0.01)
    assert summary.final_cost == pytest.approx(reference.final_cost)
    assert compute_ate(poses.values, optimum.values) < 1e-4
    np.testing.assert_allclose(summary.covariance_of(poses[-1]), reference.covariance_of(optimum[-1]), rtol=1e-3)


def test_sparse_gnc_succeeds_without_always_on_rows():
    fixture = RangeProblem()
    fixture.term.role, is_false = cr.Sampled(4.0), np.arange(200) == 2
    fixture.term.update(fixture.distances + 3 * is_false)
    summary = cr.GncMinimizer().minimize(fixture.problem)
    np.testing.assert_array_equal(summary.inlier_mask(fixture.term), ~is_false)


def test_sparse_gnc_reports_failure_reason():
    graph = simulate_graph(200)[0]
    problem, poses = create_graph_problem(corrupt_loops(graph, 1.0, 0)[0], 0.1)
    start = poses.values.copy()
    assert cr.GncMinimizer().minimize(problem).termination == "no_consensus"
    problem.terms[1].update(np.where(np.arange(199)[:, None, None] == 7, np.nan, graph.steps[:199]))
    summary = cr.GncMinimizer().minimize(problem)
    assert (summary.termination, summary.num_inliers) == ("invalid_always_on", 0)
    assert not summary.inlier_mask(problem.terms[0]).any()
    np.testing.assert_array_equal(poses.values, start)


def test_size_limits_raise_descriptive_errors(monkeypatch):
    problem, _ = create_graph_problem(simulate_graph(4000)[0])
    with pytest.raises(ValueError, match="the limit is 64"):
        cr.RansacGaussNewtonMinimizer().minimize(problem)
    with pytest.raises(ValueError, match="fewer states"):
        cr.GaussNewtonMinimizer().minimize(problem).covariance_of()
    monkeypatch.setattr(cholesky, "MAX_FACTOR_ENTRIES", 1000)
    with pytest.raises(ValueError, match="too densely coupled"):
        cr.GaussNewtonMinimizer().minimize(problem)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=25), st.integers(0, 60), st.integers(0, 99))
def test_cholesky_matches_dense_solve_for_any_block_pattern(sizes, couplings, seed):
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    pairs, state_of = rng.integers(len(sizes), size=(2, couplings)), np.repeat(np.arange(len(sizes)), sizes)
    is_coupled = np.eye(len(sizes))
    is_coupled[pairs[0], pairs[1]] = 1
    matrix = rng.uniform(-1, 1, (sizes.sum(),) * 2) * is_coupled[np.ix_(state_of, state_of)]
    matrix = matrix + matrix.T + 3 * len(matrix) * np.eye(len(matrix))
    factors = cholesky.Cholesky(BlockPattern(sizes, pairs))
    pattern = scipy.sparse.csc_array((factors.values, factors.entries, factors.starts)).tocoo()
    factors.values[:] = matrix[pattern.row, pattern.col]
    assert factors.factor()
    right_side = rng.normal(size=len(matrix))
    np.testing.assert_allclose(factors.solve(right_side), np.linalg.solve(matrix, right_side), atol=1e-10)


@pytest.mark.parametrize(
    ("pairs", "expected_couplings"), [([[0, 0, 0, 0], [1, 2, 3, 4]], 4), (np.triu_indices(5, 1), 10)]
)
def test_fill_estimate_counts_factor_of_star_and_clique(pairs, expected_couplings):
    assert BlockPattern(np.full(5, 3), np.array(pairs)).fill == 9 * (expected_couplings + 5 / 2)


def test_factor_reports_invalid_values_and_recovers():
    factors = cholesky.Cholesky(BlockPattern(np.array([2]), np.zeros((2, 0), int)))
    for values, expected in ([1, np.nan, 1], False), ([2, 1, 2], True), ([1, 2, 1], False), ([4, 0, 2], True):
        factors.values[:] = values
        assert factors.factor() == expected
    np.testing.assert_allclose(factors.solve(np.ones(2)), [0.25, 0.5])
