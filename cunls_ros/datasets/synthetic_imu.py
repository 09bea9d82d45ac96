"""IMU samples computed from poses."""

from typing import Any

import numpy as np
import scipy  # imports its submodules on first use, which keeps them off the path of a recorded IMU

from cunls_ros.sensors.rig import ImuNoise
from cunls_ros.sensors.sequence import Floats, Imu, Stamps, Trajectory

# The noise and biases of cuNLS's inertial example.
NOISE = ImuNoise(gyro_noise_density=2e-3, accel_noise_density=2e-2)
GYRO_BIAS, ACCEL_BIAS = np.array([0.010, -0.008, 0.012]), np.array([0.08, -0.06, 0.10])
RATE_HZ = 100
SPECIFIC_FORCE_AT_REST = np.array([0.0, 0.0, 9.81])  # in the world frame


def evaluate_splines(trajectory: Trajectory, stamps_ns: Stamps) -> tuple[Any, Floats, Floats]:
    """Returns world_R_body, the body-frame angular velocity and the world-frame acceleration."""
    knots_s, times_s = ((each - trajectory.stamps_ns[0]) * 1e-9 for each in (trajectory.stamps_ns, stamps_ns))
    transform, poses = scipy.spatial.transform, trajectory.world_T_body
    rotation_spline = transform.RotationSpline(knots_s, transform.Rotation.from_matrix(poses[:, :3, :3]))
    position_spline = scipy.interpolate.CubicSpline(knots_s, poses[:, :3, 3])
    return rotation_spline(times_s), rotation_spline(times_s, 1), position_spline(times_s, 2)


def make_imu(trajectory: Trajectory, seed: int, rate_hz: float = RATE_HZ) -> Imu:
    """Samples from the first pose to the last, with white noise and constant biases."""
    duration_ns = int(trajectory.stamps_ns[-1] - trajectory.stamps_ns[0])
    sample_count = max(round(duration_ns * 1e-9 * rate_hz), 1) + 1
    stamps_ns = trajectory.stamps_ns[0] + np.linspace(0, duration_ns, sample_count).round().astype(np.int64)
    world_R_body, gyro, acceleration = evaluate_splines(trajectory, stamps_ns)
    accel = world_R_body.inv().apply(acceleration + SPECIFIC_FORCE_AT_REST)
    noise = np.random.default_rng(seed).normal(0, np.sqrt(rate_hz), (sample_count, 6))
    return Imu(
        stamps_ns,
        gyro + GYRO_BIAS + NOISE.gyro_noise_density * noise[:, :3],
        accel + ACCEL_BIAS + NOISE.accel_noise_density * noise[:, 3:],
    )
