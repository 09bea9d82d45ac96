"""A relative measurement between two states, on any manifold."""

import functools
from typing import Any

from cunls_ros.factors.base import Factor, GenericBatch
from cunls_ros.geometry import Array, Manifold


@functools.cache
def _make_between_factor(manifold: Manifold) -> Factor:
    def between(first: Array, second: Array, steps: Array) -> Array:
        return manifold.local(steps, manifold.between(first, second))

    return Factor(between, (manifold, manifold), (manifold.shape,), precise=True)


def Between(steps: Any) -> GenericBatch:
    """`steps` are first^-1 second: first_T_second for poses world_T_first and world_T_second."""
    return GenericBatch(_make_between_factor, steps)
