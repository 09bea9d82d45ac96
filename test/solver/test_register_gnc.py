"""register_points with graduated non-convexity, against SciPy's closed form on the true inliers."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.simulation.scenes import draw_cloud_scene, make_pose, transform_points
from cunls_ros.simulation.shapes import (
    compute_rotation_error,
    draw_cloud_matches,
    draw_uniform_pose,
    scale_to_unit_cube,
)

THRESHOLD = 0.04


@pytest.fixture
def register(device):
    def call(source, target, threshold=THRESHOLD, method="gnc-tls", **options):
        return cr.register_points(source, target, threshold, method, device=device, **options)

    return call


def solve_kabsch(source, target):
    rotation = Rotation.align_vectors(target - target.mean(axis=0), source - source.mean(axis=0))[0]
    return make_pose(rotation.as_rotvec(), target.mean(axis=0) - rotation.apply(source.mean(axis=0)))


def compute_distances(pose, source, target):
    return np.linalg.norm(transform_points(pose, source) - target, axis=1)


@pytest.mark.parametrize("method", ["gnc-tls", "gnc-gm"])
@pytest.mark.parametrize(("count", "outliers"), [(12, 0), (100, 0.8), (1000, 0.95), (70000, 0.95)])
def test_registration_is_least_squares_fit_of_its_inliers(register, method, count, outliers):
    for seed in range(5):
        source, target, truth, inliers = draw_cloud_scene(np.random.default_rng(seed), count, outliers)
        result = register(source, target, method=method, seed=seed)
        assert result.success
        assert compute_rotation_error(result.pose, truth) < 2
        assert result.inliers[inliers].mean() > 0.9
        np.testing.assert_array_equal(result.inliers, compute_distances(result.pose, source, target) <= THRESHOLD)
        np.testing.assert_allclose(result.pose, solve_kabsch(source[result.inliers], target[result.inliers]), atol=2e-4)


@pytest.mark.parametrize("method", ["gnc-tls", "gnc-gm"])
@pytest.mark.parametrize(("count", "outliers"), [(100, 0.8), (1000, 0.95)])
def test_registration_succeeds_on_stanford_bunny(register, shared_data, method, count, outliers):
    path = shared_data / "correspondences/bunny/bun_zipper_res3.ply"
    bunny = scale_to_unit_cube(np.loadtxt(path, skiprows=12, max_rows=1889)[:, :3])
    for seed in range(20):
        scene = draw_cloud_matches(np.random.default_rng(seed), bunny, count, outliers)
        result = register(*scene.matches, method=method)
        assert result.success
        assert compute_rotation_error(result.pose, scene.truth) < 3


def test_registration_reaches_inlier_count_of_published_pose(register, shared_data):
    directory = shared_data / "correspondences/rigid_pose_example"
    source, target = np.hsplit(np.loadtxt(directory / "rigid_pose_example_points.txt"), 2)
    truth = np.loadtxt(directory / "rigid_pose_example_gt.txt")
    result = register(source, target, 0.1)
    assert result.inliers.sum() >= (compute_distances(truth, source, target) <= 0.1).sum()
    assert compute_rotation_error(result.pose, truth) < 5


@pytest.mark.parametrize(
    "rotation_vector", [(0, 0, 0), (np.pi, 0, 0), (0, np.pi, 0), (0, 0, np.pi), np.full(3, np.pi / 3**0.5)]
)
def test_horn_solver_is_exact_at_180_degrees_on_planar_cloud(register, rotation_vector):
    source, truth = (
        np.random.default_rng(0).normal(size=(40, 3)) * (1, 1, 0),
        make_pose(np.array(rotation_vector), (1, 2, 3)),
    )
    result = register(source, transform_points(truth, source), final_iterations=0, max_attempts=1)
    assert result.inliers.all()
    np.testing.assert_allclose(result.pose, truth, atol=1e-5)


def test_clique_pruning_succeeds_where_plain_gnc_fails(register):
    plain = pruned = 0
    for seed in range(10):
        source, target, truth, _ = draw_cloud_scene(np.random.default_rng(seed), 1000, 0.98)

        def solve_weighted(weights, source=source, target=target):
            a, b = (np.average(cloud, axis=0, weights=weights + 1e-12) for cloud in (source, target))
            rotation = Rotation.align_vectors(target - b, source - a, weights + 1e-12)[0]
            pose = make_pose(rotation.as_rotvec(), b - rotation.apply(a))
            return pose, compute_distances(pose, source, target)

        plain += compute_rotation_error(cr.GncMinimizer().graduate(solve_weighted, 1000, THRESHOLD).model, truth) < 3
        pruned += compute_rotation_error(register(source, target, max_attempts=1).pose, truth) < 3
    assert plain <= 5
    assert pruned == 10


def test_registration_ignores_larger_mirror_image_and_duplicates(register):
    source, target, truth, _ = draw_cloud_scene(np.random.default_rng(1), 1000, 0)
    target[150:600] = transform_points(truth, source[150:600] * (1, 1, -1) + (0, 0, 5))
    target[600:] = np.random.default_rng(2).normal(size=(400, 3))
    source[900:] = target[900:] = 0
    result = register(source, target)
    assert compute_rotation_error(result.pose, truth) < 1
    assert result.inliers[:150].mean() > 0.95


def test_registration_selects_larger_of_two_motions(register):
    for seed in range(30):
        larger, smaller = (
            draw_cloud_scene(rng := np.random.default_rng(seed), 1500, 0.5),
            draw_cloud_scene(rng, 1200, 0.5),
        )
        result = register(*(np.vstack([smaller[k], larger[k]]) for k in (0, 1)))
        assert compute_rotation_error(result.pose, larger[2]) < 1


def test_registration_fails_and_returns_guess_for_noise_or_line(register):
    rng = np.random.default_rng(3)
    for count in (3, 10, 100, 3000):
        result = register(*rng.uniform(-1, 1, (2, count, 3)))
        assert result.summary.termination == "no_consensus"
        assert not result.inliers.any()
    line, guess = np.outer(rng.normal(size=50), (1, 2, 3)), draw_uniform_pose(rng)
    for source in (line, np.ones((50, 3)), np.full((50, 3), np.nan)):
        result = register(source, source + 1, initial=guess)
        assert not result.success
        assert np.isinf(np.diag(result.covariance)).all()
        np.testing.assert_array_equal(result.pose, guess)


def test_registration_rejects_non_finite_rows(register):
    source, target, truth, _ = draw_cloud_scene(np.random.default_rng(4), 20000, 0.8)
    is_missing = np.arange(20000) % 50 > 0
    source[is_missing, 0], target[:500:50], target[500:1000:50] = np.nan, np.inf, 1e30
    result = register(source, target)
    assert compute_rotation_error(result.pose, truth) < 1
    assert not result.inliers[is_missing].any()
    assert not result.inliers[:1000].any()


@pytest.mark.parametrize("outlier_range_m", [0, 1e6])
def test_result_is_invariant_to_large_coordinate_offsets(register, outlier_range_m):
    rng = np.random.default_rng(5)
    source, target, _, inliers = draw_cloud_scene(rng, 500, 0.8)
    near = register(source, target)
    offsets = np.array([[4e5, 5e6, 100], [-3e6, 6e5, 2e3]])
    outlier_offsets = rng.uniform(-outlier_range_m, outlier_range_m, (2, 500, 3)) * ~(inliers | near.inliers)[:, None]
    far = register(source + offsets[0] + outlier_offsets[0], target + offsets[1] + outlier_offsets[1])
    np.testing.assert_array_equal(far.inliers, near.inliers)
    np.testing.assert_allclose(
        transform_points(far.pose, source + offsets[0]) - offsets[1], transform_points(near.pose, source), atol=1e-4
    )


def test_registration_in_float64_resolves_nanometer_noise(register):
    source, target, truth, inliers = draw_cloud_scene(np.random.default_rng(6), 200, 0.7, noise=1e-10)
    result = register(source, target, 1e-9, dtype=np.float64)
    np.testing.assert_array_equal(result.inliers, inliers)
    np.testing.assert_allclose(result.pose, truth, atol=1e-9)


def test_registration_covariance_is_consistent(register):
    squares = []
    for seed in range(200):
        source, target, truth, _ = draw_cloud_scene(np.random.default_rng(seed), 200, 0.7)
        result = register(source, target)
        error = cr.SE3.local(result.pose, truth)
        squares.append(error @ np.linalg.solve(result.covariance, error))
    assert np.mean(squares) == pytest.approx(6, rel=0.15)


def test_quality_ranking_finds_inliers_that_uniform_subset_misses(register):
    rng = np.random.default_rng(7)
    source, target, truth, inliers = draw_cloud_scene(rng, 50000, 0.998)
    assert not register(source, target).success
    result = register(source, target, quality=rng.normal(size=50000) + 3 * inliers)
    assert compute_rotation_error(result.pose, truth) < 1


def test_batched_registration_equals_single_calls(register):
    scenes = [
        draw_cloud_scene(np.random.default_rng(seed), 300, outliers) for seed, outliers in enumerate((0.5, 1, 0.9))
    ]
    batched = register(*(np.array([scene[k] for scene in scenes]) for k in (0, 1)))
    assert batched.success.tolist() == [True, False, True]
    for scene, pose, inliers in zip(scenes, batched.pose, batched.inliers, strict=True):
        single = register(*scene[:2])
        np.testing.assert_array_equal(pose, single.pose)
        np.testing.assert_array_equal(inliers, single.inliers)


def test_registration_returns_gpu_mask_for_gpu_arrays(register, device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    import cupy

    source, target, *_ = draw_cloud_scene(np.random.default_rng(8), 20000, 0.9)
    result = register(cupy.asarray(source), cupy.asarray(target))
    assert result.success
    np.testing.assert_array_equal(result.inliers.get(), register(source, target).inliers)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (9, {"method": "gnc"}, "method must be"),
        (9, {"threshold": 0}, "threshold must be positive"),
        (9, {"mu_step": 1}, "mu_step"),
        (9, {"max_attempts": 0}, "max_attempts"),
        (2, {}, "fewer sampled factors"),
    ],
)
def test_invalid_input_raises_descriptive_error(register, rows, options, message):
    with pytest.raises(ValueError, match=message):
        register(np.ones((rows, 3)), np.ones((rows, 3)), **options)
