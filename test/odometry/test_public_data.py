"""Accuracy on public recordings and paths. With -s, each test prints its metrics."""

import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation
from simulated_sequence import (
    BODY_T_LEFT,
    CORRECT,
    SHIFTED,
    SWAPPED,
    FaultInterval,
    SimulatedSequence,
    get_statuses,
)

import cunls_ros as cr
from cunls_ros.datasets import Trajectory, open_sequence
from cunls_ros.evaluation.metrics import compare_trajectories


def test_odometry_is_accurate_on_euroc_stereo_pairs(shared_data):
    sequence = open_sequence(shared_data / "euroc_mh01_stereo_imu")
    tracker, odometry = cr.Tracker(sequence.rig), cr.Odometry(sequence.rig)
    for component in tracker, odometry:
        component.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
    estimates = [
        odometry.process(tracker.track(frame.stamp_ns, frame.left, frame.right)) for frame in sequence.frames()
    ]
    stamps_ns, poses, covariances = (
        np.array([getattr(estimate, name) for estimate in estimates])
        for name in ("stamp_ns", "world_T_body", "covariance")
    )
    ate_m = compare_trajectories(Trajectory(stamps_ns, poses), covariances, sequence.ground_truth).metrics["ate_m"]
    print(f"ATE {ate_m:.4f} m")
    assert ate_m < 0.005
    assert get_statuses(estimates[20:]) == {cr.Status.TRACKING}


@pytest.mark.parametrize("seed", [11])
def test_odometry_is_accurate_on_simulation_of_cunls_inertial_example(shared_data, seed):
    """That example's rates, noise, biases and corruption, on 82 m of a TartanAir path traversed in 129 s."""
    rows = np.loadtxt(next((shared_data / "tartanair_v1_trajectories/soulcity/Easy").rglob("*.txt")))
    rows = rows[: np.linalg.norm(np.diff(rows[:, :3], axis=0), axis=1).cumsum().searchsorted(82) + 2]
    angles = np.unwrap(Rotation.from_quat(rows[:, 3:]).as_euler("ZYX"), axis=0)
    z_up = np.c_[angles, rows[:, :3]] * (-1, -1, 1, 1, -1, -1)
    faults = (
        FaultInterval(12, 27, swapped_fraction=0.15, shifted_fraction=0.35),
        FaultInterval(40, 43, is_blackout=True),
        FaultInterval(55, 70, swapped_fraction=0.75),
        FaultInterval(swapped_fraction=0.1),
    )
    noise = cr.ImuNoise(gyro_noise_density=2e-3, accel_noise_density=2e-2)
    sequence = SimulatedSequence(
        129,
        CubicSpline(np.linspace(0, 129, len(rows)), z_up),
        cr.Rig(cr.Camera(320, 320, 320, 320, 640, 640), BODY_T_LEFT, imu_noise=noise),
        faults,
        seed,
        frame_hz=10,
        imu_hz=100,
        track_count=300,
        ranges=(2, 20),
        imu_noise=noise,
        bias=(0.010, -0.008, 0.012, 0.08, -0.06, 0.10),
        has_bias_walk=False,
    )
    estimates = sequence.run_odometry()
    error_m = np.linalg.norm(sequence.compute_errors(estimates)[-1, 3:])
    correct, swapped, shifted = (
        sequence.get_inlier_fraction(estimates, label) for label in (CORRECT, SWAPPED, SHIFTED)
    )
    print(f"final error {error_m:.3f} m; inliers: {correct:.1%} correct, {swapped:.2%} swapped, {shifted:.2%} shifted")
    assert error_m < 0.003 * 82
    assert correct > 0.85
    assert swapped < 0.002
