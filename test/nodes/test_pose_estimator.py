"""The pose node's logic, against the ground truth and the scatter of repeated trials."""

import numpy as np
import pytest
from numpy.lib.recfunctions import unstructured_to_structured
from scipy.spatial.transform import Rotation
from sensor_simulator import make_pose

from cunls_ros.geometry import Camera
from cunls_ros.nodes.pose_estimator import PoseEstimator, PoseSettings, PoseWithCovariance

CAMERA = Camera(400, 400, 320, 240, 640, 480, "radtan", (-0.2, 0.05, 0, 0))
MAP_T_SENSOR, OBJECT_T_SENSOR = make_pose((4.5e5, 5.3e6, 40), (-80, 5, 130)), make_pose((1, -2, 0.5), (20, -40, 70))


def make_cloud(model_T_sensor, fields, seed, count=120, outlier_count=40):
    rng = np.random.default_rng(seed)
    local = rng.uniform((-1.5, -1.2, 3), (1.5, 1.2, 6), (count, 3))
    observations, sigma = {
        "u v": (CAMERA.project(local), 0.7),
        "xn yn": (local[:, :2] / local[:, 2:], 1.2e-3),
        "sensor_x sensor_y sensor_z": (local, 0.01),
    }[fields]
    observations = observations + rng.normal(0, sigma, observations.shape)
    observations[:outlier_count] = np.roll(observations[:outlier_count], 1, axis=0)
    points = local @ model_T_sensor[:3, :3].T + model_T_sensor[:3, 3]
    return unstructured_to_structured(np.c_[points, observations], names=["x", "y", "z", *fields.split()])


def compute_error(result, truth):
    """In ROS's order and axes."""
    return np.r_[(result - truth)[:3, 3], Rotation.from_matrix(result[:3, :3] @ truth[:3, :3].T).as_rotvec()]


def get_case_poses(output):
    return (MAP_T_SENSOR,) * 2 if output == "sensor" else (OBJECT_T_SENSOR, np.linalg.inv(OBJECT_T_SENSOR))


@pytest.mark.parametrize("output", ["sensor", "object"])
@pytest.mark.parametrize("fields", ["u v", "xn yn", "sensor_x sensor_y sensor_z"])
def test_pose_estimator_gives_correct_pose_mask_and_covariance(device, output, fields):
    estimator = PoseEstimator(PoseSettings(device, output))
    (model_T_sensor, truth) = get_case_poses(output)
    nees_values = []
    for seed in range(60):
        result, inliers = estimator.estimate(make_cloud(model_T_sensor, fields, seed), CAMERA)
        assert inliers[40:].mean() > 0.95 and inliers[:40].sum() <= 1
        nees_values.append((error := compute_error(result.pose, truth)) @ np.linalg.solve(result.covariance, error))
    assert 4.5 < np.mean(nees_values) < 8


@pytest.mark.parametrize("output", ["sensor", "object"])
def test_pose_estimator_fuses_prior_along_constrained_axes(output):
    estimator = PoseEstimator(PoseSettings("cpu", output, use_prior=True))
    (model_T_sensor, truth) = get_case_poses(output)
    rows, prior = make_cloud(model_T_sensor, "xn yn", 0), truth.copy()
    prior[:3, 3] += (0.003, 0.06, -0.06)
    result, inliers = estimator.estimate(rows, None, PoseWithCovariance(prior, np.diag([1e-8, 1, 1, 0.1, 0.1, 0.1])))
    assert compute_error(result.pose, truth)[0] == pytest.approx(0.003, abs=3e-4)
    assert np.abs(compute_error(result.pose, truth)).max() < 0.03
    assert result.covariance[0, 0] == pytest.approx(1e-8, rel=0.3)
    assert inliers[40:].mean() > 0.95


@pytest.mark.parametrize("count", [0, 2, 120])
def test_pose_estimator_gives_no_pose_for_too_few_or_only_wrong_matches(count):
    rows = make_cloud(OBJECT_T_SENSOR, "xn yn", 0, count, outlier_count=count)
    result, inliers = PoseEstimator(PoseSettings("cpu")).estimate(rows, None)
    assert result is None
    assert inliers.tolist() == [False] * count


def test_pose_estimator_reports_missing_fields_and_intrinsics():
    estimator, rows = PoseEstimator(PoseSettings("cpu")), make_cloud(OBJECT_T_SENSOR, "u v", 0)
    with pytest.raises(ValueError, match="need a CameraInfo"):
        estimator.estimate(rows, None)
    with pytest.raises(ValueError, match="it has u, x, y, z"):
        estimator.estimate(rows[["x", "y", "z", "u"]], CAMERA)
