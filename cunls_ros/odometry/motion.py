"""The motion between two times: preintegrated IMU samples, or a constant-velocity model."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cunls_ros import math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, field, flag
from cunls_ros.config import Config
from cunls_ros.factors.base import factor
from cunls_ros.factors.imu import IDENTITY_MOTION, PREINTEGRATED_SIZE, PreintegratedImu, integrate
from cunls_ros.geometry import SE3, SO3, Array, Vector
from cunls_ros.sensors.imu_buffer import ImuBuffer, ImuIntervals
from cunls_ros.sensors.rig import Rig

type _Pair = tuple[float, float]


@dataclass(frozen=True)
class MotionConfig:
    """A pair holds the gyro's value, then the accelerometer's. The noise scales were fitted to EuRoC."""

    max_staleness_s: float = 0.05  # a reading farther than this from every sample is invalid
    max_reading: _Pair = (34.0, 155.0)  # rad/s and m/s^2: just inside the common ranges of 2000 deg/s and 16 g
    reading_change_rate: _Pair = (10.0, 100.0)  # rad/s^2 and m/s^3: error growth of an extrapolated reading
    bias_jump_sigma: _Pair = (0.02, 0.2)  # rad/s and m/s^2: added when the IMU is rejected
    rate_window_s: float = 0.04  # the angular velocity at a keyframe averages this long on each side
    gravity_window_ns: int = 100_000_000  # gravity alignment averages the accelerometer over this duration

    min_noise_density: _Pair = (1e-4, 2e-3)  # rad/s/sqrt(Hz) and m/s^2/sqrt(Hz), added to the data sheet's
    min_random_walk: _Pair = (1e-5, 1e-3)  # rad/s^2/sqrt(Hz) and m/s^3/sqrt(Hz), likewise
    max_noise_density: _Pair = (2e-2, 0.3)  # upper bounds of the adaptive noise, in the same units
    max_random_walk: _Pair = (2e-3, 0.1)
    vibration_to_noise_density: _Pair = (0.8, 0.4)  # ratio
    vibration_to_random_walk: _Pair = (0.1, 0.15)  # 1/s
    acceleration_to_noise_density: float = 0.02  # 1/sqrt(Hz)
    noise_filter_gain: float = 0.3  # per keyframe

    max_velocity_age_ns: int = 100_000_000  # an older body velocity is ignored
    velocity_change_rate: float = 1.0  # m/s^2: error growth of a body velocity with its age


MOTION = MotionConfig()
kernels = KernelGroup()


class MotionFactorData(Record):
    """The data of the factors between a state and its predecessor."""

    motion = field(PREINTEGRATED_SIZE, default=IDENTITY_MOTION)  # a row for `factors.Imu`
    bias_sigmas = field(6, default=1.0)
    body_velocity = field(3)  # measured at the end of the interval
    body_velocity_weights = field(3, 3)  # its square-root information; zero without a measurement


class MotionSegment(MotionFactorData):
    """The factor data of one interval, and statistics of its IMU readings."""

    is_inertial = flag()
    has_body_velocity = flag()
    duration_s = field()
    angular_velocity = field(3)  # at the end
    angular_velocity_variance = field()
    accel_norm = field()  # of the mean accelerometer reading
    staleness_s = field()  # of the last reading
    is_invalid = flag()  # a reading was missing or saturated
    start_gyro_integral, end_gyro_integral = field(4), field(4)  # a duration at that end, and the integral over it
    vibration_sum = field(2)  # of squared second differences, for the gyro and the accelerometer
    vibration_count = field()
    consecutive_count = field()  # of complete sample intervals
    previous_readings = field(2, 6)


class _NoiseModel(Record):
    """Squared densities. In the matrices, rows are white noise and random walk; columns are gyro and accelerometer."""

    nominal, adaptive = field(2, 2), field(2, 2)
    gravity = field()
    rotation_noise, acceleration_noise = field(), field()  # of the constant-velocity model

    def compute_variances(self) -> Array:
        return self.nominal + np.square([MOTION.min_noise_density, MOTION.min_random_walk]) + self.adaptive

    def compute_bias_sigmas(self, duration_s: float) -> Array:
        return math.sqrt(self.compute_variances()[1] * duration_s).repeat(3)


@factor(SE3, Vector(3), shapes=((3,), (3, 3)), precise=True, whitened=True)
def BodyVelocity(pose: Array, velocity: Array, measured: Array, sqrt_information: Array) -> Array:
    return sqrt_information @ (velocity @ pose[:3, :3] - measured)


@kernels.sequential
def _integrate_interval(interval: ImuIntervals, segment: MotionSegment, noise: _NoiseModel) -> None:
    dt, reading, staleness_s = interval.seconds, interval.reading, interval.staleness_s
    is_nonempty, densities, change_rate = dt > 0, noise.compute_variances()[0], np.array(MOTION.reading_change_rate)
    variances = densities / math.maximum(dt, 1e-9) + np.square(change_rate * staleness_s)
    segment.motion = integrate(segment.motion, dt, reading, variances)
    motion, duration_s = PreintegratedImu.from_row(segment.motion), segment.duration_s
    segment.bias_sigmas = noise.compute_bias_sigmas(duration_s)
    segment.accel_norm = math.norm(motion.velocity) / duration_s
    segment.angular_velocity = math.where(is_nonempty, reading[:3] - motion.bias[:3], segment.angular_velocity)
    rate_variance = densities[0] * (segment.vibration_count + 4) / duration_s + (staleness_s * change_rate[0]) ** 2
    segment.angular_velocity_variance = math.where(is_nonempty, rate_variance, segment.angular_velocity_variance)
    segment.staleness_s = math.where(is_nonempty, staleness_s, segment.staleness_s)
    segment.is_invalid |= staleness_s > MOTION.max_staleness_s
    for value, max_value in zip(reading, np.repeat(MOTION.max_reading, 3), strict=True):
        segment.is_invalid |= is_nonempty & (abs(value) > max_value)

    distances_s = interval.end_s - dt, duration_s - interval.end_s
    for integral, distance_s in zip((segment.start_gyro_integral, segment.end_gyro_integral), distances_s, strict=True):
        integral += np.array([1.0, *reading[:3]]) * math.clip(MOTION.rate_window_s - distance_s, 0, dt)
    # A reading is the mean of two samples, so its second difference has the variance of one sample.
    segment.consecutive_count = math.where(interval.is_whole, segment.consecutive_count + 1, 0.0)
    second_difference = reading - 2 * segment.previous_readings[0] + segment.previous_readings[1]
    vibration = np.square(second_difference).reshape(2, 3).sum(axis=1) * (dt / 3)
    segment.vibration_sum = segment.vibration_sum + vibration * (segment.consecutive_count > 2)
    segment.vibration_count += segment.consecutive_count > 2
    segment.previous_readings = np.array([reading, segment.previous_readings[0]])


@kernels.once
def _adapt_noise(segment: MotionSegment, noise: _NoiseModel) -> None:
    vibration = math.maximum(segment.vibration_sum / segment.vibration_count - noise.nominal[0], 0)
    measured = vibration * np.square([MOTION.vibration_to_noise_density, MOTION.vibration_to_random_walk])
    measured[0, 1] += (MOTION.acceleration_to_noise_density * (segment.accel_norm - noise.gravity)) ** 2
    bounded = math.minimum(measured, np.square([MOTION.max_noise_density, MOTION.max_random_walk]))
    noise.adaptive += MOTION.noise_filter_gain * (bounded - noise.adaptive)


@kernels.once
def _set_constant_velocity(segment: MotionSegment, noise: _NoiseModel) -> None:
    """Expresses the model as a row of the IMU factor, with zero gravity, zero readings and white acceleration noise."""
    t, zero = segment.duration_s, np.zeros(3)
    blocks = np.diag([noise.rotation_noise * t, noise.acceleration_noise * t**3 / 3, noise.acceleration_noise * t])
    blocks[1, 2] = blocks[2, 1] = noise.acceleration_noise * t**2 / 2
    rotation = SO3.exp(segment.angular_velocity * t)
    segment.motion = PreintegratedImu(
        t, rotation, zero, zero, zero, np.zeros(6), np.zeros(54), np.kron(blocks, np.eye(3))
    ).to_row()
    segment.bias_sigmas, segment.angular_velocity_variance = noise.compute_bias_sigmas(t), noise.rotation_noise


class MotionModel:
    """Buffers IMU samples and body velocities, and creates motion segments.

    `horizon_ns` is a frame's stamp. Only the samples that this frame waits for are read, so results are causal.
    """

    def __init__(self, rig: Rig, config: Config) -> None:
        self._lead_ns = rig.imu_lead_ns
        names = "gyro_noise_density", "accel_noise_density", "gyro_random_walk", "accel_random_walk"
        self._noise = _NoiseModel(
            nominal=np.square([getattr(config, name) or getattr(rig.imu_noise, name) for name in names]).reshape(2, 2),
            gravity=config.gravity,
            rotation_noise=config.motion_turn_density**2,
            acceleration_noise=config.motion_accel_density**2,
        )
        self.imu, self._is_adaptive = ImuBuffer(), config.adapt_noise
        self._empty_segment = MotionSegment(is_inertial=True)
        self._empty_motion = PreintegratedImu.from_row(self._empty_segment.motion)  # a view of that segment
        self._empty_motion.gravity[2] = -config.gravity
        self._velocities: deque[tuple[int, Array, Array]] = deque(maxlen=512)

    def add_velocity(self, stamp_ns: int, velocity: ArrayLike, covariance: ArrayLike) -> None:
        velocity, covariance = np.array(velocity, np.float64), np.array(covariance, np.float64)
        for name, array, shape in ("velocity", velocity, (3,)), ("covariance", covariance, (3, 3)):
            if array.shape != shape or not np.isfinite(array.sum()):
                raise ValueError(f"{name} must be finite and have shape {shape}, got {array.tolist()}")
        if np.linalg.eigvalsh(covariance)[0] <= 0:
            raise ValueError(f"covariance must be positive definite, got {covariance.tolist()}")
        self._velocities.append((int(stamp_ns), velocity, covariance))

    def find_body_velocity(self, after_ns: int, stamp_ns: int) -> tuple[Array, Array] | None:
        """The latest measurement in (after_ns, stamp_ns] if it is recent, with its covariance at `stamp_ns`."""
        for measured_ns, velocity, covariance in reversed(self._velocities):
            if max(after_ns, stamp_ns - MOTION.max_velocity_age_ns) < measured_ns <= stamp_ns:
                age_sigma = MOTION.velocity_change_rate * (stamp_ns - measured_ns) * 1e-9
                return velocity, covariance + np.eye(3) * (1e-6 + age_sigma**2)
        return None

    def compute_mean_accel(self, time_ns: int, horizon_ns: int) -> Array | None:
        """The mean accelerometer reading just before `time_ns`, or None if it is missing or zero."""
        rows = self.imu.get_intervals(time_ns - MOTION.gravity_window_ns, time_ns, horizon_ns + self._lead_ns)
        rows = rows[rows[:, 0] > 0]
        accel = rows[:, 0] @ rows[:, 4:7] / (MOTION.gravity_window_ns * 1e-9)
        is_recent = len(rows) and rows[-1, 7] < 2 * MOTION.max_staleness_s
        return accel if is_recent and np.linalg.norm(accel) > 1e-3 else None

    def reset_noise(self) -> None:
        """Restores the data sheet's noise."""
        self._noise.adaptive = 0

    def adapt_noise(self, segment: MotionSegment) -> None:
        """Adds noise for the vibration and acceleration in `segment`, whose effects data sheets omit."""
        if self._is_adaptive and segment.vibration_count > 2:
            _adapt_noise(segment, self._noise)

    def preintegrate_imu(self, begin_ns: int, end_ns: int, horizon_ns: int, bias: Array) -> MotionSegment | None:
        """Returns None if samples are missing or saturated."""
        if not self.imu.interpolate(begin_ns, end_ns, horizon_ns + self._lead_ns):
            return None
        self._empty_motion.bias[:] = bias
        segment = self._empty_segment.replace(duration_s=(end_ns - begin_ns) * 1e-9)
        _integrate_interval(self.imu.intervals, segment, self._noise)
        return None if segment.is_invalid else segment

    def predict_constant_velocity(
        self, duration_s: float, angular_velocity: ArrayLike = 0.0, has_bias_jump: bool = False
    ) -> MotionSegment:
        segment = MotionSegment(duration_s=duration_s, angular_velocity=angular_velocity)
        _set_constant_velocity(segment, self._noise)
        if has_bias_jump:
            segment.bias_sigmas += np.repeat(MOTION.bias_jump_sigma, 3)
        return segment
