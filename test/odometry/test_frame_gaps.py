"""Valid frames after a gap in the camera stream."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_sequence import (
    SimulatedSequence,
)

import cunls_ros as cr


@pytest.mark.parametrize("use_imu", [False, True])
@pytest.mark.parametrize("gap_frame_count", [6, 10])
def test_frame_after_short_gap_is_solved(use_imu, gap_frame_count):
    sequence = SimulatedSequence(3, loss_probability=0.01)
    frames, odometry = list(sequence.generate_frames()), sequence.create_odometry(cr.Config(use_imu=use_imu))
    estimates = list(map(odometry.process, frames[:40] + frames[39 + gap_frame_count :]))
    assert (estimates[40].status, odometry.dropped["frame_stamp"]) == (cr.Status.TRACKING, 0)
    assert estimates[40].inliers.sum() > 30
    assert sequence.get_max_error_m(estimates, align_tilt=not use_imu) < 0.03


def test_frame_after_long_gap_is_predicted_without_imu_and_leaves_state_unchanged():
    sequence, config = SimulatedSequence(2), cr.Config(use_imu=False)
    frames, odometry = list(sequence.generate_frames()), sequence.create_odometry(config)
    estimates = list(map(odometry.process, frames[:30]))
    prediction = odometry.process(replace(frames[30], stamp_ns=frames[30].stamp_ns + 10**9))
    estimates += map(odometry.process, frames[30:])
    assert (prediction.status, odometry.dropped["frame_stamp"]) == (cr.Status.COASTING, 0)
    np.testing.assert_array_equal(estimates[-1].world_T_body, sequence.run_odometry(config)[-1].world_T_body)
