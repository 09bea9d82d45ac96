"""Checks that recorded IMU samples and a trajectory describe the same motion."""

import numpy as np

from cunls_ros.datasets.synthetic_imu import SPECIFIC_FORCE_AT_REST, evaluate_splines
from cunls_ros.geometry.conversions import compute_rotation_vectors
from cunls_ros.sensors.sequence import Floats, Imu, Stamps, Trajectory

_GYRO_TOLERANCE_RAD_PER_S, _ACCEL_TOLERANCE_M_PER_S2, _RELATIVE_TOLERANCE = 0.05, 0.5, 0.1


def _integrate_samples(values: Floats, stamps_ns: Stamps) -> Floats:
    increments = np.diff(stamps_ns)[:, None] * 1e-9 * (values[1:] + values[:-1]) / 2
    return np.cumsum(np.r_[np.zeros((1, 3)), increments], axis=0)


def _compute_interval_means(values: Floats, stamps_ns: Stamps, knots_ns: Stamps) -> Floats:
    """The mean between consecutive knots, which removes noise and spline ripple."""
    integrals = [np.interp(knots_ns, stamps_ns, axis) for axis in _integrate_samples(values, stamps_ns).T]
    return np.asarray(np.diff(np.column_stack(integrals), axis=0) / (np.diff(knots_ns)[:, None] * 1e-9))


def _compute_median_norm(vectors: Floats) -> float:
    return float(np.median(np.linalg.norm(vectors, axis=1)))


def validate_imu(imu: Imu, trajectory: Trajectory) -> tuple[Imu, tuple[str, ...]]:
    """Returns the samples and notes on their correction. Raises ValueError if they contradict `trajectory`.

    One of TartanAir's generators adds gravity with the opposite sign, which is corrected.
    """
    is_covered = (imu.stamps_ns[0] <= trajectory.stamps_ns) & (trajectory.stamps_ns <= imu.stamps_ns[-1])
    knots_ns, poses = trajectory.stamps_ns[is_covered], trajectory.world_T_body[is_covered]
    if len(poses) < 3:
        return imu, ()
    intervals_s = np.diff(knots_ns)[:, None] * 1e-9
    rates = compute_rotation_vectors(np.asarray(np.linalg.solve(poses[:-1], poses[1:]), np.float64)) / intervals_s
    error = _compute_median_norm(_compute_interval_means(imu.gyro, imu.stamps_ns, knots_ns) - rates)
    if error > _GYRO_TOLERANCE_RAD_PER_S + _RELATIVE_TOLERANCE * _compute_median_norm(rates):
        raise ValueError(f"its gyro differs from the poses' rotation by {np.degrees(error):.0f} deg/s")

    # The acceleration at a pose is the difference of the mean velocities after it and before it.
    imu_velocities = _compute_interval_means(_integrate_samples(imu.accel, imu.stamps_ns), imu.stamps_ns, knots_ns)
    pose_velocities = np.diff(poses[:, :3, 3], axis=0) / intervals_s
    specific_forces, accelerations = (
        2 * np.diff(each, axis=0) / (intervals_s[1:] + intervals_s[:-1]) for each in (imu_velocities, pose_velocities)
    )
    rest_forces = np.einsum("nij,nj->ni", poses[1:-1, :3, :3], specific_forces) - accelerations
    tolerance = _ACCEL_TOLERANCE_M_PER_S2 + _RELATIVE_TOLERANCE * _compute_median_norm(accelerations)
    if (error := _compute_median_norm(rest_forces - SPECIFIC_FORCE_AT_REST)) < tolerance:
        return imu, ()
    if _compute_median_norm(rest_forces + SPECIFIC_FORCE_AT_REST) < tolerance:
        note = "The recorded accelerometer had gravity with the wrong sign, which was corrected from the true poses."
        correction = 2 * evaluate_splines(trajectory, imu.stamps_ns)[0].inv().apply(SPECIFIC_FORCE_AT_REST)
        return Imu(imu.stamps_ns, imu.gyro, imu.accel + correction), (note,)
    raise ValueError(f"its accelerometer differs from the poses' motion by {error:.1f} m/s^2")
