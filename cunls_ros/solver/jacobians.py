"""The linearization of a residual through its states' retractions, exact or by finite differences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.backend.trace import Scalar, flatten
from cunls_ros.geometry.linearize import differentiate_on_manifolds
from cunls_ros.solver.tracing import TracedManifold

METHODS = ("analytic", "numeric")
DIFFERENCES = ("central", "forward")


class Differences(NamedTuple):
    """The settings of a numeric Jacobian."""

    method: str = "central"
    step: float = 1e-4


class Linearization:
    """A residual of symbolic states, and its derivative along any direction of their joint tangent space."""

    def __init__(
        self,
        residual: Callable[[list[list[Scalar]]], list[Scalar]],
        states: list[list[Scalar]],
        manifolds: Sequence[TracedManifold],
        differences: Differences | None,
    ) -> None:
        self._residual, self._states, self._manifolds, self._differences = (residual, states, manifolds, differences)
        self.value = residual(states)
        self.dimension = sum(manifold.dimension for manifold in manifolds)

    def _split_direction(self, direction: Any) -> Any:
        parts = np.split(
            np.array(direction, object), np.cumsum([manifold.dimension for manifold in self._manifolds])[:-1]
        )
        return zip(self._manifolds, self._states, parts, strict=True)

    def _evaluate_at_step(self, step: Any) -> Any:
        return np.array(
            self._residual([manifold.advance(x, part) for manifold, x, part in self._split_direction(step)]), object
        )

    def differentiate(self, direction: Sequence[Scalar]) -> list[Scalar]:
        if self._differences is None:
            states = [(manifold.derivative, x, part.tolist()) for manifold, x, part in self._split_direction(direction)]
            return differentiate_on_manifolds(self.value, states)
        length = self._differences.step
        step = np.array(direction, object) * length
        if self._differences.method == "forward":
            return flatten((self._evaluate_at_step(step) - np.array(self.value, object)) / length)
        return flatten((self._evaluate_at_step(step) - self._evaluate_at_step(-step)) / (2 * length))

    def compute_columns(self) -> list[list[Scalar]]:
        return [self.differentiate(axis) for axis in np.eye(self.dimension).tolist()]
