import json

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import Trajectory
from cunls_ros.evaluation.masks import score_masks
from cunls_ros.evaluation.metrics import compare_trajectories
from cunls_ros.evaluation.results import Results
from cunls_ros.odometry import Estimate, Status
from cunls_ros.simulation.simulator import generate_flight_poses

FRAME_COUNT = 2000
STAMPS_NS = 1_403_636_579_063_555_584 + np.arange(FRAME_COUNT) * 50_000_000
TRUTH = Trajectory(STAMPS_NS, generate_flight_poses(np.arange(FRAME_COUNT) / 20, np.random.default_rng(0)))
SIGMAS = np.array([0.001, 0.002, 0.004, 0.01, 0.03, 0.02])
COVARIANCES = np.tile(np.diag(SIGMAS**2), (FRAME_COUNT, 1, 1))


def make_poses(tangents):
    result = np.tile(np.eye(4), (len(tangents), 1, 1))
    result[:, :3, :3], result[:, :3, 3] = Rotation.from_rotvec(tangents[:, :3]).as_matrix(), tangents[:, 3:]
    return result


def test_metrics_match_known_noise_in_different_world_frame():
    noise = np.random.default_rng(1).normal(0, SIGMAS, (FRAME_COUNT, 6))
    noise[0] = 0
    estimated = make_poses(np.array([[0, 0, 2.0, 5, -3, 1]])) @ TRUTH.world_T_body @ np.linalg.inv(make_poses(noise))
    metrics = compare_trajectories(Trajectory(STAMPS_NS, estimated), COVARIANCES, TRUTH).metrics
    centered = [each[:, :3, 3] - each[:, :3, 3].mean(axis=0) for each in (estimated, TRUTH.world_T_body)]
    assert metrics["ate_m"] == pytest.approx(Rotation.align_vectors(*centered)[1] / np.sqrt(FRAME_COUNT))
    assert metrics["nees"] == pytest.approx(((noise[1:] / SIGMAS) ** 2).sum(axis=1).mean())
    assert metrics["final_error_m"] == pytest.approx(np.linalg.norm(noise[-1, 3:]))
    assert metrics["relative_error_deg"] == pytest.approx(np.degrees(np.sqrt(2 * (SIGMAS[:3] ** 2).sum())), rel=0.05)


def test_relative_error_equals_constant_drift_rate():
    estimated = TRUTH.world_T_body.copy()
    estimated[:, 0, 3] += 0.03 * np.arange(FRAME_COUNT) / 20
    assert compare_trajectories(Trajectory(STAMPS_NS, estimated), COVARIANCES, TRUTH).metrics[
        "relative_error_m"
    ] == pytest.approx(0.03)


def compare_straight_paths(true_x_m, estimated_x_m):
    tangents = np.zeros((2, len(true_x_m), 6))
    tangents[..., 3] = true_x_m, estimated_x_m
    truth, estimate = (Trajectory(STAMPS_NS[: len(true_x_m)], make_poses(each)) for each in tangents)
    return compare_trajectories(estimate, COVARIANCES[: len(truth)], truth).metrics


def test_drift_is_mean_error_per_length_over_kitti_segments():
    # The segments start at frames 0, 10, 20 and 30 for 100 m, and at frame 0 for 200 m.
    # Only those from frames 0 and 10 span the 2 m jump.
    true_x_m = 3.0 * np.arange(70)
    metrics = compare_straight_paths(true_x_m, true_x_m + 2 * (np.arange(70) > 15))
    assert metrics["drift_percent"] == pytest.approx(100 * (2 / 100 + 2 / 100 + 2 / 200) / 5)


def test_drift_equals_scale_error_and_needs_path_over_100_m():
    true_x_m = 0.5 * np.arange(FRAME_COUNT)
    assert compare_straight_paths(true_x_m, 1.02 * true_x_m)["drift_percent"] == pytest.approx(2, rel=0.005)
    assert "drift_percent" not in compare_straight_paths(true_x_m[:200], true_x_m[:200])


def test_nees_includes_world_tilt_only_with_imu():
    tilted = Trajectory(STAMPS_NS, make_poses(np.array([[0.1, 0, 0, 0, 0, 0]])) @ TRUTH.world_T_body)
    assert compare_trajectories(tilted, COVARIANCES, TRUTH, has_imu=True).metrics["nees"] > 100
    assert compare_trajectories(tilted, COVARIANCES, TRUTH, has_imu=False).metrics["nees"] < 1e-9


def test_metrics_exclude_frames_without_ground_truth():
    rows = np.r_[100:501:2, 700:901:2]
    metrics = compare_trajectories(TRUTH, COVARIANCES, Trajectory(STAMPS_NS[rows], TRUTH.world_T_body[rows])).metrics
    assert metrics["scored_frames"] == 401 + 201
    assert metrics["ate_m"] < 1e-3


def test_mask_scores_exclude_first_observations(tmp_path):
    rows = [(1, 1, 0), (1, 2, 0), (1, 3, 0), (2, 1, 1), (2, 2, 1), (2, 3, 0), (3, 1, 1), (3, 2, 0), (3, 3, 0)]
    np.savetxt(tmp_path / "inliers.csv", rows, "%d", ",", header="timestamp_ns,id,inlier", comments="")
    np.save(tmp_path / "labels.npy", [0, 0, 1, 0, 1, 0, 0, 0, 3])
    scores = score_masks(tmp_path / "inliers.csv", tmp_path / "labels.npy")
    assert scores == pytest.approx({"precision": 2 / 3, "recall": 0.5, "kept_of_label_1": 1, "kept_of_label_3": 0})


def make_estimate(index):
    velocity, rate, gyro_bias, accel_bias = np.arange(12.0).reshape(4, 3)
    head = int(STAMPS_NS[index]), Status.TRACKING, TRUTH.world_T_body[index], velocity, rate, gyro_bias, accel_bias
    mask = np.array([7, 3]), np.array([True, False]), np.zeros((2, 3))
    return Estimate(*head, COVARIANCES[0], np.eye(3), *mask, 0.002, faults=("imu_gap: bridged",))


def test_results_write_all_files(tmp_path):
    with Results(tmp_path, TRUTH, [r"a note with $\bad{$ mathtext"], {"source": "$x_$ 数"}) as results:
        for index in range(5):
            results.add(make_estimate(index))
    names = ["inliers.csv", "report.json", "report.png", "states.csv", "trajectory.tum"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert (tmp_path / "trajectory.tum").read_text().startswith("1403636579.063555584 ")
    rows = np.loadtxt(tmp_path / "trajectory.tum")
    assert_allclose(Rotation.from_quat(rows[:, 4:]).as_matrix(), TRUTH.world_T_body[:5, :3, :3], atol=1e-8)
    assert_allclose(rows[:, 1:4], TRUTH.world_T_body[:5, :3, 3], atol=1e-9)
    lines = (tmp_path / "inliers.csv").read_text().splitlines()
    assert lines[:3] == ["timestamp_ns,id,inlier", f"{STAMPS_NS[0]},7,1", f"{STAMPS_NS[0]},3,0"]
    state = np.genfromtxt(tmp_path / "states.csv", delimiter=",", names=True, dtype=None, encoding="ascii")[4]
    columns = ["timestamp_ns", "status", "velocity_z", "gyro_bias_x", "accel_bias_y", "cov_y_y"]
    assert state[columns].tolist() == (STAMPS_NS[4], "TRACKING", 2, 6, 10, 0.0009)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["inlier_ratio"], report["solve_ms"]["median"], report["faults"]) == (
        0.5,
        2,
        {"imu_gap": "at 0.0 s, bridged"},
    )
    assert cv2.imread(str(tmp_path / "report.png")).std() > 10


def test_results_are_written_on_interrupt_but_not_on_error(tmp_path):
    for error, frame_count in ((KeyboardInterrupt, 1), (ValueError, 4)):
        with pytest.raises(error), Results(tmp_path, TRUTH) as results:
            for index in range(frame_count):
                results.add(make_estimate(index))
            raise error
        report = json.loads((tmp_path / "report.json").read_text())
        assert (report["frames"], report["interrupted"], len(list(tmp_path.iterdir()))) == (1, True, 5)


def test_results_report_zero_frames_when_empty(tmp_path):
    assert Results(tmp_path, TRUTH).close()["frames"] == 0
