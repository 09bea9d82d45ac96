import cv2
import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.simulation.scenes import (
    NOISE,
    THRESHOLD,
    compute_pose_error,
    draw_cloud_scene,
    draw_pnp_scene,
    is_pose_correct,
    make_pose,
    perturb_pose,
    project_points,
    transform_points,
)


@pytest.mark.parametrize(
    "scene_options",
    [
        {"outlier_ratio": 0},
        {"outlier_ratio": 0.5},
        {"outlier_ratio": 0.9},
        {"is_planar": True},
        {"outlier_ratio": 0.45, "is_coherent": True},
    ],
    ids=str,
)
def test_estimate_pose_recovers_pose_and_inliers_without_guess(device, scene_options):
    rng = np.random.default_rng(1)
    for seed in range(10):
        scene = draw_pnp_scene(rng, 1000, **scene_options)
        result = cr.estimate_pose(scene.points, scene.observations, THRESHOLD, device=device, seed=seed)
        assert result.success and is_pose_correct(result.pose, scene.truth)
        assert result.inliers[scene.inliers].mean() >= 0.99
        assert result.inliers[~scene.inliers].mean() <= 0.02 if scene.inliers.mean() < 1 else result.inliers.all()


@pytest.mark.parametrize("count", [4, 33, 5000, 70_000])
def test_estimate_pose_matches_scipy_optimum_of_its_inliers(device, count):
    scene = draw_pnp_scene(np.random.default_rng(count), count, 0.3 * (count > 4), noise=2e-3 if count > 4 else 1e-4)
    result = cr.estimate_pose(scene.points, scene.observations, THRESHOLD, device=device)
    errors = np.linalg.norm(project_points(result.pose, scene.points) - scene.observations, axis=1)
    is_unambiguous = np.abs(errors - THRESHOLD) > 1e-6
    np.testing.assert_array_equal(result.inliers[is_unambiguous], errors[is_unambiguous] <= THRESHOLD)
    points, observed = scene.points[result.inliers], scene.observations[result.inliers]
    fit = least_squares(
        lambda x: (project_points(make_pose(x[:3], x[3:]) @ result.pose, points) - observed).ravel(), np.zeros(6)
    )
    assert np.abs(fit.x).max() < 2e-5
    assert result.summary.final_cost == pytest.approx(fit.cost, rel=1e-2)
    assert result.summary.num_inliers == result.inliers.sum()


def test_estimate_pose_is_deterministic_for_seed(device):
    scene = draw_pnp_scene(np.random.default_rng(2), 20_000, 0.7)
    first, second = (cr.estimate_pose(*scene[:2], THRESHOLD, device=device, seed=5) for _ in range(2))
    assert first.pose.tobytes() == second.pose.tobytes() and (first.inliers == second.inliers).all()


def test_result_is_unchanged_by_later_calls(device):
    rng = np.random.default_rng(3)
    scene = draw_pnp_scene(rng)
    result = cr.estimate_pose(*scene[:2], THRESHOLD, device=device)
    cr.estimate_pose(*draw_pnp_scene(rng, 500)[:2], 2 * THRESHOLD, device=device)
    assert is_pose_correct(result.pose, scene.truth) and (result.inliers == scene.inliers).all()
    assert result.summary.inlier_ratio == 0.7


def test_estimate_pose_succeeds_with_wrong_guess(device):
    rng = np.random.default_rng(4)
    scene = draw_pnp_scene(rng)
    result = cr.estimate_pose(*scene[:2], THRESHOLD, perturb_pose(scene.truth, rng, 3.0, 20.0), device=device)
    assert result.success and is_pose_correct(result.pose, scene.truth)


@pytest.mark.parametrize(("count", "threshold"), [(8, 5e-3), (100, 5e-3), (100, 5e-2), (2000, 5e-3), (2000, 5e-2)])
def test_estimate_pose_fails_and_returns_guess_for_noise(device, count, threshold):
    rng = np.random.default_rng(5)
    for _ in range(3):
        scene = draw_pnp_scene(rng, count, 1.0)
        result = cr.estimate_pose(*scene[:2], threshold, scene.truth, device=device)
        assert not result.success and result.summary.termination == "no_consensus"
        assert (result.pose == scene.truth).all() and not result.inliers.any()
        assert np.isinf(np.diag(result.covariance)).all()


@pytest.mark.parametrize("extent", [(1, 0.3, 0.5), (0, 0, 0)], ids=["a line", "one point"])
def test_solvers_fail_for_degenerate_geometry(device, extent):
    rng = np.random.default_rng(6)
    points = np.array([0.2, 0.1, 5]) + rng.uniform(-1, 1, (200, 1)) * extent
    observations = project_points(np.eye(4), points) + rng.normal(0, NOISE, (200, 2))
    assert not cr.estimate_pose(points, observations, THRESHOLD, np.eye(4), device=device).success
    assert not cr.register_points(points, points + rng.normal(0, NOISE, (200, 3)), 0.01, device=device).success


def test_solvers_fail_if_only_noise_gives_full_rank(device):
    rng = np.random.default_rng(16)
    for _ in range(10):
        at_one_pixel = rng.normal(0.1, NOISE, (200, 2))
        assert not cr.estimate_pose(draw_pnp_scene(rng, 200).points, at_one_pixel, THRESHOLD, device=device).success
        source, target = rng.uniform(-1, 1, (200, 1)) * (1, 0.3, 0.5) + rng.normal(0, 0.01, (2, 200, 3))
        assert not cr.register_points(source, target, 0.06, device=device).success


@pytest.mark.parametrize(("count", "copies"), [(5, 40), (100, 2), (100, 5), (1000, 10)])
def test_solvers_ignore_duplication_of_matches(device, count, copies):
    rng = np.random.default_rng(count)
    for rows in (np.repeat(np.arange(count), copies), np.tile(np.arange(count), copies)):
        noise, scene = draw_pnp_scene(rng, count, 1.0), draw_pnp_scene(rng, 2 * count, 0.2)
        assert not cr.estimate_pose(*(each[rows] for each in noise[:2]), THRESHOLD, device=device).success
        assert not cr.register_points(*rng.normal(size=(2, count, 3))[:, rows], 0.05, device=device).success
        rows = np.append(rows, rows + count)
        result = cr.estimate_pose(*(each[rows] for each in scene[:2]), THRESHOLD, device=device)
        assert result.success and (result.inliers == scene.inliers[rows]).all()


def test_register_points_fails_for_noise_with_wide_threshold(device):
    rng = np.random.default_rng(17)
    assert not any(cr.register_points(*rng.random((2, 500, 3)), t, device=device).success for t in [0.15] * 60)


def test_estimate_pose_rejects_nan_rows_and_points_behind_camera(device):
    scene = draw_pnp_scene(np.random.default_rng(7), 200, 0)
    scene.points[:40], scene.observations[40:60, 0], scene.points[60:70] = np.nan, np.nan, np.inf
    scene.points[70:100] = transform_points(
        np.linalg.inv(scene.truth), -transform_points(scene.truth, scene.points[70:100])
    )
    result = cr.estimate_pose(*scene[:2], THRESHOLD, device=device)
    assert is_pose_correct(result.pose, scene.truth)
    np.testing.assert_array_equal(result.inliers, np.arange(200) >= 100)


def test_result_is_invariant_to_large_coordinate_offsets(device):
    rng, far = np.random.default_rng(8), np.array([4.5e5, 5.4e6, 300])
    scene = draw_pnp_scene(rng)
    near = cr.estimate_pose(*scene[:2], THRESHOLD, device=device)
    result = cr.estimate_pose(scene.points + far, scene.observations, THRESHOLD, device=device)
    assert max(compute_pose_error(result.pose @ make_pose(np.zeros(3), far), near.pose)) < 1e-4
    np.testing.assert_allclose(result.covariance[:3, :3], near.covariance[:3, :3], rtol=1e-2, atol=1e-12)

    source, target, _, inliers = draw_cloud_scene(rng)
    near, result = (cr.register_points(source + o, target - 2 * o, 0.05, device=device) for o in (0, far))
    assert (
        np.abs(transform_points(result.pose, source + far) + 2 * far - transform_points(near.pose, source)).max() < 1e-5
    )
    assert result.inliers[inliers].all()


def test_estimate_pose_succeeds_with_outliers_across_large_map(device):
    rng = np.random.default_rng(9)
    for _ in range(5):
        scene = draw_pnp_scene(rng, 500, 0.7)
        scene.points[~scene.inliers] = rng.uniform(0, 2e4, (350, 3))
        result = cr.estimate_pose(*scene[:2], THRESHOLD, device=device)
        assert result.success and is_pose_correct(result.pose, scene.truth)


@pytest.mark.parametrize("threshold", [THRESHOLD, 2.45 * NOISE])
def test_estimate_pose_covariance_is_consistent(device, threshold):
    rng, scores = np.random.default_rng(10), []
    for _ in range(300):
        scene = draw_pnp_scene(rng, 200, 0.3)
        result = cr.estimate_pose(*scene[:2], threshold, device=device)
        error = cr.SE3.local(result.pose, scene.truth)
        scores.append(error @ np.linalg.solve(result.covariance, error))
    assert np.mean(scores) == pytest.approx(6, rel=0.2)


def test_estimate_pose_accepts_distorted_pixels(device):
    scene = draw_pnp_scene(np.random.default_rng(11))
    K, distortion = np.array([[460.0, 0, 370], [0, 455, 250], [0, 0, 1]]), (-0.28, 0.07, 2e-4, 2e-5)
    rays = np.column_stack([scene.observations, np.ones(300)])
    for camera, coefficients in (
        (K, np.zeros(4)),
        (cr.Camera(460, 455, 370, 250, 752, 480, "radtan", distortion), distortion),
    ):
        pixels = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), K, np.array(coefficients))[0][:, 0]
        result = cr.estimate_pose(scene.points, pixels, 2.3, camera=camera, device=device)
        assert is_pose_correct(result.pose, scene.truth) and (result.inliers == scene.inliers).all()


def test_estimate_pose_accepts_any_float_type_and_stride(device):
    scene = draw_pnp_scene(np.random.default_rng(12))
    table = np.asfortranarray(np.column_stack(scene[:2]))[::-1]
    for points, observations in (
        (table[:, :3], table[:, 3:].astype("f2")),
        (table[:, :3].tolist(), table[:, 3:].astype(">f4")),
    ):
        result = cr.estimate_pose(points, observations, THRESHOLD, device=device)
        np.testing.assert_array_equal(result.inliers, scene.inliers[::-1])


def test_quality_sampling_succeeds_where_uniform_sampling_fails(device):
    rng = np.random.default_rng(13)
    scene = draw_pnp_scene(rng, 2000, 0.98)
    quality = scene.inliers * 2.5 + rng.normal(size=2000)
    plain, guided = (
        cr.estimate_pose(*scene[:2], THRESHOLD, quality=q, device=device, max_hypotheses=1000) for q in (None, quality)
    )
    assert not plain.success and guided.success and is_pose_correct(guided.pose, scene.truth)


def test_estimate_pose_solves_batch_of_problems(device):
    rng = np.random.default_rng(14)
    scenes = [draw_pnp_scene(rng, 100, outliers) for outliers in (0.2, 1.0, 0.5, 0.0, 0.7)]
    points, observations, truths, inliers = map(np.array, zip(*scenes, strict=True))
    result = cr.estimate_pose(points, observations, THRESHOLD, device=device)
    assert result.success.tolist() == [True, False, True, True, True]
    np.testing.assert_array_equal(result.inliers, inliers)
    assert list(map(is_pose_correct, result.pose, truths)) == result.success.tolist()
    single = cr.estimate_pose(points[2], observations[2], THRESHOLD, device=device)
    np.testing.assert_allclose(result.covariance[2], single.covariance, rtol=0.02, atol=1e-11)


@pytest.mark.parametrize("outliers", [0, 0.5, 0.9])
def test_register_points_matches_scipy_optimum_of_its_inliers(device, outliers):
    source, target, _, inliers = draw_cloud_scene(np.random.default_rng(15), 500, outliers)
    result = cr.register_points(source, target, 0.05, device=device)
    assert result.success and result.inliers[inliers].all()
    a, b = source[result.inliers], target[result.inliers]
    rotation = Rotation.align_vectors(b - b.mean(0), a - a.mean(0))[0]
    np.testing.assert_allclose(
        result.pose, make_pose(rotation.as_rotvec(), b.mean(0) - rotation.apply(a.mean(0))), atol=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"threshold": 0}, "threshold"),
        ({"threshold": np.nan}, "threshold"),
        ({"observations": np.zeros((9, 2))}, "shapes disagree"),
        ({"observations": np.zeros((10, 3))}, "observations"),
        ({"points": np.zeros((2, 3)), "observations": np.zeros((2, 2))}, "sample size"),
        ({"points": np.zeros((0, 3)), "observations": np.zeros((0, 2))}, "sample size"),
        ({"points": [["a"] * 3] * 10}, "real numbers"),
        ({"initial": 2 * np.eye(4)}, "last row"),
        ({"initial": np.diag([1, 1, -1, 1])}, "reflection"),
        ({"camera": np.zeros((3, 3))}, "camera"),
        ({"device": "gpu"}, "device"),
        ({"quality": np.ones(3)}, "qualities"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        cr.estimate_pose(
            **{"points": np.ones((10, 3)), "observations": np.zeros((10, 2)), "threshold": 0.1} | overrides
        )


@pytest.mark.skipif(cr.backend.get_cuda_error() is None, reason="this machine has a GPU")
def test_cuda_device_raises_without_gpu():
    with pytest.raises(RuntimeError, match="cuda"):
        cr.estimate_pose(np.ones((10, 3)), np.zeros((10, 2)), 0.1, device="cuda")
