import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.stats import chi2
from test_consensus import line

import cunls_ros as cr
from cunls_ros.simulation.scenes import (
    NOISE,
    THRESHOLD,
    compute_pose_error,
    draw_cloud_scene,
    draw_inertial_problem,
    draw_pnp_scene,
    draw_pose,
    draw_rig_problem,
    is_pose_correct,
    make_pnp_problem,
    make_pose,
    perturb_pose,
    project_points,
)

RANSACS = [cr.RansacGaussNewtonMinimizer, cr.RansacLevenbergMarquardtMinimizer]


def draw_line_points(rng, count=200, outliers=0.3):
    x = rng.uniform(-2, 2, count)
    is_outlier = np.arange(count) < outliers * count
    return np.column_stack(
        [x, 0.7 * x - 0.4 + rng.normal(0, 0.02, count) + is_outlier * rng.uniform(0.5, 4, count)]
    ), ~is_outlier


@pytest.mark.parametrize("minimizer", RANSACS)
@pytest.mark.parametrize("outliers", [0, 0.6, 0.9])
def test_ransac_solves_pnp_from_poor_guess(device, minimizer, outliers):
    rng = np.random.default_rng(0)
    for seed in range(5):
        scene = draw_pnp_scene(rng, 1000, outliers)
        problem, pose, matches, *_ = make_pnp_problem(scene, perturb_pose(scene.truth, rng, 0.3, 0.8))
        summary = minimizer(seed=seed, device=device).minimize(problem)
        assert summary.success and is_pose_correct(pose.values, scene.truth)
        np.testing.assert_array_equal(summary.inlier_mask(matches), scene.inliers)


def test_summary_matches_numpy(device):
    rng = np.random.default_rng(1)
    scene = draw_pnp_scene(rng)
    start = perturb_pose(scene.truth, rng)
    problem, pose, *_ = make_pnp_problem(scene, start)
    summary = cr.RansacGaussNewtonMinimizer(device=device, hypotheses_per_round=40).minimize(problem)
    before, after = (
        np.square(project_points(T, scene.points) - scene.observations).sum(1) for T in (start, pose.values)
    )
    assert summary.initial_cost == pytest.approx(before.sum() / 2, rel=1e-4)
    assert summary.final_cost == pytest.approx(after[scene.inliers].sum() / 2, rel=1e-3)
    assert summary.best_score == pytest.approx(np.minimum(after, THRESHOLD**2).sum(), rel=1e-3)
    assert summary.iteration_costs[-1] == pytest.approx(summary.final_cost, rel=1e-3)
    assert len(summary.iteration_costs) == summary.num_iterations
    assert (summary.num_rounds, summary.num_hypotheses, summary.num_inliers, summary.inlier_ratio) == (1, 40, 210, 0.7)
    assert 30 < summary.num_valid_hypotheses <= 40 and not summary.refinement_reverted


def test_stopping_options_bound_hypothesis_count(device):
    rng = np.random.default_rng(2)
    scene = draw_pnp_scene(rng, 500, 0.8)

    def count_hypotheses(**options):
        problem, *_ = make_pnp_problem(scene, scene.truth)
        return (
            cr.RansacGaussNewtonMinimizer(device=device, hypotheses_per_round=32, **options)
            .minimize(problem)
            .num_hypotheses
        )

    required_count = np.log(1e-3) / np.log(1 - 0.2**3)
    assert required_count <= count_hypotheses() < 3 * required_count
    assert count_hypotheses(confidence=0.9) < count_hypotheses() < count_hypotheses(sample_size=4)
    assert count_hypotheses(early_stop_inlier_ratio=0.05) < required_count
    assert (count_hypotheses(max_rounds=3), count_hypotheses(max_hypotheses=50)) == (96, 50)


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "inlier_count"},
        {"linear_solver": "cholesky"},
        {"scoring_subset_size": 128, "scoring_finalists": 64},
        {"scoring_subset_size": 0, "scoring_finalists": 1},
        {"sample_size": 6, "hypothesis_iterations": 3},
        {"linearize_always_on": False},
        {"jacobian": "numeric"},
    ],
    ids=str,
)
def test_ransac_result_is_independent_of_options(device, options):
    rng = np.random.default_rng(3)
    scene = draw_pnp_scene(rng, 3000, 0.4)
    order = np.argsort(scene.inliers)  # sorted rows must not bias the subset
    problem, pose, matches, *_ = make_pnp_problem(
        scene._replace(points=scene.points[order], observations=scene.observations[order]),
        perturb_pose(scene.truth, rng),
    )
    summary = cr.RansacGaussNewtonMinimizer(device=device, **options).minimize(problem)
    assert is_pose_correct(pose.values, scene.truth)
    np.testing.assert_array_equal(summary.inlier_mask(matches), scene.inliers[order])


def test_sampled_batches_have_separate_thresholds_and_masks(device):
    rng = np.random.default_rng(4)
    fine = draw_pnp_scene(rng, 150, 0.5)
    coarse = draw_pnp_scene(rng, 70, 0.3, fine.truth, noise=3 * NOISE)
    problem, pose, first, *_ = make_pnp_problem(fine, perturb_pose(fine.truth, rng))
    second = problem.add(
        cr.factors.PnP(*coarse[:2]), pose, sigma=3 * NOISE * np.ones(70), role=cr.Sampled(quantile=0.9)
    )
    summary = cr.RansacGaussNewtonMinimizer(device=device).minimize(problem)
    errors = [np.square(project_points(pose.values, s.points) - s.observations).sum(1) for s in (fine, coarse)]
    np.testing.assert_array_equal(summary.inlier_mask(first), errors[0] <= THRESHOLD**2)
    np.testing.assert_array_equal(summary.inlier_mask(second), errors[1] <= (3 * NOISE) ** 2 * chi2.ppf(0.9, 2))
    assert max(compute_pose_error(pose.values, fine.truth)) < 0.3


@pytest.mark.parametrize("sigma", [1e-3, 10.0], ids=["tight", "loose"])
def test_ransac_succeeds_with_any_prior_and_is_faster_with_tight_one(device, sigma):
    rng = np.random.default_rng(5)
    for _ in range(5):
        scene = draw_pnp_scene(rng, 400, 0.85)
        mean = perturb_pose(scene.truth, rng, *[min(sigma, 0.2)] * 2)
        problem, pose, matches, *_ = make_pnp_problem(scene, mean, sigma=NOISE, role=cr.Sampled(5))
        problem.add(cr.factors.Prior(mean, np.eye(6) / sigma), pose)
        summary = cr.RansacGaussNewtonMinimizer(device=device, hypotheses_per_round=32).minimize(problem)
        assert is_pose_correct(pose.values, scene.truth) and summary.inlier_mask(matches)[scene.inliers].all()
        assert sigma > 1 or summary.num_hypotheses < np.log(1e-3) / np.log(1 - 0.15**3) / 2


@pytest.mark.parametrize("linearize", [True, False])
def test_ransac_matches_scipy_for_states_without_sampled_rows(device, linearize):
    rng = np.random.default_rng(6)
    scene, step = draw_pnp_scene(rng, 100, 0.5), draw_pose(rng)
    mean = perturb_pose(scene.truth @ np.linalg.inv(step), rng, 0.01, 0.01)
    problem, pose, matches, *_ = make_pnp_problem(scene, mean @ step, sigma=NOISE, role=cr.Sampled(5))
    earlier = cr.States(cr.SE3, mean)
    problem.add(cr.factors.Between(step), earlier, pose, sigma=0.005)
    problem.add(cr.factors.Prior(mean, np.eye(6) / 0.01), earlier)
    summary = cr.RansacGaussNewtonMinimizer(device=device, linearize_always_on=linearize).minimize(problem)

    def residuals(x):
        current, previous = cr.SE3.retract(pose.values, x[:6]), cr.SE3.retract(earlier.values, x[6:])
        observed = (project_points(current, scene.points) - scene.observations)[scene.inliers].ravel() / NOISE
        return np.concatenate(
            [
                observed,
                cr.SE3.local(step, np.linalg.inv(previous) @ current) / 0.005,
                cr.SE3.local(mean, previous) / 0.01,
            ]
        )

    fit = least_squares(residuals, np.zeros(12))
    np.testing.assert_array_equal(summary.inlier_mask(matches), scene.inliers)
    assert np.abs(fit.x).max() < 1e-5 and summary.final_cost == pytest.approx(fit.cost, rel=1e-3)
    expected = np.linalg.inv(fit.jac.T @ fit.jac)
    np.testing.assert_allclose(summary.covariance, expected, rtol=0.01, atol=1e-9)
    np.testing.assert_allclose(summary.covariance_of(earlier), expected[6:, 6:], rtol=0.01, atol=1e-9)


@pytest.mark.parametrize("poses", [1, 2, 5, 10])
@pytest.mark.parametrize("sigma", [1e-3, 1.0])
def test_ransac_solves_rig_with_between_factors_at_50_percent_outliers(device, poses, sigma):
    problem, states, matches, truths, inliers = draw_rig_problem(np.random.default_rng(poses), poses, 1000, 0.5, sigma)
    summary = cr.RansacGaussNewtonMinimizer(device=device).minimize(problem)
    assert summary.success and all(map(is_pose_correct, states.values, truths))
    np.testing.assert_array_equal(summary.inlier_mask(matches), inliers)


def test_inertial_ransac_succeeds_at_95_percent_outliers(device):
    rng = np.random.default_rng(14)
    for _ in range(5):
        problem, pose, matches, truth, inliers = draw_inertial_problem(rng, 300, 0.95)
        summary = cr.RansacGaussNewtonMinimizer(device=device).minimize(problem)
        assert summary.success and is_pose_correct(pose.values, truth)
        np.testing.assert_array_equal(summary.inlier_mask(matches), inliers)


def test_row_count_changes_without_compilation_or_allocation(device, monkeypatch):
    rng = np.random.default_rng(7)
    scene = draw_pnp_scene(rng, 500)
    pose = cr.States(cr.SE3, perturb_pose(scene.truth, rng))
    landmarks = cr.States(cr.Vector(3), scene.points, constant=True)
    problem, minimizer = cr.Problem(), cr.RansacGaussNewtonMinimizer(device=device)
    matches = problem.add(cr.factors.Reprojection(scene.observations), pose, landmarks, role=cr.Sampled(THRESHOLD))
    minimizer.minimize(problem)
    target = cr.backend.get_target(device)
    for forbidden in ("_load", "allocate", "allocate_mapped"):
        monkeypatch.setattr(target, forbidden, None)
    for count in (40, 450, 200):
        scene, observed = draw_pnp_scene(rng, count), rng.permutation(count)[:-5]
        pose.values, landmarks.values = perturb_pose(scene.truth, rng), scene.points.copy()
        matches.update(scene.observations[observed], states=(pose, landmarks[observed]))
        summary = minimizer.minimize(problem)
        np.testing.assert_array_equal(summary.inlier_mask(matches), scene.inliers[observed])
        assert is_pose_correct(pose.values, scene.truth) and (landmarks.values == scene.points).all()


def test_constant_state_fixes_gauge_of_chain(device):
    rng = np.random.default_rng(8)
    truths = np.array([draw_pose(rng) for _ in range(6)])
    start = np.array([truths[0], *(perturb_pose(truth, rng) for truth in truths[1:])])
    poses, problem = cr.States(cr.SE3, start, constant=[0]), cr.Problem()
    problem.add(cr.factors.Between(np.linalg.inv(truths[:-1]) @ truths[1:]), poses[:-1], poses[1:], sigma=0.1)
    assert cr.GaussNewtonMinimizer(device=device).minimize(problem).success
    np.testing.assert_allclose(poses.values, truths, atol=1e-8)
    assert (poses.values[0] == truths[0]).all()

    poses.constant, poses.values = False, start
    assert cr.GaussNewtonMinimizer(device=device).minimize(problem).termination == "degenerate"
    assert (poses.values == start).all()
    assert cr.GaussNewtonMinimizer(device=device, gauge_freedom=6).minimize(problem).final_cost < 1e-12


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (None, "linear"),
        (cr.Huber, "huber"),
        (cr.Cauchy, "cauchy"),
        (cr.SoftL1, "soft_l1"),
        (cr.Arctan, "arctan"),
        (cr.GemanMcClure, lambda z: np.array([z / (1 + z), (1 + z) ** -2, 0 * z])),
        (cr.Tukey, lambda z: np.array([(1 - np.maximum(1 - z, 0) ** 3) / 3, np.maximum(1 - z, 0) ** 2, 0 * z])),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_least_squares_with_loss_matches_scipy(device, loss, reference):
    points, _ = draw_line_points(np.random.default_rng(9), 6000)
    start = np.array([0.65, -0.3])
    fit = least_squares(
        lambda m: m[0] * points[:, 0] + m[1] - points[:, 1], start, loss=reference, f_scale=0.3, gtol=1e-12
    )
    model, problem = cr.States(cr.Vector(2), start), cr.Problem()
    problem.add(line(points), model, loss=loss and loss(0.3))
    minimizer = cr.GaussNewtonMinimizer if loss in (None, cr.Huber) else cr.LevenbergMarquardtMinimizer
    summary = minimizer(device=device).minimize(problem)
    np.testing.assert_allclose(model.values, fit.x, atol=2e-4)
    assert summary.termination == "converged" and summary.final_cost == pytest.approx(fit.cost, rel=1e-4)


@pytest.mark.parametrize("minimizer", [cr.GaussNewtonMinimizer, cr.LevenbergMarquardtMinimizer])
def test_least_squares_solves_rosenbrock_in_float64(device, minimizer):
    @cr.factor(cr.Vector(2))
    def valley(x):
        return [10 * (x[1] - x[0] ** 2), 1 - x[0]]

    x, problem = cr.States(cr.Vector(2), [-1.2, 1]), cr.Problem(dtype=np.float64)
    problem.add(valley(), x)
    summary = minimizer(device=device).minimize(problem)
    np.testing.assert_allclose(x.values, [1, 1], atol=1e-7)
    assert summary.initial_cost == pytest.approx(12.1) and (np.diff(summary.iteration_costs) <= 0).all()


def test_ransac_rejects_row_with_zero_jacobian(device):
    @cr.factor(cr.Vector(2))
    def self_disabling_line(model, point):
        return [cr.math.where((model[0] > 1) | (point[0] > 1.5), 0, model[0] * point[0] + model[1] - point[1])]

    points, inliers = draw_line_points(np.random.default_rng(10))
    model, problem = cr.States(cr.Vector(2), [0, 0]), cr.Problem()
    rows = problem.add(self_disabling_line(points), model, role=cr.Sampled(0.1))
    summary = cr.RansacGaussNewtonMinimizer(device=device, hypothesis_iterations=1, hypotheses_per_round=200).minimize(
        problem
    )
    np.testing.assert_array_equal(summary.inlier_mask(rows), inliers & (points[:, 0] <= 1.5))
    model.values = [0, 0]
    permissive = cr.RansacGaussNewtonMinimizer(
        device=device, hypotheses_per_round=200, require_informative_inliers=False
    )
    assert permissive.minimize(problem).termination == "degenerate"  # a disabled hypothesis has the best score


def test_ransac_fails_for_invalid_always_on_row(device):
    scene = draw_pnp_scene(np.random.default_rng(11))
    problem, pose, *_ = make_pnp_problem(scene, scene.truth, sigma=NOISE, role=cr.Sampled(5))
    problem.add(cr.factors.Prior(scene.truth, np.full((6, 6), np.nan)), pose)
    assert cr.RansacGaussNewtonMinimizer(device=device).minimize(problem).termination == "invalid_always_on"


@pytest.mark.parametrize("loss", ["tls", "gm"])
@pytest.mark.parametrize("count", [200, 9000])
def test_gnc_kernel_matches_host_loop(device, loss, count):
    points, inliers = draw_line_points(np.random.default_rng(12), count, 0.4)
    model, problem = cr.States(cr.Vector(2), [5, 5]), cr.Problem()
    rows = problem.add(line(points), model, role=cr.Sampled(0.1))
    minimizer = cr.GncMinimizer(loss=loss, device=device)
    summary = minimizer.minimize(problem)
    np.testing.assert_array_equal(summary.inlier_mask(rows), inliers)
    np.testing.assert_allclose(model.values, np.polyfit(*points[inliers].T, 1), atol=1e-5)

    def weighted_fit(weights):
        fit = np.polyfit(*points.T, 1, w=np.sqrt(weights))
        return fit, np.polyval(fit, points[:, 0]) - points[:, 1]

    result = minimizer.graduate(weighted_fit, count, 0.1)
    np.testing.assert_array_equal(result.inliers, inliers)
    assert result.converged and abs(result.num_steps - summary.num_steps) <= 1


def test_gnc_retries_degenerate_solve_with_inlier_origin(device):
    rng = np.random.default_rng(0)
    source, target, truth, _ = draw_cloud_scene(rng, 140, 0)
    is_missing = np.arange(140) % 20 == 0  # exactly the rows from which the first origin is taken
    source[is_missing], target[is_missing] = rng.uniform(1e3, 2e3, (7, 3)), np.nan
    pose, problem = cr.States(cr.SE3, perturb_pose(truth, rng)), cr.Problem()
    matches = problem.add(cr.factors.PointToPoint(source, target), pose, role=cr.Sampled(0.05))
    summary = cr.GncMinimizer(device=device).minimize(problem)
    assert (
        summary.success and is_pose_correct(pose.values, truth) and (summary.inlier_mask(matches) == ~is_missing).all()
    )


def test_gnc_rejects_false_loops_with_always_on_odometry(device):
    rng = np.random.default_rng(13)
    truths = np.array([make_pose([0, 0, k / 2], [np.cos(k), np.sin(k), k / 5]) for k in range(8)])
    first, second = np.triu_indices(8, 2)
    loops, is_false = np.linalg.inv(truths[first]) @ truths[second], rng.permutation(len(first)) < 8
    loops[is_false] = [draw_pose(rng) for _ in range(8)]
    poses, problem = (
        cr.States(cr.SE3, [truths[0], *(perturb_pose(t, rng) for t in truths[1:])], constant=0),
        cr.Problem(),
    )
    problem.add(cr.factors.Between(np.linalg.inv(truths[:-1]) @ truths[1:]), poses[:-1], poses[1:], sigma=0.01)
    loop_term = problem.add(
        cr.factors.Between(loops), poses[first], poses[second], sigma=0.01, role=cr.Sampled(quantile=0.99)
    )
    summary = cr.GncMinimizer(device=device).minimize(problem)
    np.testing.assert_array_equal(summary.inlier_mask(loop_term), ~is_false)
    np.testing.assert_allclose(poses.values, truths, atol=1e-4)
