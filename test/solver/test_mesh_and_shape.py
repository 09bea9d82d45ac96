"""Mesh registration and shape alignment without a guess."""

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.backend import build_cubin, get_nvrtc_error
from cunls_ros.simulation.scenes import transform_points
from cunls_ros.simulation.shapes import compute_rotation_error, draw_mesh_matches, draw_shape_matches, draw_uniform_pose
from cunls_ros.solver.global_gnc import get_gnc_minimizer
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.program import plan_program
from cunls_ros.solver.program_codegen import generate_kernel_source
from cunls_ros.solver.registration import create_mesh_problem
from cunls_ros.solver.shape import create_shape_problem

THRESHOLD_M, THRESHOLD_PX = 0.04, 4.0
make_rng = np.random.default_rng


def compute_mesh_distances(pose, points, lines, planes):
    offsets = [transform_points(pose, group[0]) - group[1] for group in (points, lines, planes)]
    return (
        np.linalg.norm(offsets[0], axis=1),
        np.linalg.norm(np.cross(offsets[1], lines[2]), axis=1) / np.linalg.norm(lines[2], axis=1),
        np.abs((offsets[2] * planes[2]).sum(axis=1)) / np.linalg.norm(planes[2], axis=1),
    )


def test_register_mesh_succeeds_at_80_percent_outliers(device):
    success_count = 0
    for seed in range(20):
        scene = draw_mesh_matches(make_rng(seed), 0.8)
        result = cr.register_mesh(*scene.matches, threshold=THRESHOLD_M, device=device)
        success_count += result.success and compute_rotation_error(result.pose, scene.truth) < 3
        for mask, distances in zip(result.inliers, compute_mesh_distances(result.pose, *scene.matches), strict=True):
            np.testing.assert_array_equal(mask, (distances <= THRESHOLD_M) & result.success)
    assert success_count >= 19


@pytest.mark.parametrize("counts", [(30, 0, 0), (0, 60, 0), (0, 0, 200), (5, 5000, 20000)])
def test_register_mesh_accepts_any_mix_of_matches_with_large_offsets(device, counts):
    scene, offsets = draw_mesh_matches(make_rng(1), 0.4, counts), np.array([[4e5, 5e6, 100], [-3e6, 6e5, 2e3]])
    groups = [(a + offsets[0], b + offsets[1], *rest) if len(a) else None for a, b, *rest in scene.matches]
    result = cr.register_mesh(*groups, threshold=THRESHOLD_M, device=device)
    assert [len(mask) for mask in result.inliers] == list(counts)
    assert np.concatenate(result.inliers)[scene.inliers].mean() > 0.95
    assert compute_rotation_error(result.pose, scene.truth) < 3


def test_register_mesh_rejects_invalid_and_extreme_rows(device):
    scene = draw_mesh_matches(make_rng(2), 0.3)
    points, lines, planes = scene.matches
    points[0][0], lines[2][0], planes[2][0], planes[1][1] = np.nan, 0, 0, np.inf
    points[0][1], lines[0][1], planes[0][2] = 1e3, -1e6, 1e12
    result = cr.register_mesh(points, lines, planes, threshold=THRESHOLD_M, device=device)
    assert compute_rotation_error(result.pose, scene.truth) < 2
    assert not np.concatenate([mask[:2] for mask in result.inliers]).any()


def test_register_mesh_succeeds_with_distant_outliers(device):
    for seed in range(10):
        scene = draw_mesh_matches(rng := make_rng(seed), 0.5)
        for (source, *_), inliers in zip(scene.matches, np.split(scene.inliers, [40, 120]), strict=True):
            source[~inliers] += rng.uniform(-100, 100, ((~inliers).sum(), 3))
        assert (
            compute_rotation_error(
                cr.register_mesh(*scene.matches, threshold=THRESHOLD_M, device=device).pose, scene.truth
            )
            < 3
        )


def test_align_shape_is_invariant_to_units(device):
    points, pixels = draw_shape_matches(make_rng(5), 0.5).matches
    plain = cr.align_shape(points, pixels, THRESHOLD_PX, device=device)
    for unit in (1e-4, 1e4):
        result = cr.align_shape((points + 100) * unit, pixels / unit, THRESHOLD_PX / unit, device=device)
        np.testing.assert_array_equal(result.inliers, plain.inliers)
        assert result.scale * unit**2 == pytest.approx(plain.scale, rel=1e-4)


@pytest.mark.parametrize(
    "wall_count", [1, 2, 3], ids=["slides in the plane", "slides along the edge", "has four poses"]
)
def test_register_mesh_fails_if_planes_do_not_determine_pose(device, wall_count):
    rng = make_rng(3)
    normals = np.eye(3)[np.arange(90) % wall_count]
    source = transform_points(draw_uniform_pose(rng), rng.uniform(0, 1, (90, 3)) * (1 - normals))
    result = cr.register_mesh(planes=(source, np.zeros((90, 3)), normals), threshold=THRESHOLD_M, device=device)
    assert result.summary.termination == "degenerate"
    np.testing.assert_array_equal(result.pose, np.eye(4))


def test_mesh_and_shape_solvers_fail_for_noise(device):
    for seed in range(10):
        rng = make_rng(seed)
        assert not cr.register_mesh(*draw_mesh_matches(rng, 1).matches, threshold=THRESHOLD_M, device=device).success
        assert not cr.align_shape(
            rng.normal(size=(50, 3)), rng.uniform(0, 300, (50, 2)), THRESHOLD_PX, device=device
        ).success


@pytest.mark.parametrize("has_uniform_outliers", [False, True])
def test_align_shape_succeeds_at_70_percent_outliers(device, has_uniform_outliers):
    success_count = 0
    for seed in range(20):
        (points, pixels), truth, inliers = draw_shape_matches(rng := make_rng(seed), 0.7)
        if has_uniform_outliers:
            pixels[~inliers] = rng.uniform(0, 640, (35, 2))
        result = cr.align_shape(points, pixels, THRESHOLD_PX, device=device)
        success_count += result.success and compute_rotation_error(result.pose, truth) < 3
        errors = np.linalg.norm(result.scale * points @ result.rotation[:2].T + result.shift - pixels, axis=1)
        np.testing.assert_array_equal(result.inliers, (errors <= THRESHOLD_PX) & result.success)
    assert success_count >= 19


def test_align_shape_result_and_covariance_match_scipy(device):
    (points, pixels), *_ = draw_shape_matches(make_rng(4), 0.5)
    result = cr.align_shape(points, pixels, 2 * THRESHOLD_PX, device=device)
    assert np.linalg.det(result.rotation) == pytest.approx(1)

    def residuals(step):
        rotation = result.rotation @ Rotation.from_rotvec(step[:3]).as_matrix()
        observed = result.scale * np.exp(step[5]) * points @ rotation[:2].T + result.shift + step[3:5]
        return (observed - pixels)[result.inliers].ravel()

    fit = least_squares(residuals, np.full(6, 0.01))
    np.testing.assert_allclose(fit.x, 0, atol=1e-4)
    variance = 2 * fit.cost / (len(fit.fun) - 6)
    np.testing.assert_allclose(result.covariance, variance * np.linalg.inv(fit.jac.T @ fit.jac), rtol=1e-2, atol=1e-9)


def test_align_shape_fails_for_planar_shape_or_coincident_pixels(device):
    for seed in range(5):
        (points, pixels), truth, _ = draw_shape_matches(rng := make_rng(seed), 0)
        flat, noise = points * (1, 1, 0), rng.normal(0, 1, pixels.shape)
        for matches in ((flat, flat @ truth[:, :3].T + noise), (points, noise), (points, 0 * noise)):
            assert not cr.align_shape(*matches, THRESHOLD_PX, device=device).success


def test_invalid_input_raises_descriptive_error():
    rows = np.ones((9, 3))
    for call, message in (
        (lambda: cr.register_mesh(threshold=1), "fewer sampled factors"),
        (lambda: cr.register_mesh(rows, threshold=1), r"points must be a tuple .* \(source, target\)"),
        (lambda: cr.register_mesh(planes=(rows, rows), threshold=1), "normals"),
        (lambda: cr.register_mesh(lines=(rows, rows, rows[1:]), threshold=1), "shapes disagree"),
        (lambda: cr.register_mesh((rows, rows), threshold=1, method="ransac"), "method must be"),
        (lambda: cr.align_shape(rows, rows, 1), "pixels must have the shape"),
        (lambda: cr.align_shape(rows, rows[:, :2], -1), "threshold must be positive"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def make_points_problem():
    problem = cr.Problem()
    problem.add(cr.factors.PointToPoint(*np.zeros((2, 9, 3))), cr.States(cr.SE3, np.eye(4)), role=cr.Sampled(1))
    return (problem,)


@pytest.mark.parametrize("make", [make_points_problem, create_mesh_problem, create_shape_problem])
def test_registration_kernel_compiles_for_jetson(make):
    if problem := get_nvrtc_error():
        pytest.skip(problem)
    program = plan_program(Layout(make()[0], True), get_gnc_minimizer("gnc-tls", "cpu")._variant)[0]
    assert build_cubin(generate_kernel_source(program), "87").read_bytes().startswith(b"\x7fELF")
