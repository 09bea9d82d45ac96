"""The motion predictor on exact rays, without images."""

import ctypes

import numpy as np
import pytest
from planar_scene import FRAME_INTERVAL_NS, make_pose, make_rig

from cunls_ros.backend import CPU
from cunls_ros.frontend.motion_prediction import MotionPredictor
from cunls_ros.frontend.tracks import TrackState, TrackStructure
from cunls_ros.geometry import SO3

TRACK_COUNT = 101  # not a multiple of any SIMD width
ROTATION = np.array([0.01, -0.02, 0.015])
CURRENT_T_PREVIOUS = make_pose(ROTATION, (0.02, 0.01, -0.03))


def make_predictor(lost_count=0):
    """A predictor whose tracks have moved by CURRENT_T_PREVIOUS, and a function that restores those tracks."""
    buffer = CPU.allocate(TRACK_COUNT * ctypes.sizeof(TrackStructure))
    tracks = buffer.array.view(TrackStructure)
    previous = np.random.default_rng(0).uniform((-1, -1, 2), (1, 1, 5), (TRACK_COUNT, 3))
    current = previous @ CURRENT_T_PREVIOUS[:3, :3].T + CURRENT_T_PREVIOUS[:3, 3]

    def write_tracks():
        for name, points in ("previous_ray", previous), ("ray", current):
            tracks[name] = [tuple(point / np.linalg.norm(point)) for point in points]
        tracks["inverse_range"], tracks["has_range"] = 1 / np.linalg.norm(previous, axis=1), True
        tracks["state"] = np.where(np.arange(TRACK_COUNT) < lost_count, TrackState.PENDING, TrackState.TRACKED)

    write_tracks()
    return MotionPredictor(make_rig(), buffer), write_tracks


@pytest.mark.parametrize(("lost_count", "is_corrected"), [(12, False), (13, True)])
def test_predictor_adopts_fit_when_over_an_eighth_of_tracks_are_lost(lost_count, is_corrected):
    predictor, _ = make_predictor(lost_count)
    predictor.predict_motion(FRAME_INTERVAL_NS)
    predictor.fit_motion()
    assert predictor.correct_prediction() == is_corrected
    expected = CURRENT_T_PREVIOUS if is_corrected else np.eye(4)
    np.testing.assert_allclose(predictor.prediction.current_T_previous, expected, atol=1e-5)
    predictor.fit_motion()
    assert not predictor.correct_prediction()


def test_predictor_estimates_constant_gyro_bias():
    predictor, write_tracks = make_predictor()
    interval_s, bias = FRAME_INTERVAL_NS * 1e-9, np.array([0.03, -0.04, 0.0])
    stamps_ns = np.arange(1, 500) * FRAME_INTERVAL_NS // 10
    gyro = np.tile(bias - make_rig().body_T_left[:3, :3] @ ROTATION / interval_s, (len(stamps_ns), 1))
    predictor.imu.add(stamps_ns, gyro, np.zeros_like(gyro))
    errors_rad = []
    for index in range(40):
        write_tracks()
        predictor.predict_motion((index + 1) * FRAME_INTERVAL_NS)
        errors_rad.append(np.linalg.norm(SO3.log(predictor.prediction.current_T_previous[:3, :3]) - ROTATION))
        predictor.fit_motion()
        predictor.end_frame()
    expected = np.linalg.norm(bias) * interval_s * 0.8 ** np.arange(39)
    np.testing.assert_allclose(errors_rad[1:], expected, atol=1e-6)
