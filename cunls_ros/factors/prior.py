"""A Gaussian prior on one state, on any manifold."""

import functools
from typing import Any

from cunls_ros.factors.base import Factor, GenericBatch
from cunls_ros.geometry import Array, Manifold


@functools.cache
def _make_prior_factor(manifold: Manifold, whitened: bool) -> Factor:
    def prior(state: Array, mean: Array, sqrt_information: Array = None) -> Array:
        error = manifold.local(mean, state)
        return sqrt_information @ error if whitened else error

    shapes = (manifold.shape, (manifold.dimension,) * 2)
    return Factor(prior, (manifold,), shapes, precise=True, whitened=whitened)


def Prior(mean: Any, sqrt_information: Any = None) -> GenericBatch:
    """The state's offset from `mean`, in the tangent space at `mean`. Each array is shared or has one entry per row."""
    arrays = (mean,) if sqrt_information is None else (mean, sqrt_information)
    return GenericBatch(functools.partial(_make_prior_factor, whitened=len(arrays) == 2), *arrays)
