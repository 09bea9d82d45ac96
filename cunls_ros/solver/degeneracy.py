"""Identifies the states that a degenerate solve leaves unconstrained."""

import math
from typing import Any

import numpy as np

from cunls_ros.solver.interface import Header, Termination
from cunls_ros.solver.state_map import StateMap
from cunls_ros.solver.states import States

_MAX_LISTED_STATES = 5


def find_unconstrained_states(record: Any, state_map: StateMap, copy_index: int) -> list[tuple[States, int]]:
    """The states with a zero pivot in a kernel's record: one for each null direction, gauge freedoms included."""
    if record[Header.TERMINATION] != Termination.DEGENERATE.code:
        return []
    offset = len(Header) + state_map.ambient_size + math.comb(state_map.dimension + 2, 2)
    is_singular = ~(record[offset : offset + state_map.dimension] > 0)
    # A system of full rank is degenerate only relative to the noise, and no pivot identifies the direction.
    result = state_map.find_states(is_singular) or state_map.find_states(np.ones_like(is_singular))
    return [(states, index + copy_index) for states, index in result]


def format_unconstrained_states(unconstrained: list[tuple[States, int]]) -> str:
    names = [f"{states!r}[{index}]" for states, index in unconstrained[:_MAX_LISTED_STATES]]
    remainder = len(unconstrained) - len(names)
    return f"unconstrained: {', '.join(names)}" + (f" and {remainder} more" if remainder else "")
