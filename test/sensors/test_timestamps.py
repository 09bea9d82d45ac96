"""The timestamp policy's transitions, and its use by the IMU buffer."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cunls_ros.sensors.imu_buffer import ImuBuffer
from cunls_ros.sensors.timestamps import FRAME_POLICY, IMU_POLICY, StampAction, StampFilter, StampValidator, TimeJump

MS, ORIGIN_MS = 1_000_000, 100_000
ACCEPT, DEFER, CONFIRM = StampAction.ACCEPT, StampAction.DEFER, StampAction.CONFIRM
OUT_OF_ORDER = StampAction.REJECT_OUT_OF_ORDER


@pytest.mark.parametrize(
    ("stamps_ms", "expected_actions"),
    [
        pytest.param([251, 250], [DEFER, ACCEPT], id="step threshold"),
        pytest.param([250, 551, 550], [ACCEPT, DEFER, ACCEPT], id="period at most doubles"),
        pytest.param([-ORIGIN_MS, 50], [StampAction.REJECT_INVALID, ACCEPT], id="zero"),
        pytest.param([0, -500, -501], [OUT_OF_ORDER, OUT_OF_ORDER, DEFER], id="reorder threshold"),
        pytest.param([9000, 50, 9050], [DEFER, ACCEPT, DEFER], id="outliers"),
        pytest.param([9000, 9050, 9100], [DEFER, CONFIRM, ACCEPT], id="forward jump"),
        pytest.param([-9000, -8950, -8900, -8850], [DEFER, DEFER, CONFIRM, ACCEPT], id="backward jump"),
        pytest.param([9000, 14_001, 19_001], [DEFER, DEFER, CONFIRM], id="confirmation threshold"),
        pytest.param([-1000, 1000], [DEFER, DEFER], id="opposite directions"),
        pytest.param([1000, 2000, 3000, 5000], [DEFER, CONFIRM, ACCEPT, ACCEPT], id="slow stream"),
    ],
)
def test_validator_classifies_frame_stamps(stamps_ms, expected_actions):
    validator = StampValidator(FRAME_POLICY)
    assert [validator.validate((ORIGIN_MS + stamp_ms) * MS) for stamp_ms in (-50, 0)] == [ACCEPT, ACCEPT]
    assert [validator.validate((ORIGIN_MS + stamp_ms) * MS) for stamp_ms in stamps_ms] == expected_actions


@pytest.mark.parametrize(
    ("stamp_ms", "previous_ms", "other_stream_ms", "expected_jump"),
    [
        (900, 1000, 0, TimeJump.BACKWARD),
        (6000, 1000, 0, None),
        (6001, 1000, 1000, TimeJump.FORWARD),
        (60_000, 1000, 59_000, None),
        (60_000, 0, 0, None),
    ],
)
def test_policy_classifies_jump(stamp_ms, previous_ms, other_stream_ms, expected_jump):
    assert FRAME_POLICY.classify_jump(stamp_ms * MS, previous_ms * MS, other_stream_ms * MS) is expected_jump


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([5, 5, 5, 5, 0, -20, 110, 111, -700, 9000]), max_size=60), st.integers(1, 60))
def test_imu_buffer_matches_stamp_filter_for_any_batch_size(steps_ms, batch_size):
    stamps_ns, dropped, expected_ns = (ORIGIN_MS + np.cumsum(steps_ms, dtype=np.int64)) * MS, Counter(), []
    stamp_filter = StampFilter(IMU_POLICY, lambda _, count: dropped.update(imu_stamp=count))
    for stamp_ns in stamps_ns.tolist():
        for accepted_ns, _ in stamp_filter.push(stamp_ns, None):
            is_backward_jump = expected_ns and accepted_ns < expected_ns[-1]
            expected_ns = [accepted_ns] if is_backward_jump else [*expected_ns, accepted_ns]
    buffer = ImuBuffer()
    for begin in range(0, len(stamps_ns), batch_size):
        batch_ns = stamps_ns[begin : begin + batch_size]
        buffer.add(batch_ns, *np.zeros((2, len(batch_ns), 3)))
    assert (buffer.stamps_ns.tolist(), buffer.dropped) == (expected_ns, dropped)
