"""The convex relaxations verify the kernels' search, and SciPy's search verifies the relaxations."""

import sys

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.simulation.scenes import draw_cloud_scene, make_pose, transform_points
from cunls_ros.simulation.shapes import compute_rotation_error, draw_mesh_matches, draw_shape_matches
from cunls_ros.solver import registration_forms
from cunls_ros.solver.interface import Header

pytest.importorskip("clarabel")
make_rng = np.random.default_rng


def test_certificate_accepts_results_and_rejects_perturbed_poses():
    rotation = make_pose((0, 0.02, 0), (0, 0, 0))
    for seed in range(3):
        cloud = draw_cloud_scene(make_rng(seed), 300, 0.8)[:2]
        mesh, shape = draw_mesh_matches(make_rng(seed), 0.7).matches, draw_shape_matches(make_rng(seed), 0.6).matches
        for result, certify, matches in (
            (cr.register_points(*cloud, 0.04, "gnc-tls"), cr.certify_registration, [cloud]),
            (cr.register_mesh(*mesh, threshold=0.04), cr.certify_registration, mesh),
            (cr.align_shape(*shape, 4), cr.certify_shape, shape),
        ):
            certificate = certify(result.pose, *matches, inliers=result.inliers)
            assert certificate.is_optimal
            assert certificate.lower_bound <= certificate.cost == pytest.approx(2 * result.summary.final_cost, rel=1e-3)
            np.testing.assert_allclose(certificate.optimum, result.pose, atol=1e-3 * np.abs(result.pose).max())
            assert not certify(result.pose @ rotation, *matches, inliers=result.inliers).is_optimal


def get_inlier_cost(result):
    """Also defined after a failure: with a threshold that accepts every row, all minima are tied."""
    return result.summary._records[0, Header.INLIER_COST]


def test_registration_reaches_global_minimum_among_several(device):
    for seed in range(40):
        mesh = draw_mesh_matches(make_rng(seed), 0.5, (seed % 2, 1, 8), noise=0.05).matches
        bound = cr.certify_registration(np.eye(4), *mesh).lower_bound
        result = cr.register_mesh(*mesh, threshold=10, device=device, max_attempts=1, final_iterations=0)
        assert get_inlier_cost(result) == pytest.approx(bound, rel=2e-3, abs=1e-6)
        shape = draw_shape_matches(make_rng(seed), 0.3, 6, noise=5).matches
        bound = cr.certify_shape(np.eye(2, 4), *shape).lower_bound
        assert get_inlier_cost(cr.align_shape(*shape, 1e4, device=device, max_attempts=1)) == pytest.approx(
            bound, rel=2e-3
        )


def test_lower_bound_matches_scipy_multistart_and_rejects_local_minima():
    source, target, normals = planes = draw_mesh_matches(make_rng(0), 0, (0, 0, 9), noise=0.02).matches[2]

    def residuals(x):
        return ((transform_points(make_pose(x[:3], x[3:]), source) - target) * normals).sum(1) / np.linalg.norm(
            normals, axis=1
        )

    starts = Rotation.random(20, random_state=0).as_rotvec()
    fits = sorted((least_squares(residuals, [*start, 0, 0, 0]) for start in starts), key=lambda fit: fit.cost)
    best, local_minimum = (
        cr.certify_registration(make_pose(f.x[:3], f.x[3:]), planes=planes) for f in (fits[0], fits[-1])
    )
    assert best.is_optimal
    assert not local_minimum.is_optimal
    assert local_minimum.lower_bound == pytest.approx(2 * fits[0].cost, rel=1e-3)
    assert compute_rotation_error(local_minimum.optimum, make_pose(fits[0].x[:3], fits[0].x[3:])) < 0.1


def test_spiral_rotations_cover_so3():
    starts = Rotation.from_matrix([registration_forms.get_spiral_rotation(k, 32) for k in range(32)]).as_quat()
    nearest = np.abs(Rotation.random(5000, random_state=0).as_quat() @ starts.T).max(axis=1)
    assert np.degrees(2 * np.arccos(nearest.min())) < 80


def test_invalid_input_raises_descriptive_error(monkeypatch):
    cloud = tuple(make_rng(0).normal(size=(2, 9, 3)))
    for pose, points, inliers, message in (
        (np.eye(3), cloud, None, "shape"),
        (np.diag([1, 1, -1, 1]), cloud, None, "reflection"),
        (np.diag([0.5, 0.5, 0.5, 1]), cloud, None, "orthonormal"),
        (np.eye(4), cloud, np.ones(8, bool), "shapes disagree"),
        (np.eye(4), cloud, np.zeros(9, bool), "at least 3 inliers"),
        (np.eye(4), (cloud[0] * np.nan, cloud[1]), None, "finite"),
    ):
        with pytest.raises(ValueError, match=message):
            cr.certify_registration(pose, points, inliers=inliers)
    monkeypatch.setitem(sys.modules, "clarabel", None)
    with pytest.raises(RuntimeError, match=r"\[certify\]"):
        cr.certify_registration(np.eye(4), cloud)
