"""The stages of the frame loop, and all state that persists from one reset to the next."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from cunls_ros.config import Config
from cunls_ros.geometry import Array, make_homogeneous
from cunls_ros.odometry.dynamic_scene import DynamicScene
from cunls_ros.odometry.estimate import Status
from cunls_ros.odometry.estimator_state import TrackingMonitor
from cunls_ros.odometry.fault_detection import CameraFaultDetector, Fault, format_faults, is_moving
from cunls_ros.odometry.frame_time import FrameTime
from cunls_ros.odometry.imu_health import ImuEvent, ImuHealth, ImuState, compute_gyro_chi2
from cunls_ros.odometry.keyframes import KEYFRAMES, KeyframeManager
from cunls_ros.odometry.motion import MotionModel
from cunls_ros.odometry.observations import ObservationBuilder
from cunls_ros.odometry.output import OutputFilter, OutputState
from cunls_ros.odometry.pose_solver import PoseResult, solve_pose
from cunls_ros.odometry.prediction import MotionPredictor
from cunls_ros.odometry.ransac import GatedMatches, InertialRansac
from cunls_ros.odometry.smoother import SmootherResult
from cunls_ros.odometry.state import PRIOR, NavState, Prediction, compute_tilt_sigma
from cunls_ros.odometry.track_manager import TrackManager
from cunls_ros.odometry.track_updates import ObjectPresence
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig


@dataclass(frozen=True)
class EstimatorConfig:
    imu_trust_timeout_s: float = 1.0  # after coasting this long, immature tracks can reject the IMU too
    unaligned_tilt_sigma: float = 0.6  # rad: with a larger sigma, the window started before the IMU did
    realigned_tilt_sigma: float = 0.15  # rad: of a window that restarts from the smoother's tilt
    imu_history_ns: int = 200_000_000  # samples are kept at least this long before a frame


_ESTIMATOR = EstimatorConfig()


@dataclass(slots=True)
class Frame:
    """The intermediate results of one frame. Each field is written by the stage that its comment names."""

    time: FrameTime  # add_observations
    rows: Array  # add_observations: the track of each match
    invalid_match_count: int  # add_observations
    smoother_result: SmootherResult | None  # add_observations: present if the previous frame was a keyframe
    has_diverged: bool  # add_observations
    inertial_prediction: Prediction | None = None  # propagate_state: present even if the IMU is ignored
    has_imu_gap: bool = False  # propagate_state
    is_repeated: bool = False  # gate_matches: the image equals the previous one
    is_frozen: bool = False  # gate_matches: it is repeated while the body moves
    has_imu_fault: bool = False  # solve_pose
    restart_state: NavState | None = None  # update_tracks: the prior of a new window


class Estimator:
    """`Odometry.process` calls the stages in the order of their definitions."""

    def __init__(
        self,
        rig: Rig,
        config: Config,
        model: MotionModel,
        keyframes: KeyframeManager,
        ransac: InertialRansac,
        initial_pose: Array | None,
    ) -> None:
        """`initial_pose` is the first world_T_body, if the user specifies one."""
        self._config, self._model, self._keyframes, self._ransac = config, model, keyframes, ransac
        self._tracking, self._imu_health = TrackingMonitor(config), ImuHealth(config.gravity)
        self._camera_faults = CameraFaultDetector(config.min_inliers)
        self._observations = ObservationBuilder(rig, config)
        self._output = OutputFilter(np.zeros(3) if initial_pose is None else initial_pose[:3, 3])
        presence = ObjectPresence()
        self._tracks = TrackManager(self._observations.table, keyframes.calibration, presence, config)
        self._scene = DynamicScene(self._tracks, presence, keyframes.calibration, model, self._output)
        # Until an accelerometer reading arrives, the tilt is that of initial_pose, or else the camera is upright.
        pose = make_homogeneous(np.eye(3) if initial_pose is None else initial_pose[:3, :3], np.zeros(3))
        up = -rig.body_T_left[:3, 1] if initial_pose is None else initial_pose[2, :3]
        state = NavState(pose=pose).align_to_gravity(up, PRIOR.unknown_tilt_sigma * config.use_imu).fix_gauge()
        self._predictor = MotionPredictor(model, keyframes, config, ransac.gates[3], state)
        self._first_stamp_ns = self.stamp_ns = -1
        self._was_inertial = config.use_imu
        self.faults: tuple[str, ...] = ()  # of the last frame

    def add_observations(self, matches: Matches) -> Frame:
        """Writes `matches` into the track table, and then waits for the smoother, which runs concurrently on a GPU."""
        stamp_ns = matches.stamp_ns
        if is_first_frame := self._first_stamp_ns < 0:
            self._first_stamp_ns = self.stamp_ns = stamp_ns
        now_s = self._get_elapsed_s(stamp_ns)
        rows = self._observations.add_frame(matches, now_s)
        self._tracks.update_membership(self._observations.release_time_s)
        was_pending = self._keyframes.has_pending_result
        if result := self._keyframes.collect_result() if was_pending else None:
            self._apply_smoother_result(result)
        imu_time_ns = self._predictor.compute_imu_time_ns(stamp_ns, is_first_frame)
        time, self.stamp_ns = FrameTime(stamp_ns, imu_time_ns, now_s, (stamp_ns - self.stamp_ns) * 1e-9), stamp_ns
        self._tracks.set_time(now_s)
        invalid_count = len(rows) - int(self._observations.stats.valid_count)
        return Frame(time, rows, invalid_count, result, was_pending and not result)

    def propagate_state(self, frame: Frame) -> Prediction:
        """Predicts from the last keyframe: with the IMU if it is accepted, and else at constant velocity."""
        time, predictor = frame.time, self._predictor
        if not time.elapsed_s:
            return predictor.predict_first_frame()
        if not (inertial := predictor.predict_with_imu(time)):
            frame.has_imu_gap = self._config.use_imu
            return predictor.predict_without_imu(time, is_imu_rejected=False)
        frame.inertial_prediction = inertial
        self._imu_health.update_accel_norm(inertial.segment.accel_norm, time.period_s, self._tracking.is_initialized)
        if self._imu_health.get_state(time.elapsed_s) is ImuState.ACCEPTED:
            return predictor.add_body_velocity(time, inertial)
        return predictor.predict_without_imu(time, is_imu_rejected=True)

    def gate_matches(self, frame: Frame, prediction: Prediction) -> GatedMatches:
        """Discards a frozen image, selects reliable tracks, and tests them against `prediction`."""
        detector, stats, tracks = self._camera_faults, self._observations.stats, self._tracks
        frame.is_repeated = detector.is_image_repeated(stats)
        is_body_moving = False
        if frame.is_repeated and self._tracking.is_initialized:
            is_body_moving = is_moving(self._predictor.propagator.state.velocity, prediction.segment.angular_velocity)
        detector.update_freeze(stats, is_body_moving)
        frame.is_frozen = frame.is_repeated and detector.is_frozen
        if frame.is_frozen:
            self._observations.discard_frame()
            tracks.update_membership(self._observations.release_time_s)
        tracks.select_tracks()
        return self._ransac.gate_matches(tracks.table, prediction, tracks.has_min_selected)

    def solve_pose(self, frame: Frame, matches: GatedMatches) -> PoseResult:
        """Runs RANSAC, and updates the IMU's health from the result."""
        now_s, tracking, inertial = frame.time.elapsed_s, self._tracking, frame.inertial_prediction
        may_reject_imu = matches.prediction is inertial and not frame.is_repeated
        fallback = functools.partial(self._predictor.predict_without_imu, frame.time, True) if may_reject_imu else None
        has_timed_out = tracking.get_coast_duration_s(now_s) > _ESTIMATOR.imu_trust_timeout_s
        result = solve_pose(self._ransac, self._tracks, matches, fallback, has_timed_out or not tracking.is_initialized)
        if inertial and result.prediction is not inertial:
            if matches.prediction is inertial:
                self._imu_health.handle_event(ImuEvent.POSE_MISMATCH, now_s)
            elif result.has_consensus and compute_gyro_chi2(inertial, result.state) > self._ransac.gates[3]:
                self._imu_health.handle_event(ImuEvent.GYRO_MISMATCH, now_s)
            frame.has_imu_fault = self._imu_health.get_state(now_s) is not ImuState.BIAS_RESET
        return result

    def update_tracks(self, frame: Frame, result: PoseResult) -> None:
        """Classifies the tracks, restarts or handles dynamic objects, and initializes landmarks."""
        self._tracks.apply_classification(result.state, result.has_consensus, result.selected_inlier_count)
        if frame.has_diverged:
            self._keyframes.reset_calibration()
        if state := self._end_window_if_invalid(frame, result):
            frame.restart_state = state
            self._tracking.record_restart()
            self._tracks.reset_tracks()
            self._scene.drop_object()
        elif self._config.reject_outliers:
            is_smoothed, previous = frame.smoother_result is not None, self._predictor.propagator
            event, frame.restart_state = self._scene.update_scene(
                frame.time, result, self._tracking, previous, is_smoothed
            )
            if event:
                self._imu_health.handle_event(event, frame.time.elapsed_s)
        self._tracks.initialize_landmarks(frame.restart_state or result.state)

    def launch_smoother(self, frame: Frame, result: PoseResult) -> None:
        """If the frame is a keyframe, starts smoothing. The next frame collects the result."""
        if frame.restart_state:
            self._tracks.select_tracks()
            self._keyframes.start_window(frame.time, frame.restart_state, self._tracks.table)
        elif self._is_keyframe(frame.time, result):
            self._tracks.select_tracks()
            self._keyframes.add_keyframe(frame.time, result, self._tracks.table)

    def finish_frame(self, frame: Frame, result: PoseResult) -> OutputState:
        """Updates the estimator's state and the output filter. Raises LinAlgError if the output is not finite."""
        time, tracking, stats = frame.time, self._tracking, self._tracks.stats
        state, segment = frame.restart_state or result.state, result.prediction.segment
        inlier_count, has_depth = 0 if frame.restart_state else int(stats.inlier_count), stats.depth_inlier_count > 0
        tracking.record_frame(time, inlier_count, has_depth)
        self._camera_faults.update_depth_timer(time.period_s, has_depth, tracking.has_min_inliers)
        self._predictor.record_frame(time, state, inlier_count > 0, tracking.get_coast_duration_s(time.elapsed_s))
        if frame.has_imu_fault and not self._scene.may_accept_imu:
            self._add_unaided_covariance(time.elapsed_s, state)
        if inlier_count and has_depth:
            self._output.add_far_range_covariance(time.period_s, stats.significance_sum_sq / stats.depth_inlier_count)
        if time.elapsed_s:
            self._was_inertial = segment.is_inertial
        oldest_ns = min(self._keyframes.previous_imu_time_ns, self._scene.get_oldest_imu_time_ns(time.imu_time_ns))
        self._model.imu.discard_before(min(oldest_ns, time.stamp_ns - _ESTIMATOR.imu_history_ns))
        self.faults = self._list_faults(frame)

        if not segment.is_inertial:
            segment = segment.replace(angular_velocity=self._predictor.angular_rate.compute_rate())
        output = self._output.compute_output(time.elapsed_s, state, segment, tracking.has_tracked)
        if not math.isfinite(output.checksum):
            raise np.linalg.LinAlgError("the estimate is not finite")
        return output

    def get_match_outputs(self, frame: Frame) -> Array:
        """One column per match: its inlier flag, and its landmark's position in the estimator's world frame."""
        outputs: Array = self._tracks.table.output.take(frame.rows, axis=1)
        return outputs

    def get_status(self, stamp_ns: int, is_frame_current: bool) -> Status:
        return self._tracking.get_status(self._get_elapsed_s(stamp_ns), is_frame_current)

    def predict_output(self, stamp_ns: int) -> OutputState:
        """The output at `stamp_ns`, by dead reckoning from the last frame."""
        state, segment = self._predictor.extrapolate_state(stamp_ns, self._was_imu_accepted())
        return self._output.compute_output(self._get_elapsed_s(stamp_ns), state, segment, self._tracking.has_tracked)

    def _get_elapsed_s(self, stamp_ns: int) -> float:
        return (stamp_ns - self._first_stamp_ns) * 1e-9

    def _was_imu_accepted(self) -> bool:
        """At the last finished frame."""
        return self._imu_health.get_state(self._get_elapsed_s(self._predictor.propagator.time_ns)) is ImuState.ACCEPTED

    def _apply_smoother_result(self, result: SmootherResult) -> None:
        self._tracks.apply_smoother_result(result)
        self._observations.adapt_pixel_sigma(result.variance_ratios)
        self._predictor.set_smoothed_state(result.state)
        if self._tracking.is_initialized:
            self._output.smooth_correction(self._keyframes.time.elapsed_s, result.position_correction)

    def _end_window_if_invalid(self, frame: Frame, result: PoseResult) -> NavState | None:
        """If the window cannot continue, ends it and returns the prior of a new one."""
        time, state, prediction = frame.time, result.state, result.prediction
        if frame.has_diverged or (not result.has_consensus and self._is_window_lost(time)):
            if time.elapsed_s:
                state = self._predictor.extrapolate_state(time.stamp_ns, self._was_imu_accepted())[0]
            return self._end_window(time, state)
        is_unaligned = prediction.relative.start_tilt_variance >= _ESTIMATOR.unaligned_tilt_sigma**2
        if is_unaligned and prediction.segment.is_inertial:
            return self._end_window(time, state)
        has_tilt_error = frame.smoother_result and frame.smoother_result.has_large_tilt_error
        if has_tilt_error and state.tilt_variance < _ESTIMATOR.realigned_tilt_sigma**2:
            return self._end_window(time, state, _ESTIMATOR.realigned_tilt_sigma)
        return None

    def _is_window_lost(self, time: FrameTime) -> bool:
        has_timed_out = self._tracking.get_coast_duration_s(time.elapsed_s) > self._config.max_coast_s
        return has_timed_out or not self._tracking.has_tracked_in_window

    def _end_window(self, time: FrameTime, state: NavState, tilt_sigma: float = 0.0) -> NavState:
        """Ends the window at `state` and returns the next one's prior, aligned to gravity if its tilt is unknown."""
        if has_tracked := self._tracking.has_tracked:
            self._output.add_window_covariance(state)
        else:  # the trajectory has not started, so it has no drift
            state = self._predictor.propagator.state.replace(pose=make_homogeneous(state.pose[:3, :3], np.zeros(3)))
        if tilt_sigma:
            state = state.replace(covariance=state.align_to_gravity(state.pose[2, :3], tilt_sigma).covariance)
        is_tilt_unknown = not has_tracked or state.tilt_variance > PRIOR.aligned_tilt_sigma**2
        if is_tilt_unknown and (accel := self._model.compute_mean_accel(time.imu_time_ns, time.stamp_ns)) is not None:
            state = state.align_to_gravity(accel, compute_tilt_sigma(np.linalg.norm(accel) / self._config.gravity))
        return state.fix_gauge()

    def _is_keyframe(self, time: FrameTime, result: PoseResult) -> bool:
        has_coasted = self._tracking.get_coast_duration_s(time.elapsed_s) > KEYFRAMES.max_coast_s
        has_recovered = result.has_consensus and (has_coasted or not self._tracking.has_tracked_in_window)
        has_model_changed = result.prediction.segment.is_inertial != self._was_inertial
        return has_recovered or has_model_changed or self._keyframes.is_keyframe_due(time, self._tracks.stats)

    def _add_unaided_covariance(self, now_s: float, state: NavState) -> None:
        """After an IMU fault, recent dead reckoning counts as no more accurate than the constant-velocity model."""
        if duration_s := self._tracking.get_unaided_duration_s(now_s):
            self._output.add_unaided_covariance(state.pose[:3, 3], self._model.predict_constant_velocity(duration_s))
            self._tracking.clear_unaided_duration()

    def _list_faults(self, frame: Frame) -> tuple[str, ...]:
        tracking = self._tracking
        is_tracking_expected = tracking.was_initialized or frame.time.elapsed_s > self._config.lost_after_s
        conditions = (
            (Fault.IMU_GAP, frame.has_imu_gap),
            (Fault.IMU_OVERRULED, frame.has_imu_fault),
            (Fault.FROZEN_IMAGE, frame.is_frozen),
            (Fault.NO_DEPTH, tracking.has_min_inliers and self._camera_faults.is_depth_missing),
            (Fault.FEW_INLIERS, not tracking.has_min_inliers and is_tracking_expected),
            (Fault.DIVERGED, frame.has_diverged),
        )
        return format_faults([fault for fault, is_present in conditions if is_present])
