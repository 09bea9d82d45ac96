"""Only independent inliers count as a consensus, for every factor and minimizer."""

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.simulation.scenes import NOISE, THRESHOLD, draw_pnp_scene, is_pose_correct, project_points


@cr.factor(cr.SE3)
def user_pnp(camera_T_world, point, observation):
    local = camera_T_world[:3, :3] @ point + camera_T_world[:3, 3]
    return local[:2] / cr.math.where(local[2] > 0, local[2], cr.math.nan) - observation


@cr.factor(cr.Vector(2))
def line(model, point):
    return [model[0] * point[0] + model[1] - point[1]]


@cr.factor(cr.Vector(3))
def beacon_range(position, beacon, distance):
    return [cr.math.norm(position - beacon) - distance]


def duplicate_rows(rng, arrays, copy_count, jitter):
    """Adds the jitter to the last array, and interleaves the copies in half of the calls."""
    rows = np.arange(len(arrays[0]))
    rows = np.tile(rows, copy_count) if rng.random() < 0.5 else np.repeat(rows, copy_count)
    return *(array[rows] for array in arrays[:-1]), arrays[-1][rows] + rng.normal(0, jitter, arrays[-1][rows].shape)


def solve(device, batch, state, threshold, minimizer=cr.RansacGaussNewtonMinimizer):
    problem = cr.Problem()
    problem.add(batch, state, role=cr.Sampled(threshold))
    return minimizer(device=device).minimize(problem)


def draw_random_pnp(rng, count):
    return draw_pnp_scene(rng, count, 1.0, np.eye(4))[:2]


SOLVERS = {
    "estimate_pose": (draw_random_pnp, lambda device, *data: cr.estimate_pose(*data, THRESHOLD, device=device)),
    "user_factor": (
        draw_random_pnp,
        lambda device, *data: solve(device, user_pnp(*data), cr.States(cr.SE3, np.eye(4)), THRESHOLD),
    ),
    "gnc": (
        draw_random_pnp,
        lambda device, *data: solve(
            device, cr.factors.PnP(*data), cr.States(cr.SE3, np.eye(4)), THRESHOLD, cr.GncMinimizer
        ),
    ),
    "register_points": (
        lambda rng, count: rng.uniform(0, 0.1, (2, count, 3)),
        lambda device, *data: cr.register_points(*data, THRESHOLD, device=device),
    ),
    "register_points_gnc": (
        lambda rng, count: rng.uniform(0, 0.1, (2, count, 3)),
        lambda device, *data: cr.register_points(*data, THRESHOLD, "gnc-tls", device=device),
    ),
    "line": (
        lambda rng, count: [rng.uniform(0, 1, (count, 2))],
        lambda device, points: solve(device, line(points), cr.States(cr.Vector(2), [0, 0]), THRESHOLD),
    ),
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("count", "copy_count"), [(3, 3), (3, 10), (3, 500), (100, 2), (100, 3), (100, 20)])
@pytest.mark.parametrize("jitter", [0, 0.15 * THRESHOLD], ids=["exact", "near"])
def test_consensus_fails_for_duplicated_random_rows(device, solver, count, copy_count, jitter):
    rng, (draw, estimate) = np.random.default_rng(copy_count), SOLVERS[solver]
    if solver == "line":
        count = count if count > 3 else 2
    results = [estimate(device, *duplicate_rows(rng, draw(rng, count), copy_count, jitter)) for _ in range(20)]
    # A line through 100 unique random points passes in about 1 of 100 trials.
    assert sum(result.success for result in results) <= (solver == "line")


def test_consensus_fails_for_few_duplicates_among_random_rows(device):
    rng = np.random.default_rng(0)
    for _ in range(20):
        points, observations = draw_random_pnp(rng, 200)
        copies = duplicate_rows(rng, (points[:4], observations[:4]), 30, 0.15 * THRESHOLD)
        data = map(np.vstack, zip((points, observations), copies, strict=True))
        assert not cr.estimate_pose(*data, THRESHOLD, device=device).success


@pytest.mark.parametrize("copy_count", [2, 10])
def test_covariance_is_unchanged_by_duplicated_inliers(device, copy_count):
    rng = np.random.default_rng(1)
    scene = draw_pnp_scene(rng, 200)
    expected = cr.estimate_pose(*scene[:2], THRESHOLD, device=device)
    result = cr.estimate_pose(*duplicate_rows(rng, scene[:2], copy_count, 0), THRESHOLD, device=device)
    assert result.success and is_pose_correct(result.pose, scene.truth)
    np.testing.assert_allclose(np.diag(result.covariance), np.diag(expected.covariance), rtol=0.02)


@pytest.mark.parametrize("fraction", [0.1, 0.2, 0.3, 0.5, 1, 3, 100])
@pytest.mark.parametrize("count", [30, 500])
def test_consensus_fails_for_noise_at_any_threshold(device, fraction, count):
    """The threshold is this fraction of the data's extent."""
    rng = np.random.default_rng(2)
    for _ in range(20):
        pnp, clouds = draw_random_pnp(rng, count), rng.random((2, count, 3))
        assert not cr.estimate_pose(*pnp, 1.2 * fraction, device=device).success
        assert not solve(device, user_pnp(*pnp), cr.States(cr.SE3, np.eye(4)), 1.2 * fraction).success
        assert not cr.register_points(*clouds, fraction, device=device).success
        assert not cr.register_points(*clouds, fraction, "gnc-tls", device=device).success


def test_consensus_holds_with_wide_threshold(device):
    scene = draw_pnp_scene(np.random.default_rng(3), 100, 0)
    result = cr.estimate_pose(*scene[:2], 0.2, device=device)
    assert result.success and result.inliers.all() and is_pose_correct(result.pose, scene.truth)


def test_consensus_holds_for_small_object_among_outliers(device):
    rng, truth = np.random.default_rng(4), np.eye(4) + 10 * np.eye(4, k=1) * [0, 0, 0, 1]
    points = rng.uniform(-0.3, 0.3, (500, 3))
    observations = np.vstack(
        [project_points(truth, points[:75]) + rng.normal(0, NOISE, (75, 2)), rng.uniform(-0.6, 0.6, (425, 2))]
    )
    result = cr.estimate_pose(points, observations, THRESHOLD, device=device)
    assert result.success and result.inliers[:75].all()


@pytest.mark.parametrize("slope", [0, 1])
def test_consensus_holds_for_dense_inliers(device, slope):
    rng = np.random.default_rng(5)
    x = rng.uniform(-1, 1, 10_000)
    y = np.concatenate([slope * x[:1000] + rng.normal(0, 0.005, 1000), rng.uniform(-1, 1, 9000)])
    model = cr.States(cr.Vector(2), [0.5, 0.5])
    assert solve(device, line(np.column_stack([x, y])), model, 0.02).success
    np.testing.assert_allclose(model.values, [slope, 0], atol=2e-3)


@pytest.mark.parametrize("outlier_fraction", [0, 0.4])
def test_consensus_holds_for_repeated_measurements(device, outlier_fraction):
    rng, truth = np.random.default_rng(6), np.array([3.0, 2, 1])
    beacons = np.repeat([[0.0, 0, 0], [8, 0, 3], [0, 6, 3], [8, 6, 0]], 100, axis=0)
    distances = np.linalg.norm(beacons - truth, axis=1) + rng.normal(0, 0.02, 400)
    distances += (rng.random(400) < outlier_fraction) * rng.uniform(0.1, 2, 400)
    position = cr.States(cr.Vector(3), [4, 3, 1.5])
    assert solve(device, beacon_range(beacons, distances), position, 0.07).success
    np.testing.assert_allclose(position.values, truth, atol=0.02)
