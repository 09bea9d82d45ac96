"""Dead reckoning after the last frame."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cunls_ros.geometry import Array
from cunls_ros.odometry.motion import MotionSegment
from cunls_ros.odometry.state import PRIOR, NavState, Prediction, compute_relative_rotation


@dataclass(frozen=True)
class PropagationConfig:
    step_ns: int = 250_000_000  # longest segment
    rate_decay_s: float = 0.5  # time constant of the extrapolated angular velocity without an IMU


_PROPAGATION = PropagationConfig()


class AngularRate(NamedTuple):
    """The angular velocity between the last two states from vision. It is computed only when the IMU is not used."""

    previous: NavState
    current: NavState
    scale_hz: float  # the inverse of their interval, reduced by the decay since then

    def compute_rate(self, elapsed_s: float = 0.0) -> Array:
        """The angular velocity after a further decay of `elapsed_s`."""
        rate = compute_relative_rotation(self.previous, self.current) * self.scale_hz
        return rate * math.exp(-elapsed_s / _PROPAGATION.rate_decay_s)

    def compute_mean_rate(self, duration_s: float) -> Array:
        """The angular velocity for a segment of `duration_s`, whose total rotation the decay limits."""
        return self.compute_rate() * min(_PROPAGATION.rate_decay_s / duration_s, 1)

    def apply_decay(self, elapsed_s: float) -> "AngularRate":
        return self._replace(scale_hz=self.scale_hz * math.exp(-elapsed_s / _PROPAGATION.rate_decay_s))


class ImuPropagator:
    """Propagates `state` from `time_ns` in steps. It caches the last complete step, which never changes a result.

    After `hold_ns` the position is held constant, because that is more accurate than the IMU's double integral.
    """

    def __init__(self, time_ns: int, state: NavState, hold_ns: int) -> None:
        self.time_ns, self.state, self._hold_ns = time_ns, state, hold_ns
        self._cached_step = time_ns, state

    def replace_state(self, state: NavState) -> "ImuPropagator":
        """Returns a propagator with the same times."""
        return ImuPropagator(self.time_ns, state, self._hold_ns)

    def propagate_to(
        self, time_ns: int, create_segment: Callable[[int, int], MotionSegment], cache_limit_ns: int
    ) -> tuple[NavState, MotionSegment]:
        """`create_segment(begin_ns, end_ns)` must return the same in later calls if `end_ns <= cache_limit_ns`."""
        begin_ns, state = self._cached_step if self._cached_step[0] < time_ns else (self.time_ns, self.state)
        while True:
            end_ns = min(begin_ns + _PROPAGATION.step_ns, time_ns)
            step = Prediction(state, create_segment(begin_ns, end_ns))
            state = step.end if begin_ns < self._hold_ns else self._hold_position(step, begin_ns, end_ns)
            if end_ns == time_ns:
                return state, step.segment
            begin_ns = end_ns
            if end_ns <= cache_limit_ns:
                self._cached_step = end_ns, state

    def _hold_position(self, step: Prediction, begin_ns: int, end_ns: int) -> NavState:
        pose, covariance = step.end.pose.copy(), step.end.covariance.copy()
        pose[:3, 3] = step.start.pose[:3, 3]
        begin_sigma, end_sigma = (PRIOR.speed_sigma * (ns - self._hold_ns) * 1e-9 for ns in (begin_ns, end_ns))
        R = pose[:3, :3].T @ step.start.pose[:3, :3]
        covariance[3:9] = covariance[:, 3:9] = 0
        covariance[3:6, 3:6] = R @ step.start.covariance[3:6, 3:6] @ R.T + np.eye(3) * (end_sigma**2 - begin_sigma**2)
        covariance[6:9, 6:9] = np.eye(3) * PRIOR.speed_sigma**2
        return NavState(pose=pose, bias=step.end.bias, covariance=covariance)
