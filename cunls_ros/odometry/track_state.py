"""The lifecycle of a track. Each function computes on numbers and arrays, and traces in a kernel."""

from enum import Enum, IntEnum, auto
from typing import Any

from cunls_ros import math


class TrackState(IntEnum):
    """The states with positive values are those of a track that is or was mature."""

    TENTATIVE = -1  # each observation replaces its landmark
    CONFIRMED = 0  # a later observation was an inlier of its landmark
    MATURE = 1  # confirmed, and selected for pose estimation at least once
    REINITIALIZED = 2  # tentative again after it was mature


class TrackEvent(Enum):
    RESET = auto()  # its row got a new id, or the estimator restarted
    INLIER = auto()  # an observation matched its landmark
    SELECTED = auto()  # for pose estimation
    REJECTED = auto()  # it had too many consecutive outliers, or failed the smoother's test


_TRANSITIONS = {
    TrackEvent.RESET: dict.fromkeys(TrackState, TrackState.TENTATIVE),
    TrackEvent.INLIER: {TrackState.TENTATIVE: TrackState.CONFIRMED, TrackState.REINITIALIZED: TrackState.MATURE},
    TrackEvent.SELECTED: {TrackState.CONFIRMED: TrackState.MATURE},
    TrackEvent.REJECTED: {TrackState.CONFIRMED: TrackState.TENTATIVE, TrackState.MATURE: TrackState.REINITIALIZED},
}


def get_next_track_state(state: Any, event: TrackEvent, has_occurred: Any) -> Any:
    """The state after `event` where `has_occurred` holds. A state without a transition for `event` is unchanged."""
    next_state = state
    for source, target in _TRANSITIONS[event].items():
        next_state = math.where(has_occurred & (state == source), target, next_state)
    return next_state


def is_confirmed(state: Any) -> Any:
    return (state == TrackState.CONFIRMED) | (state == TrackState.MATURE)


def was_mature(state: Any) -> Any:
    return state > 0
