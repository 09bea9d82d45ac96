"""A track's lifecycle and storage."""

import ctypes

import pytest

from cunls_ros.frontend.tracks import TrackEvent, TrackState, TrackStructure, get_next_state


@pytest.mark.parametrize(
    ("events", "expected_state"),
    [
        ("START END_FRAME MATCH", TrackState.TRACKED),
        ("START END_FRAME END_FRAME", TrackState.FREE),
        ("START END_FRAME DROP MATCH", TrackState.FREE),
        ("START END_FRAME START END_FRAME", TrackState.PENDING),
        ("START DROP END_FRAME", TrackState.FREE),
    ],
)
def test_lifecycle_reaches_expected_state_from_free_slot(events, expected_state):
    state = TrackState.FREE
    for event in events.split():
        state = get_next_state(state, TrackEvent[event])
    assert state == expected_state


def test_track_structure_fits_one_warp_access():
    assert ctypes.sizeof(TrackStructure) == 32 * 4
