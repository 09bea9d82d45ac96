"""Estimates the variance of the residuals, which scales the covariance."""

from typing import Any, NamedTuple

import numpy as np

from cunls_ros.solver.chi_squared import compute_chi_squared_threshold
from cunls_ros.solver.interface import Header
from cunls_ros.solver.layout import Layout

_CONFIDENCE = 0.998  # that the error is within four sigma, if the noise is estimated from few residuals
_FOUR_SIGMA_TAIL = 6.3e-5
_MIN_THRESHOLD_SIGMAS = 2.5


class Noise(NamedTuple):
    """The noise model of the batches that determine the scale: the sampled ones, if there are any."""

    is_known: bool
    is_sampled: bool
    gate: tuple[int, float] | None  # (residual count, squared threshold) if one threshold truncates all rows
    max_threshold_sq: float  # the maximum over the batches

    @staticmethod
    def from_layout(layout: Layout) -> "Noise":
        terms = [binding.term for binding in layout.bindings]
        sampled = list(filter(layout.is_sampled, terms))
        gate = (terms[0].residual_count, terms[0].threshold_sq) if len(sampled) == len(terms) == 1 else None
        threshold_sq = max((term.threshold_sq for term in sampled), default=0.0)
        return Noise(any(term.has_known_noise for term in sampled or terms), bool(sampled), gate, threshold_sq)


def _compute_truncated_variance(residual_count: int, threshold_sq: Any) -> Any:
    """The fraction of its variance that a standard normal residual retains when truncated at `threshold_sq`."""
    from scipy.special import chdtr

    return chdtr(residual_count + 2, threshold_sq) / chdtr(residual_count, threshold_sq)


def _count_redundant_residuals(records: Any, noise: Noise) -> Any:
    """The degrees of freedom of the noise's estimate."""
    sampled = records[:, Header.INLIER_RESIDUALS] / (1 + records[:, Header.COPY_COUNT])
    always_on = records[:, Header.ALWAYS_ON_RESIDUALS]
    redundancy = sampled + always_on - records[:, Header.RANK]
    return np.maximum(np.minimum(sampled if noise.is_sampled else always_on, redundancy), 1)


def estimate_noise_variance(records: Any, noise: Noise) -> Any:
    variance: Any = np.ones(len(records))
    if not noise.is_known:
        cost = records[:, Header.INLIER_COST if noise.is_sampled else Header.ALWAYS_ON_COST]
        variance = cost / (1 + records[:, Header.COPY_COUNT]) / _count_redundant_residuals(records, noise)
    if noise.gate is None:
        return variance
    # A threshold near the noise level truncates the residuals, and correlates the inlier set with the estimate's error.
    residual_count, threshold_sq = noise.gate
    measured = variance
    for _ in range(1 if noise.is_known else 8):
        retained_fraction = np.clip(
            _compute_truncated_variance(residual_count, threshold_sq / np.maximum(variance, 1e-300)), 0.25, 1
        )
        variance = measured if noise.is_known else measured / retained_fraction
    return variance / retained_fraction


def compute_variance_bound(records: Any, noise: Noise) -> Any:
    """The noise variance. An estimate from few residuals is inflated by the F distribution."""
    from scipy.special import fdtri

    variance = estimate_noise_variance(records, noise)
    if noise.is_known or not noise.is_sampled:
        return variance
    rank = np.maximum(records[:, Header.RANK], 1)
    thresholds = [compute_chi_squared_threshold(int(each), _FOUR_SIGMA_TAIL) for each in rank.tolist()]
    scale = fdtri(rank, _count_redundant_residuals(records, noise), _CONFIDENCE) * rank / thresholds
    return np.maximum(variance, np.minimum(variance * scale, noise.max_threshold_sq / _MIN_THRESHOLD_SIGMAS**2))
