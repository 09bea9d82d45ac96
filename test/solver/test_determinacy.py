"""After a success, the estimate is determined and its covariance is consistent with its error."""

import cv2
import numpy as np
import pytest
from ambiguous_scenes import CAMERA, SCENES, compute_chi_squared
from scipy.spatial.transform import Rotation
from scipy.stats import chi2, norm
from test_consensus import solve, user_pnp

import cunls_ros as cr
from cunls_ros.simulation.scenes import compute_pose_error, make_pose, perturb_pose, project_points, transform_points

GRID = np.array([[x, y, 0.0] for x in range(-4, 5) for y in range(-3, 4)]) * 0.03


def is_within_four_sigma(chi_squared, dimension):
    return chi_squared < chi2.isf(2 * norm.sf(4), dimension)


def assert_is_consistent(chi_squared_values, dimension, min_ratio=0.5):
    """No error is beyond four sigma, and the covariance is not inflated."""
    assert is_within_four_sigma(max(chi_squared_values), dimension)
    assert min_ratio < np.median(chi_squared_values) / chi2.median(dimension) < 1.5


def test_covariance_is_consistent_in_degenerate_and_ambiguous_scenes(device):
    is_covered, scores = [], []
    for scene in SCENES:
        for seed in range(200):
            result, truth, manifold = scene(np.random.default_rng([1, seed]), device)
            if result.success:
                scores.append(compute_chi_squared(result, truth, manifold) / chi2.median(manifold.dimension))
                is_covered.append(
                    is_within_four_sigma(scores[-1] * chi2.median(manifold.dimension), manifold.dimension)
                )
    assert len(scores) > 900
    assert np.mean(is_covered) >= 0.99
    assert 0.5 < np.median(scores) < 1.2


@pytest.mark.parametrize(("point_noise", "outlier_count"), [(0.005, 0), (0, 60), (0.005, 60), (0.02, 0)])
def test_pnp_fails_for_collinear_points_with_noise_or_outliers(device, point_noise, outlier_count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        truth = make_pose(Rotation.random(rng=rng).as_rotvec(), (0, 0, 5))
        points = rng.uniform(-1, 1, (200, 1)) * Rotation.random(rng=rng).apply((1, 0, 0))
        observations = project_points(truth, points) + rng.normal(0, 1e-3, (200, 2))
        points += rng.normal(0, point_noise, points.shape)
        points[:outlier_count] = rng.uniform(-1, 1, (outlier_count, 3))
        observations[:outlier_count] = rng.uniform(-0.5, 0.5, (outlier_count, 2))
        threshold = 5e-3 + point_noise / 2
        assert not cr.estimate_pose(points, observations, threshold, device=device).success
        assert not solve(device, user_pnp(points, observations), cr.States(cr.SE3, truth), threshold).success


def test_pnp_succeeds_for_line_with_several_other_points(device):
    rng, truth = np.random.default_rng(1), make_pose((0.3, -0.2, 0.1), (0, 0, 5))
    points = rng.uniform(-1, 1, (200, 3))
    points[:130, 1:] = 0
    observations = project_points(truth, points) + rng.normal(0, 1e-3, (200, 2))
    observations[138:] = rng.uniform(-0.5, 0.5, (62, 2))
    result = cr.estimate_pose(points, observations, 5e-3, device=device)
    assert result.success and compute_pose_error(result.pose, truth)[0] < 0.5


@pytest.mark.parametrize("distance", [1, 3, 5])
def test_planar_pnp_returns_better_opencv_solution(device, distance):
    rng, wrong_count, chi_squared_values = np.random.default_rng(distance), 0, []
    for _ in range(100):
        truth = make_pose(rng.normal(0, 0.4, 3), (*rng.normal(0, 0.1, 2), distance))
        pixels = 500 * project_points(truth, GRID) + (320, 240) + rng.normal(0, 0.3, (len(GRID), 2))
        result = cr.estimate_pose(GRID, pixels, 3.0, camera=CAMERA, device=device)
        _, rotations, translations, _ = cv2.solvePnPGeneric(GRID, pixels, CAMERA, None, flags=cv2.SOLVEPNP_IPPE)
        refined = [
            cv2.solvePnPRefineLM(GRID, pixels, CAMERA, None, *each)
            for each in zip(rotations, translations, strict=True)
        ]
        poses = [result.pose, *(make_pose(rotation.ravel(), translation.ravel()) for rotation, translation in refined)]
        cost, *expected = (np.square(500 * project_points(pose, GRID) + (320, 240) - pixels).sum() for pose in poses)
        assert result.success and cost <= min(expected) + 0.01
        chi_squared_values.append(compute_chi_squared(result, truth, cr.SE3))
        wrong_count += compute_pose_error(result.pose, truth)[0] > 15
    assert (wrong_count > 0) == (distance == 5)
    # At 5 m the two minima are usually tied, and the covariance then covers both.
    assert_is_consistent(chi_squared_values, 6, min_ratio=0.1 if distance == 5 else 0.5)


def test_planar_pnp_is_consistent_for_frontoparallel_target(device):
    rng, truth, chi_squared_values = np.random.default_rng(2), make_pose((0, 0, 0.3), (0, 0, 1.5)), []
    for _ in range(100):
        result = cr.estimate_pose(GRID, project_points(truth, GRID) + rng.normal(0, 5e-4, (63, 2)), 4e-3, device=device)
        assert result.success
        chi_squared_values.append(compute_chi_squared(result, truth, cr.SE3))
    assert_is_consistent(chi_squared_values, 6)


@pytest.mark.parametrize("minimizer", [cr.RansacGaussNewtonMinimizer, cr.GncMinimizer])
def test_planar_pnp_corrects_mirrored_guess(device, minimizer):
    rng, body_T_camera = np.random.default_rng(3), make_pose((0.1, 1.0, 0), (0.2, 0, 0.1))
    camera_T_world, mirrored = make_pose((0.5, 0, 0), (0, 0, 2)), make_pose((-0.5, 0, 0), (0, 0, 2))
    observations = project_points(camera_T_world, GRID) + rng.normal(0, 2e-4, (len(GRID), 2))
    pose = cr.States(cr.SE3, perturb_pose(np.linalg.inv(body_T_camera @ mirrored), rng, 1e-3, 1e-3))
    assert solve(device, cr.factors.MonoProjection(GRID, observations, body_T_camera), pose, 1e-2, minimizer).success
    np.testing.assert_allclose(
        transform_points(np.linalg.inv(pose.values @ body_T_camera), GRID),
        transform_points(camera_T_world, GRID),
        atol=0.01,
    )


def test_pnp_succeeds_for_noise_free_data(device):
    rng = np.random.default_rng(4)
    for count in (4, 8, 100, 5000):
        points, truth = rng.uniform(-0.2, 0.2, (count, 3)), make_pose(rng.normal(size=3), (0, 0, 3))
        result = cr.estimate_pose(points, project_points(truth, points), 2e-3, device=device)
        assert result.success and max(compute_pose_error(result.pose, truth)) < 1e-2
