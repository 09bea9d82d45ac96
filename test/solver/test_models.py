"""RANSAC recovers each type of model among outliers."""

import cv2
import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.simulation.scenes import (
    NOISE,
    THRESHOLD,
    compute_pose_error,
    draw_pnp_scene,
    draw_pose,
    is_pose_correct,
    make_pose,
    perturb_pose,
    project_points,
    transform_points,
)


def solve(device, batch, *states, threshold=THRESHOLD, **options):
    problem = cr.Problem()
    problem.add(batch, *states, role=cr.Sampled(threshold))
    summary = cr.RansacGaussNewtonMinimizer(device=device, **options).minimize(problem)
    assert summary.success
    return summary.inlier_mask(batch)


def test_ransac_recovers_pose_and_focal_length(device):
    rng = np.random.default_rng(0)
    scene = draw_pnp_scene(rng, 500, 0.5)
    pose, focal = cr.States(cr.SE3, perturb_pose(scene.truth, rng)), cr.States(cr.Vector(1), [400.0])
    mask = solve(device, cr.factors.FocalPnP(scene.points, 620 * scene.observations), pose, focal, threshold=3)
    assert (
        (mask == scene.inliers).all()
        and is_pose_correct(pose.values, scene.truth)
        and focal.values == pytest.approx(620, abs=1)
    )


def test_ransac_recovers_rig_pose(device):
    rng = np.random.default_rng(1)
    truth, camera_poses = draw_pose(rng), np.array([make_pose([0, 2 * k, 0], [0.2 * k, 0, 0]) for k in range(3)])
    points, observations, _, inliers = zip(
        *(draw_pnp_scene(rng, 100, 0.5, camera_T_rig @ truth) for camera_T_rig in camera_poses), strict=True
    )
    pose = cr.States(cr.SE3, perturb_pose(truth, rng))
    mask = solve(
        device, cr.factors.RigPnP(np.vstack(points), np.vstack(observations), np.repeat(camera_poses, 100, 0)), pose
    )
    assert (mask == np.concatenate(inliers)).all() and is_pose_correct(pose.values, truth)


@pytest.mark.parametrize("start", ["state", "closed_form"])
def test_ransac_homography_matches_opencv(device, start):
    rng = np.random.default_rng(2)
    source = rng.uniform(0, 1500, (400, 2))
    truth = np.array([[0.95, 0.1, 40], [-0.08, 1.1, -25], [1e-4, -5e-5, 1]])
    target = cv2.perspectiveTransform(source[None], truth)[0] + rng.normal(0, 0.5, (400, 2))
    target[200:] = rng.permutation(target[200:] + 30)
    H = cr.States(cr.SL3, np.eye(3))
    mask = solve(device, cr.factors.Homography(source, target), H, threshold=2.5, start=start)
    expected = cv2.findHomography(source[:200], target[:200])[0]
    assert (mask == (np.arange(400) < 200)).all()
    np.testing.assert_allclose(
        *(cv2.perspectiveTransform(source[None], each) for each in (H.values, expected)), atol=0.02
    )


def test_ransac_recovers_relative_pose(device):
    rng = np.random.default_rng(3)
    for direction in (*np.eye(3), *rng.normal(size=(7, 3))):
        truth = make_pose(rng.normal(0, 0.1, 3), direction / np.linalg.norm(direction))
        scene = draw_pnp_scene(rng, 400, 0.4, truth)
        first = project_points(np.eye(4), scene.points) + rng.normal(0, NOISE, (400, 2))
        pose = cr.States(cr.UnitSE3, perturb_pose(truth, rng))
        mask = solve(device, cr.factors.Epipolar(first, scene.observations), pose, threshold=4 * NOISE)
        assert mask[scene.inliers].mean() > 0.99 and compute_pose_error(pose.values, truth)[0] < 0.5
        assert np.linalg.norm(pose.values[:3, 3] - truth[:3, 3]) < 0.03


def test_ransac_recovers_similarity(device):
    rng = np.random.default_rng(4)
    source, truth = rng.normal(size=(200, 3)), cr.Sim3.exp([0.3, -0.2, 0.4, 1, 2, -1, 0.5])
    target = transform_points(truth, source) + rng.normal(0, NOISE, (200, 3))
    target[80:] = np.roll(target[80:], 1, axis=0)
    similarity = cr.States(cr.Sim3, np.eye(4))
    mask = solve(device, cr.factors.PointToPoint(source, target), similarity, threshold=6 * NOISE)
    assert (mask == (np.arange(200) < 80)).all() and np.abs(similarity.values - truth).max() < 1e-3


def test_ransac_averages_sampled_priors_on_sl4(device):
    rng = np.random.default_rng(5)
    truth = cr.SL4.exp(rng.normal(0, 0.1, 15))
    means = [cr.SL4.retract(truth, rng.normal(0, 1e-3 if k < 20 else 0.1, 15)) for k in range(40)]
    mean = cr.States(cr.SL4, np.eye(4))
    mask = solve(device, cr.factors.Prior(means), mean, threshold=0.01)
    assert (mask == (np.arange(40) < 20)).all() and np.abs(mean.values - truth).max() < 2e-3
