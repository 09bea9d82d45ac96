import numpy as np
import poselib
import pytest
from ambiguous_scenes import CAMERA, compute_chi_squared
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.geometry.five_point import solve_five_point
from cunls_ros.simulation.scenes import draw_two_views, make_pose, project_points


def compute_errors_deg(pose, truth):
    """Of the rotation, and of the translation's direction."""
    rotation_error = Rotation.from_matrix(pose[:3, :3].T @ truth[:3, :3]).magnitude()
    return np.degrees([rotation_error, np.arccos(min(pose[:3, 3] @ truth[:3, 3] / np.linalg.norm(pose[:3, 3]), 1))])


def test_five_point_solutions_match_poselib():
    rng, found_count = np.random.default_rng(0), 0
    for _ in range(10):
        first, second, truth = draw_two_views(rng, 5, 1.0, noise=0)
        rays = [np.column_stack([each, np.ones(5)]) for each in (first, second)]
        poses = [pose for pose in solve_five_point(*rays) if np.isfinite(pose).all()]
        essentials = poselib.essential_matrix_5pt(*(each / np.linalg.norm(each, axis=1)[:, None] for each in rays))
        for pose in poses:
            essential = np.cross(pose[:3, 3], pose[:3, :3].T).T
            assert max(abs((essential * each).sum()) / np.linalg.norm(each) for each in essentials) > 0.999 * np.sqrt(2)
        found_count += any(np.abs(pose - truth).max() < 1e-3 for pose in poses)
    assert found_count >= 7


@pytest.mark.parametrize(("count", "outlier_count", "baseline"), [(180, 120, 1.0), (700, 300, 0.4), (50, 0, 2.0)])
def test_relative_pose_accuracy_matches_poselib(device, count, outlier_count, baseline):
    rng, errors = np.random.default_rng(1), []
    camera = {"model": "PINHOLE", "width": 640, "height": 480, "params": [500, 500, 320, 240]}
    for _ in range(60):
        *matches, truth = draw_two_views(rng, count, baseline, outlier_count=outlier_count)
        pixels = [500 * each + (320, 240) for each in matches]
        result = cr.estimate_relative_pose(*pixels, 1.5, CAMERA, device=device)
        assert result.success and result.inliers[:count].mean() > 0.95 and result.inliers[count:].sum() < 10
        assert np.linalg.norm(result.pose[:3, 3]) == pytest.approx(1)
        peer = poselib.estimate_relative_pose(
            *pixels, camera, camera, {"max_epipolar_error": 1.5, "min_iterations": 100}, {}
        )[0]
        errors.append([compute_errors_deg(pose, truth) for pose in (result.pose, peer.Rt)])
    actual, expected = np.mean(errors, axis=0)
    assert (actual < 1.1 * expected).all()


def test_covariance_is_consistent(device):
    rng, scores = np.random.default_rng(2), []
    for _ in range(200):
        first, second, truth = draw_two_views(rng, 300, 1.5, outlier_count=50)
        scores.append(
            compute_chi_squared(cr.estimate_relative_pose(first, second, 4e-3, device=device), truth, cr.UnitSE3)
        )
    assert np.mean(scores) == pytest.approx(5, rel=0.25)


def test_epipolar_factor_recovers_translation_sign_from_any_guess(device):
    rng = np.random.default_rng(3)
    for _ in range(50):
        first, second, truth = draw_two_views(rng, 180, 1.0, outlier_count=120)
        pose, problem = cr.States(cr.UnitSE3, make_pose((0, 0, 0), (1, 0, 0))), cr.Problem()
        problem.add(cr.factors.Epipolar(first, second), pose, role=cr.Sampled(3e-3))
        assert cr.RansacGaussNewtonMinimizer(device=device).minimize(problem).success
        assert (compute_errors_deg(pose.values, truth) < (1, 5)).all()


def test_gnc_corrects_negated_translation_guess(device):
    first, second, truth = draw_two_views(np.random.default_rng(4), 200, 1.0)
    pose, problem = cr.States(cr.UnitSE3, truth * [1, 1, 1, -1] * [[1], [1], [1], [-1]]), cr.Problem()
    problem.add(cr.factors.Epipolar(first, second), pose, role=cr.Sampled(4e-3))
    assert cr.GncMinimizer(device=device).minimize(problem).success
    assert (compute_errors_deg(pose.values, truth) < (0.3, 1)).all()


def test_relative_pose_rejects_points_behind_cameras(device):
    rng, truth = np.random.default_rng(5), make_pose((0.05, -0.1, 0.02), (0.6, 0, 0.8))
    points = rng.uniform((-3, -3, 4), (3, 3, 12), (200, 3)) * np.repeat([1, -1], [150, 50])[:, None]
    first, second = (project_points(pose, points) + rng.normal(0, 5e-4, (200, 2)) for pose in (np.eye(4), truth))
    result = cr.estimate_relative_pose(first, second, 2.5e-3, device=device)
    np.testing.assert_array_equal(result.inliers, np.arange(200) < 150)


@pytest.mark.parametrize("outlier_count", [0, 100])
def test_pure_rotation_is_degenerate(device, outlier_count):
    rng = np.random.default_rng(6)
    for _ in range(30):
        first, second, _ = draw_two_views(rng, 200, 0.0, outlier_count=outlier_count)
        assert cr.estimate_relative_pose(first, second, 3e-3, device=device).summary.termination == "degenerate"


def test_relative_pose_fails_for_random_matches(device):
    rng = np.random.default_rng(7)
    for copy_count in (1, 3):
        first, second = rng.uniform(-0.5, 0.5, (2, 100, 2)).repeat(copy_count, axis=1)
        result = cr.estimate_relative_pose(first, second, 3e-3, device=device, max_hypotheses=4000)
        assert result.summary.termination == "no_consensus" and not result.inliers.any()


def test_relative_pose_solves_batch_with_two_cameras(device):
    rng, other_camera = np.random.default_rng(8), np.array([[900.0, 0, 600], [0, 880, 400], [0, 0, 1]])
    first, second, truths = map(
        np.array, zip(*(draw_two_views(rng, 100, 1.5, outlier_count=30) for _ in range(4)), strict=True)
    )
    pixels = 500 * first + (320, 240), second * (900, 880) + (600, 400)
    result = cr.estimate_relative_pose(*pixels, 2.5, (CAMERA, other_camera), device=device)
    assert result.success.all() and result.covariance.shape == (4, 5, 5)
    assert np.max(list(map(compute_errors_deg, result.pose, truths))) < 1.5


def test_relative_pose_raises_for_fewer_than_five_matches():
    with pytest.raises(ValueError, match=r"sample size \(5\)"):
        cr.estimate_relative_pose(np.zeros((4, 2)), np.zeros((4, 2)), 1e-3, device="cpu")
