"""The roles of a batch in a robust minimizer."""

import math
from dataclasses import dataclass, field
from typing import Any

from cunls_ros.solver.chi_squared import compute_chi_squared_threshold


@dataclass(frozen=True)
class AlwaysOn:
    """The batch is part of every solve, and its rows are never classified."""


@dataclass(frozen=True)
class Sampled:
    """The batch may contain outliers. A row is an inlier if the norm of its whitened residual is at most `threshold`.

    `quantile` instead derives the threshold that accepts that fraction of the true inliers. `quality` has one score per
    row, higher for more probable inliers, and biases the sampling.
    """

    threshold: float | None = None
    quantile: float | None = field(default=None, kw_only=True)
    quality: Any = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if (self.threshold is None) == (self.quantile is None):
            raise ValueError("Sampled takes either a threshold or a quantile")
        if self.threshold is not None and not 0 < self.threshold < math.inf:
            raise ValueError(f"threshold must be positive and finite, got {self.threshold}")
        if self.quantile is not None and not 0 < self.quantile < 1:
            raise ValueError(f"quantile must be between 0 and 1, got {self.quantile}")

    def get_squared_threshold(self, residuals: int) -> float:
        if self.quantile is None:
            return float(self.threshold or 0) ** 2
        return compute_chi_squared_threshold(residuals, 1 - self.quantile)
