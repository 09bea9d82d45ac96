"""The double-sphere, extended unified, omnidirectional and FOV models against their published inverses."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from planar_scene import compute_drift_px, make_rig, make_sinusoidal_path, track_sequence
from simulated_sequence import STEREO, SimulatedSequence, make_pose

import cunls_ros as cr

# Lenses with a field of view of 120 to 190 degrees.
CAMERAS = {
    "ds": cr.Camera(158, 159, 255, 257, 512, 512, "ds", (-0.17, 0.59)),
    "ds with positive xi": cr.Camera(380, 381, 255, 257, 512, 512, "ds", (0.6, 0.45)),
    "eucm": cr.Camera(191, 192, 255, 257, 512, 512, "eucm", (0.63, 1.04)),
    "omni": cr.Camera(535, 537, 255, 257, 512, 512, "omni", (1.8, -0.06, 0.17, 1e-3, -2e-3)),
    "omni without distortion": cr.Camera(400, 401, 255, 257, 512, 512, "omni", (0.9,)),
    "fov": cr.Camera(178, 179, 255, 257, 512, 512, "fov", (0.93,)),
}
MODEL_NAMES = ["ds", "eucm", "omni", "fov"]


def unproject_closed_form(camera, pixels):
    """Unit rays by the inverses in Usenko et al., 2018. OpenCV removes the omni model's distortion."""
    m = (pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    if len(camera.distortion) == 5:
        criteria = cv2.TERM_CRITERIA_COUNT, 200, 0
        m = cv2.undistortPoints(m[:, None], np.eye(3), np.array(camera.distortion[1:]), criteria=criteria)[:, 0]
    r2 = (m * m).sum(axis=1)
    if camera.model == "fov":
        (w,), radius = camera.distortion, np.sqrt(r2)
        rays = np.c_[m * (np.sin(radius * w) / (2 * radius * np.tan(w / 2)))[:, None], np.cos(radius * w)]
    elif camera.model == "eucm":
        alpha, beta = camera.distortion
        rays = np.c_[m, (1 - beta * alpha**2 * r2) / (alpha * np.sqrt(1 - (2 * alpha - 1) * beta * r2) + 1 - alpha)]
    else:
        xi, alpha = camera.distortion if camera.model == "ds" else (camera.distortion[0], 0)
        z = (1 - alpha**2 * r2) / (alpha * np.sqrt(1 - (2 * alpha - 1) * r2) + 1 - alpha)
        rays = np.c_[m, z] * ((z * xi + np.sqrt(z * z + (1 - xi**2) * r2)) / (z * z + r2))[:, None] - (0, 0, xi)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


@pytest.mark.parametrize("name", CAMERAS)
def test_projection_and_unprojection_match_closed_form_inverse(name):
    camera, pixels = CAMERAS[name], np.random.default_rng(0).uniform(0, 512, (3000, 2))
    with np.errstate(invalid="ignore"):
        rays = unproject_closed_form(camera, pixels)
    is_visible = rays[:, 2] > np.cos(np.radians(85))
    assert is_visible.mean() > 0.8
    assert_allclose(camera.project(3 * rays[is_visible]), pixels[is_visible], atol=1e-7)
    assert_allclose(camera.normalize(pixels[is_visible]), (rays[:, :2] / rays[:, 2:])[is_visible], atol=1e-6)
    assert np.isnan(camera.normalize(pixels[~(rays[:, 2] > 0)])).all()


@pytest.mark.parametrize("name", CAMERAS)
def test_jacobian_at_principal_point_is_paraxial_focal_length(name):
    camera = CAMERAS[name]
    angle = np.arcsin(unproject_closed_form(camera, np.array([[camera.cx + 1e-3, camera.cy]]))[0, 0])
    assert camera.fx * camera.paraxial_scale == pytest.approx(1e-3 / angle, rel=1e-5)
    point, jacobian = camera.unproject([camera.cx, camera.cy])
    assert_allclose(point, 0, atol=1e-12)
    assert_allclose(jacobian[0], np.diag([camera.fx, camera.fy]) * camera.paraxial_scale, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "distortion", "message"),
    [
        ("ds", (0.1, 1.5), "alpha of the ds model must be between 0.0 and 1.0, got 1.5"),
        ("eucm", (0.5, -1), "beta of the eucm model"),
        ("omni", (-0.2,), "xi of the omni model"),
        ("fov", (53,), "w of the fov model"),
    ],
)
def test_coefficient_out_of_range_is_rejected(model, distortion, message):
    with pytest.raises(ValueError, match=message):
        cr.Camera(200, 200, 256, 256, 512, 512, model, distortion)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_estimate_pose_recovers_true_pose(name):
    camera, rng, camera_T_world = CAMERAS[name], np.random.default_rng(1), make_pose((0.2, -0.1, 0.3), (0.5, 0.1, -0.2))
    pixels = rng.uniform(100, 412, (200, 2))
    points = unproject_closed_form(camera, pixels) * rng.uniform(2, 6, (200, 1))
    points = (points - camera_T_world[:3, 3]) @ camera_T_world[:3, :3]
    pixels[:50] = rng.uniform(100, 412, (50, 2))
    result = cr.estimate_pose(points, pixels, 2.0, camera=camera, device="cpu")
    assert result.success
    assert_allclose(result.pose, camera_T_world, atol=1e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_tracker_follows_true_points(device, name):
    camera, poses = replace(CAMERAS[name], cx=160, cy=120, width=321, height=243), make_sinusoidal_path(10)
    frames = track_sequence(cr.Tracker(make_rig(camera), cr.Config(max_features=100), device), poses)
    errors_px = compute_drift_px(camera, poses, frames)
    assert len(errors_px) > 50 and np.median(errors_px) < 0.1
    assert np.isfinite(frames[-1].right_pixels).mean() > 0.75


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_odometry_is_accurate_only_with_true_model(name):
    camera = replace(CAMERAS[name], cx=200, cy=150, width=400, height=300)
    run = SimulatedSequence(4, rig=replace(STEREO, left=camera, right=camera), ranges=(1.5, 4))
    pinhole = replace(camera, model="pinhole", distortion=())
    error_m = run.get_max_error_m(run.run_odometry())
    assert error_m < 0.04
    assert run.get_max_error_m(run.run_odometry(rig=replace(run.rig, left=pinhole, right=pinhole))) > 3 * error_m
