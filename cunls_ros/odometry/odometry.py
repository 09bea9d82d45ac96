"""Visual-inertial odometry: takes IMU samples and matches, and returns a pose and an inlier mask for each frame."""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cunls_ros.backend import Target, build_on_device, compile_in_parallel
from cunls_ros.config import Config
from cunls_ros.geometry import Array
from cunls_ros.odometry import motion, motion_segmentation, observations, output, ransac, smoother, state, track_updates
from cunls_ros.odometry.estimate import Estimate, Status
from cunls_ros.odometry.estimator import Estimator
from cunls_ros.odometry.keyframes import KeyframeManager
from cunls_ros.odometry.output import OutputState
from cunls_ros.sensors.clock import MAX_FRAME_GAP_NS, FrameAction, FrameClock
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig, to_rigid_transform
from cunls_ros.solver import Sampled


@dataclass(frozen=True)
class OdometryConfig:
    tracking_timeout_ns: int = 300_000_000  # a prediction this soon after a tracked frame has the status TRACKING


_ODOMETRY = OdometryConfig()
_NO_IDS = np.empty(0, np.int64)


class Odometry:
    """The constructor compiles and loads every kernel, so no frame waits for a compiler."""

    def __init__(self, rig: Rig, config: Config | None = None, device: str = "auto") -> None:
        self.rig, self.config = rig, config or Config()
        self.device_reason = build_on_device(device, self._build_components)  # why "auto" uses the CPU, if it does
        self.dropped: Counter[str] = self._model.imu.dropped  # frames, matches and IMU samples, by cause
        self.reset()

    def _build_components(self, target: Target) -> None:
        """The build step. The three components build their own kernels, and the others are listed here."""
        rig, config, role = self.rig, self.config, Sampled(quantile=self.config.inlier_quantile)
        gates = np.array([role.get_squared_threshold(max(dof, 1)) for dof in range(7)])
        self.device = target.name
        with compile_in_parallel():
            self._smoother = smoother.FixedLagSmoother(rig, config, target, gates)
            self._ransac = ransac.InertialRansac(config, self.device, self._smoother.calibration, gates)
            self._model = motion.MotionModel(rig, config)
            observations.build_kernels(rig)
            for module in state, motion, ransac, track_updates, motion_segmentation, smoother, output:
                module.kernels.build()

    def reset(self, world_T_body: ArrayLike | None = None) -> None:
        """Restarts at the next frame, at the origin or at `world_T_body`. With an IMU, gravity determines the tilt."""
        self._initial_pose = None if world_T_body is None else to_rigid_transform("world_T_body", world_T_body)
        self._clock = FrameClock(self.dropped)
        self._estimator: Estimator | None = None

    def add_imu(self, stamp_ns: ArrayLike, gyro: ArrayLike, accel: ArrayLike) -> None:
        """Adds one sample or arrays of samples, in rad/s and m/s^2. Invalid samples are counted in `dropped`."""
        if self.config.use_imu:
            self._model.imu.add(stamp_ns, gyro, accel)

    def add_velocity(self, stamp_ns: int, velocity: ArrayLike, covariance: ArrayLike) -> None:
        """Adds a velocity in the body frame with its 3x3 covariance, from wheels or any other odometry."""
        self._model.add_velocity(stamp_ns, velocity, covariance)

    def process(self, matches: Matches) -> Estimate:
        """Raises ValueError, and leaves the state unchanged, if the stamp is zero, out of order or an outlier."""
        start_s, stamp_ns = time.perf_counter(), matches.stamp_ns
        action = self._clock.validate_stamp(stamp_ns, self._model.imu.has_reached(stamp_ns))
        if action is FrameAction.PREDICT and (estimate := self._predict_estimate(stamp_ns, matches.ids, is_frame=True)):
            return estimate
        if action is FrameAction.RESTART or self._estimator is None:
            self._estimator = self._create_estimator()
        estimator = self._estimator
        try:
            frame = estimator.add_observations(matches)
            prediction = estimator.propagate_state(frame)
            gated_matches = estimator.gate_matches(frame, prediction)
            result = estimator.solve_pose(frame, gated_matches)
            estimator.update_tracks(frame, result)
            estimator.launch_smoother(frame, result)
            output_state = estimator.finish_frame(frame, result)
        except np.linalg.LinAlgError as error:  # a new window failed too, so no part of the state is reliable
            self.reset()
            self.dropped["frame_diverged"] += 1
            raise ValueError(f"dropped a frame and reset the odometry: {error}") from error

        if frame.invalid_match_count:
            self.dropped["match"] += frame.invalid_match_count
        status = estimator.get_status(stamp_ns, is_frame_current=True)
        match_outputs = estimator.get_match_outputs(frame)
        return self._create_estimate(estimator, stamp_ns, status, output_state, matches.ids, match_outputs, start_s)

    def predict(self, stamp_ns: int) -> Estimate | None:
        """Dead reckoning to a time after the last frame; None for any other time. It leaves the state unchanged."""
        return self._predict_estimate(int(stamp_ns), _NO_IDS, is_frame=False)

    def _create_estimator(self) -> Estimator:
        self._smoother.reset_calibration()
        self._model.reset_noise()
        keyframes = KeyframeManager(self._smoother, self._model, self.config)
        return Estimator(self.rig, self.config, self._model, keyframes, self._ransac, self._initial_pose)

    def _predict_estimate(self, stamp_ns: int, ids: Array, is_frame: bool) -> Estimate | None:
        """A frame that is predicted instead of solved never has the status TRACKING."""
        estimator, start_s = self._estimator, time.perf_counter()
        if estimator is None or not 0 < (age_ns := stamp_ns - estimator.stamp_ns) <= MAX_FRAME_GAP_NS:
            return None
        status = estimator.get_status(stamp_ns, not is_frame and age_ns < _ODOMETRY.tracking_timeout_ns)
        output_state, match_outputs = estimator.predict_output(stamp_ns), np.full((4, len(ids)), np.nan)
        return self._create_estimate(estimator, stamp_ns, status, output_state, ids, match_outputs, start_s)

    def _create_estimate(
        self,
        estimator: Estimator,
        stamp_ns: int,
        status: Status,
        output_state: OutputState,
        ids: Array,
        match_outputs: Array,
        start_s: float,
    ) -> Estimate:
        vectors = output_state.vectors
        return Estimate(
            stamp_ns=stamp_ns,
            status=status,
            world_T_body=output_state.pose,
            velocity=vectors[0],
            angular_velocity=vectors[1],
            gyro_bias=vectors[2],
            accel_bias=vectors[3],
            covariance=output_state.covariance,
            velocity_covariance=output_state.velocity_covariance,
            ids=ids,
            inliers=match_outputs[0] > 0,
            landmarks=np.add(match_outputs[1:].T, output_state.translation, order="C"),
            angular_velocity_variance=output_state.angular_velocity_variance,
            time_offset_s=self._smoother.calibration.time_offset_s,
            faults=estimator.faults,
            solve_seconds=time.perf_counter() - start_s,
        )
