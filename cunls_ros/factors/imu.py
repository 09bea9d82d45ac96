"""Preintegrated IMU measurements between two states, and the random walk of the IMU's biases.

A bias has six entries, the gyro's then the accelerometer's. Poses are world_T_body; velocities are in the world frame.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, Table, field
from cunls_ros.factors.base import factor
from cunls_ros.geometry import SE3, SO3, Array, Vector, make_homogeneous
from cunls_ros.geometry.linearize import compute_jacobian, convert_to_tangents, symmetrize, whiten

PREINTEGRATED_SIZE = 160


class PreintegratedImu(NamedTuple):
    """The fields of a preintegrated row: the body's motion in its first frame, without gravity or initial velocity."""

    seconds: Any
    rotation: Array
    velocity: Array
    position: Array
    gravity: Array  # in the world frame
    bias: Array  # the linearization point, subtracted from the measurements
    bias_jacobian: Array  # 9x6; here and in the covariance the order is rotation, position, velocity
    covariance: Array  # 9x9

    @classmethod
    def from_row(cls, row: Array) -> "PreintegratedImu":
        """The fields are views of `row`."""
        rotation, bias_jacobian, covariance = row[1:10].reshape(3, 3), row[25:79].reshape(9, 6), row[79:].reshape(9, 9)
        return cls(row[0], rotation, row[10:13], row[13:16], row[16:19], row[19:25], bias_jacobian, covariance)

    def to_row(self) -> Array:
        return np.concatenate(self, axis=None)

    def predict(self, pose: Array, velocity: Array, bias: Array) -> tuple[Array, Array]:
        """The pose and velocity at the end, from those at the start. A new bias is corrected for to first order."""
        R, t = pose[:3, :3], self.seconds
        correction = self.bias_jacobian @ (bias - self.bias)
        position = pose[:3, 3] + velocity * t + self.gravity * (t * t / 2) + R @ (self.position + correction[3:6])
        end_velocity = velocity + self.gravity * t + R @ (self.velocity + correction[6:])
        return make_homogeneous(R @ SO3.retract(self.rotation, correction[:3]), position), end_velocity


def integrate(row: Array, dt: Any, measurement: Array, variances: Array) -> Array:
    """Traces one midpoint step. `variances` are those of this step's mean gyro and accelerometer measurements."""
    previous = PreintegratedImu.from_row(row)
    rate, force = np.split(measurement - previous.bias, 2)
    half_rotation = SO3.exp(rate * (dt / 2))
    mid_rotation = previous.rotation @ half_rotation
    rotation, delta_velocity = mid_rotation @ half_rotation, mid_rotation @ force * dt
    position_velocity = np.concatenate(
        [previous.position + (previous.velocity + delta_velocity / 2) * dt, previous.velocity + delta_velocity]
    )

    inputs = (
        (SO3, previous.rotation),
        (Vector(3), previous.position),
        (Vector(3), previous.velocity),
        (Vector(6), measurement),
    )
    jacobians = np.concatenate(
        [
            convert_to_tangents(rotation, compute_jacobian(rotation, *inputs)),
            compute_jacobian(position_velocity, *inputs),
        ]
    )
    A, B = jacobians[:, :9], jacobians[:, 9:]
    covariance = A @ previous.covariance @ A.T + B * np.repeat(variances, 3) @ B.T
    covariance[3:6, 3:6] += np.eye(3) * (variances[1] * dt**4 / 12)  # noise within the step, which keeps the rank full
    return previous._replace(
        seconds=previous.seconds + dt,
        rotation=rotation,
        position=position_velocity[:3],
        velocity=position_velocity[3:],
        bias_jacobian=A @ previous.bias_jacobian - B,
        covariance=symmetrize(covariance),
    ).to_row()


IDENTITY_MOTION = PreintegratedImu(0.0, np.eye(3), *map(np.zeros, (3, 3, 3, 6, 54, 81))).to_row()
_kernels = KernelGroup()


class _Measurements(Table):
    seconds = field()
    measurement = field(6)
    variances = field(2)


class _Integral(Record):
    row = field(PREINTEGRATED_SIZE, default=IDENTITY_MOTION)


@_kernels.sequential
def _integrate_measurement(step: _Measurements, integral: _Integral) -> None:
    integral.row = integrate(integral.row, step.seconds, step.measurement, step.variances)


def preintegrate(
    seconds: ArrayLike,
    gyro: ArrayLike,
    accel: ArrayLike,
    *,
    gyro_noise_density: float,
    accel_noise_density: float,
    bias: ArrayLike = (0.0,) * 6,
    gravity: ArrayLike = (0.0, 0.0, -9.81),
) -> NDArray[np.float64]:
    """Returns one row of data for `Imu` from n steps: their durations and midpoint measurements (n, 3), in SI units."""
    gyro, accel = np.asarray(gyro, np.float64), np.asarray(accel, np.float64)
    if gyro.shape != accel.shape or gyro.shape[1:] != (3,) or not len(gyro):
        raise ValueError(f"gyro and accel must have the shape (n, 3) with n > 0, got {gyro.shape} and {accel.shape}")
    if np.size(seconds) not in (1, len(gyro)):
        raise ValueError(f"seconds must be a number or have the shape ({len(gyro)},), got {np.shape(seconds)}")
    for name, value, shape in ("bias", bias, (6,)), ("gravity", gravity, (3,)):
        if np.shape(value) != shape:
            raise ValueError(f"{name} must have the shape {shape}, got {np.shape(value)}")
    steps = np.broadcast_to(np.asarray(seconds, np.float64).ravel(), len(gyro))
    densities = np.array([gyro_noise_density, accel_noise_density])
    if not (steps > 0).all():
        raise ValueError(f"seconds must be positive, got {steps.min()}")
    if not (densities > 0).all():
        raise ValueError(f"gyro_noise_density and accel_noise_density must be positive, got {densities.tolist()}")
    table, integral = _Measurements(len(steps)), _Integral()
    table.values[:, : len(steps)] = np.column_stack([steps, gyro, accel, densities**2 / steps[:, None]]).T
    start = PreintegratedImu.from_row(row := np.asarray(integral.row))
    start.gravity[:], start.bias[:] = gravity, bias
    _integrate_measurement(table, integral)
    if not np.isfinite(row).all():
        raise ValueError("seconds, gyro, accel, the noise densities, bias and gravity must be finite")
    return row


@factor(SE3, Vector(3), SE3, Vector(3), Vector(6), shapes=((PREINTEGRATED_SIZE,),), precise=True, whitened=True)
def Imu(pose: Array, velocity: Array, next_pose: Array, next_velocity: Array, bias: Array, motions: Array) -> Array:
    """Constrains two poses and velocities, and the bias between them, by a row from `preintegrate`."""
    motion = PreintegratedImu.from_row(motions)
    expected_pose, expected_velocity = motion.predict(pose, velocity, bias)
    errors = (
        SO3.local(expected_pose[:3, :3], next_pose[:3, :3]),
        (next_pose[:3, 3] - expected_pose[:3, 3]) @ pose[:3, :3],
        (next_velocity - expected_velocity) @ pose[:3, :3],
    )
    return whiten(motion.covariance, np.concatenate(errors))


@factor(Vector(6), Vector(6), shapes=((6,),), precise=True, whitened=True)
def BiasWalk(bias: Array, next_bias: Array, sigmas: Array) -> Array:
    """`sigmas` are each axis's random-walk density times the square root of the interval in seconds."""
    return (next_bias - bias) / sigmas
