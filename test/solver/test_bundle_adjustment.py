"""Sparse problems in which most states have few rows."""

import numpy as np
import pytest

import cunls_ros as cr

SIGMA = 1e-3


class BundleScene:
    """Cameras on an arc that all see every landmark. The outer two are constant."""

    def __init__(self, outlier_ratio=0.0, perturbation=0.0, camera_count=12, landmark_count=150):
        self.rng = rng = np.random.default_rng(1)
        offsets = np.linspace(-1.5, 1.5, camera_count)
        cameras = np.array([cr.SE3.exp(np.array([0, -0.05 * x, 0, x, 0.1 * x * x, 0])) for x in offsets])
        self.truth = rng.uniform([-3, -2, 4], [3, 2, 10], (landmark_count, 3))
        self.landmark_index, self.camera_index = np.divmod(np.arange(camera_count * landmark_count), camera_count)
        rays = cameras[self.camera_index] @ np.c_[self.truth, np.ones(landmark_count)][self.landmark_index, :, None]
        self.observations = rays[:, :2, 0] / rays[:, 2] + rng.normal(0, SIGMA, (len(rays), 2))
        self.is_outlier = np.zeros(len(rays), bool)
        self.add_outliers(rng.random(len(rays)) < outlier_ratio)
        for camera in cameras[1:-1]:
            camera[:] = camera @ cr.SE3.exp(rng.normal(0, perturbation * np.repeat([0.1, 0.5], 3)))
        self.cameras = cr.States(cr.SE3, cameras, constant=[0, camera_count - 1])
        self.landmarks = cr.States(cr.Vector(3), self.truth + rng.normal(0, perturbation, self.truth.shape))

    def add_outliers(self, mask):
        self.is_outlier |= mask
        self.observations[mask] = self.rng.uniform(-0.8, 0.8, (mask.sum(), 2))

    def make_problem(self, rows=slice(None)):
        problem = cr.Problem()
        states = (self.cameras[self.camera_index[rows]], self.landmarks[self.landmark_index[rows]])
        problem.add(cr.factors.Reprojection(self.observations[rows]), *states, sigma=SIGMA, role=cr.Sampled(5.0))
        return problem


@pytest.mark.parametrize("loss", ["tls", "gm"])
@pytest.mark.parametrize("outlier_ratio", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("perturbation", [0, 0.3])
def test_gnc_reaches_optimum_of_true_observations(loss, outlier_ratio, perturbation):
    scene = BundleScene(outlier_ratio, perturbation)
    summary = cr.GncMinimizer(loss=loss).minimize(problem := scene.make_problem())
    assert (summary.termination, summary.unconstrained_states) == ("converged", [])
    np.testing.assert_array_equal(summary.inlier_mask(problem.terms[0]), ~scene.is_outlier)
    oracle = BundleScene(outlier_ratio)
    cr.GaussNewtonMinimizer().minimize(oracle.make_problem(~oracle.is_outlier))
    np.testing.assert_allclose(scene.landmarks.values, oracle.landmarks.values, atol=1e-3)


def test_gnc_solves_small_bundle_adjustment(device):
    scene = BundleScene(0.1, camera_count=6, landmark_count=12)
    summary = cr.GncMinimizer(device=device).minimize(problem := scene.make_problem())
    assert summary.success
    np.testing.assert_array_equal(summary.inlier_mask(problem.terms[0]), ~scene.is_outlier)


@pytest.mark.parametrize("has_priors", [False, True])
def test_gnc_recovers_landmarks_with_wrong_initial_values(has_priors):
    scene = BundleScene(0.2)
    scene.landmarks.values = np.where(np.arange(150)[:, None] % 10 == 0, [0, 0, 2.0], scene.truth)
    problem = scene.make_problem()
    if has_priors:
        problem.add(cr.factors.Prior(scene.truth), scene.landmarks, sigma=100.0, role=cr.AlwaysOn())
    assert cr.GncMinimizer().minimize(problem).termination == "converged"
    assert abs(scene.landmarks.values - scene.truth).max() < 0.15


@pytest.mark.parametrize("true_count", [0, 1])
def test_gnc_reports_landmarks_without_two_true_observations(true_count):
    scene = BundleScene(0.05)
    scene.add_outliers(np.isin(scene.landmark_index, [7, 99]) & (scene.camera_index >= true_count))
    summary = cr.GncMinimizer().minimize(scene.make_problem())
    assert summary.termination == "degenerate"
    assert summary.unconstrained_states == [(scene.landmarks, 7), (scene.landmarks, 99)]
    assert f"unconstrained: {scene.landmarks!r}[7], {scene.landmarks!r}[99]" in repr(summary)


@pytest.mark.parametrize("gauge_freedom", [0, 7])
def test_least_squares_reports_landmark_with_one_observation(gauge_freedom):
    scene = BundleScene()
    if gauge_freedom:
        scene.cameras.constant = False
    problem = scene.make_problem((scene.landmark_index != 42) | (scene.camera_index == 3))
    summary = cr.LevenbergMarquardtMinimizer(gauge_freedom=gauge_freedom).minimize(problem)
    assert (summary.termination, summary.unconstrained_states) == ("degenerate", [(scene.landmarks, 42)])


def test_least_squares_reports_all_states_of_floating_component():
    values, problem = cr.States(cr.Vector(2), np.zeros((50, 2)), constant=[0]), cr.Problem()
    firsts = np.delete(np.arange(49), 45)
    problem.add(cr.factors.Between(np.ones((48, 2))), values[firsts], values[firsts + 1])
    summary = cr.GaussNewtonMinimizer().minimize(problem)
    assert summary.unconstrained_states == [(values, index) for index in range(46, 50)]


@pytest.mark.parametrize(("row_repeats", "batch_repeats"), [(1, 1), (3, 1), (1, 2)])
def test_repeated_rows_are_not_independent_support(row_repeats, batch_repeats):
    rng, values, problem = np.random.default_rng(0), cr.States(cr.Vector(2), np.zeros((40, 2))), cr.Problem()
    indices, means = np.repeat(np.arange(40), 2 * row_repeats), rng.uniform(-9, 9, (80, 2)).repeat(row_repeats, 0)
    for _ in range(batch_repeats):
        problem.add(cr.factors.Prior(means), values[indices], role=cr.Sampled(0.01))
    assert cr.GncMinimizer().minimize(problem).termination == "no_consensus"


def test_gnc_reports_state_whose_measurements_all_disagree():
    rng, values, problem = np.random.default_rng(0), cr.States(cr.Vector(2), np.zeros((40, 2))), cr.Problem()
    indices, means = np.repeat(np.arange(40), 3), rng.normal(0, 0.01, (120, 2))
    means[15:18] = [[0, 0], [0, 0], [3, 4]]  # state 5 has one measurement twice, and another that contradicts it
    problem.add(cr.factors.Prior(means), values[indices], role=cr.Sampled(0.1))
    summary = cr.GncMinimizer().minimize(problem)
    assert (summary.termination, summary.unconstrained_states) == ("no_consensus", [(values, 5)])
