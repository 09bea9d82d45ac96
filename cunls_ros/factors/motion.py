"""Motion models, on any manifold."""

import functools
from typing import Any

from cunls_ros.factors.base import Factor, GenericBatch
from cunls_ros.geometry import Array, Manifold, Vector


@functools.cache
def _make_constant_velocity_factor(manifold: Manifold) -> Factor:
    def constant_velocity(first: Array, second: Array, first_rate: Array, second_rate: Array, seconds: Any) -> Array:
        return [manifold.local(first, second) - first_rate * seconds, second_rate - first_rate]

    rates = Vector(manifold.dimension)
    return Factor(constant_velocity, (manifold, manifold, rates, rates), ((),), precise=True)


def ConstantVelocity(seconds: Any) -> GenericBatch:
    """On two states `seconds` apart, then their two velocities, which are tangents per second in the moving frame."""
    return GenericBatch(_make_constant_velocity_factor, seconds)
