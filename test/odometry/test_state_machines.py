"""The transitions of the estimator, the IMU's health and a track."""

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.odometry.estimator_state import EstimatorState, TrackingMonitor
from cunls_ros.odometry.frame_time import FrameTime
from cunls_ros.odometry.imu_health import ImuEvent, ImuHealth, ImuState
from cunls_ros.odometry.track_state import TrackEvent, TrackState, get_next_track_state, is_confirmed, was_mature


def record_frames(monitor, first, end, inlier_count=50, has_depth=True):
    """Frames `first` to `end - 1` of a sequence at 8 Hz."""
    for index in range(first, end):
        monitor.record_frame(FrameTime(0, 0, index / 8, 1 / 8), inlier_count, has_depth)
    return monitor.state, monitor.get_status((end - 1) / 8, is_frame_current=True)


def test_tracking_monitor_passes_through_all_states_with_restart():
    monitor = TrackingMonitor(cr.Config())
    assert record_frames(monitor, 0, 2, inlier_count=0) == (EstimatorState.WAITING, cr.Status.INITIALIZING)
    assert record_frames(monitor, 2, 10, has_depth=False) == (EstimatorState.INITIALIZING, cr.Status.INITIALIZING)
    assert record_frames(monitor, 10, 14) == (EstimatorState.RUNNING, cr.Status.TRACKING)
    assert record_frames(monitor, 14, 16, inlier_count=0) == (EstimatorState.RUNNING, cr.Status.COASTING)
    monitor.record_restart()
    assert record_frames(monitor, 16, 17, inlier_count=0) == (EstimatorState.LOST, cr.Status.LOST)
    assert record_frames(monitor, 17, 20) == (EstimatorState.REINITIALIZING, cr.Status.INITIALIZING)
    assert record_frames(monitor, 20, 21) == (EstimatorState.RUNNING, cr.Status.TRACKING)


def test_unaided_duration_is_unchanged_by_queries():
    monitor = TrackingMonitor(cr.Config())
    record_frames(monitor, 0, 8)
    record_frames(monitor, 16, 17)
    assert [monitor.get_unaided_duration_s(now_s) for now_s in (2, 2, 4, 2)] == [1, 1, 0, 1]
    monitor.clear_unaided_duration()
    assert monitor.get_unaided_duration_s(2) == 0


def test_imu_backoff_doubles_only_after_recent_rejection():
    health = ImuHealth(9.81)
    for now_s, backoff_s in (0, 0.25), (1, 0.5), (2, 1), (10, 0.25):
        health.handle_event(ImuEvent.POSE_MISMATCH, now_s)
        assert health.get_state(now_s + backoff_s - 0.01) is ImuState.REJECTED
        assert health.get_state(now_s + backoff_s) is ImuState.ACCEPTED


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([ImuEvent.BIAS_DRIFT], ImuState.BIAS_RESET),
        ([ImuEvent.BIAS_DRIFT, ImuEvent.BIAS_DRIFT], ImuState.REJECTED),
        ([ImuEvent.POSE_MISMATCH, ImuEvent.GYRO_MISMATCH], ImuState.REJECTED),
        ([ImuEvent.POSE_MISMATCH, ImuEvent.POSE_MISMATCH, ImuEvent.VISION_FAULT], ImuState.ACCEPTED),
    ],
)
def test_imu_state_follows_events_at_5_hz(events, expected):
    health = ImuHealth(9.81)
    for index, event in enumerate(events):
        health.handle_event(event, 0.2 * index)
    assert health.get_state(0.2 * len(events)) is expected


def test_imu_is_implausible_with_readings_in_g():
    health = ImuHealth(9.81)
    health.update_accel_norm(1.0, 0.05, is_initialized=False)
    assert health.get_state(0) is ImuState.IMPLAUSIBLE


def test_track_state_changes_only_where_event_occurs():
    states = np.full(2, TrackState.TENTATIVE)
    for event, expected, expected_confirmed, expected_mature in (
        (TrackEvent.SELECTED, TrackState.TENTATIVE, False, False),
        (TrackEvent.INLIER, TrackState.CONFIRMED, True, False),
        (TrackEvent.REJECTED, TrackState.TENTATIVE, False, False),
        (TrackEvent.INLIER, TrackState.CONFIRMED, True, False),
        (TrackEvent.SELECTED, TrackState.MATURE, True, True),
        (TrackEvent.REJECTED, TrackState.REINITIALIZED, False, True),
        (TrackEvent.INLIER, TrackState.MATURE, True, True),
        (TrackEvent.RESET, TrackState.TENTATIVE, False, False),
    ):
        states = get_next_track_state(states, event, np.array([True, False]))
        assert states.tolist() == [expected, TrackState.TENTATIVE]
        assert (is_confirmed(states[0]), was_mature(states[0])) == (expected_confirmed, expected_mature)
