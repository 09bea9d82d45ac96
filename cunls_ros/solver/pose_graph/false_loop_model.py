"""The probability that a false loop has a low cost by chance.

A false loop has a uniform rotation error and a normal translation error. The probability that its cost is under c is
at most the volume of the ellipsoid {error: cost <= c} times the peak density. It is independent of the scale of the
information matrices, so it still separates true from false loops where the stated noise is far too large.
"""

import math
from typing import Any

import numpy as np

from cunls_ros.solver.pose_graph.graph import PoseGraph

_ROTATION_VOLUMES = {1: 2 * math.pi, 3: 8 * math.pi**2}  # of SO(2) and SO(3), by dimension
_MIN_ROTATION_VOLUME = 0.05
_MIN_FIT_COUNT, _MIN_FIT_FRACTION = 30, 0.9  # fewer rejected loops may be true ones that share one drift
_WIDTH_PER_MEDIAN = 4.0  # of a uniform distribution about zero, over the median of its absolute value
_MIN_REDUNDANCY = 1e-6  # under this, nothing else in the graph measures the loop's relative pose
_MIN_EIGENVALUE_RATIO = 1e-12


def _compute_ball_volume(dimension: int) -> float:
    return float(math.pi ** (dimension / 2) / math.gamma(dimension / 2 + 1))


class FalseLoopModel:
    """Holds, for each loop, the volume of its error ellipsoid at unit cost. `update` sets it for the current fit."""

    def __init__(self, graph: PoseGraph) -> None:
        is_loop = ~graph.trusted
        self.dimension, self._translation_size = graph.group.dimension, graph.steps.shape[1] - 1
        self._rotation_size = self.dimension - self._translation_size
        roots = graph.sqrt_information[is_loop]
        eigenvalues = np.square(roots).sum(axis=2)
        self._has_full_rank = eigenvalues[:, 0] > _MIN_EIGENVALUE_RATIO * eigenvalues[:, -1]
        eigenvalues[~self._has_full_rank] = 1
        self._inverse_roots = roots.swapaxes(1, 2) / eigenvalues[:, None]
        self._measurement_log_dets = -np.log(eigenvalues).sum(axis=1)
        # A false loop connects poses that are at least a few steps apart.
        self._min_sigma = max(3 * float(np.linalg.norm(graph.steps[:, :-1, -1], axis=1).mean()), 1e-30)

    def update(self, residuals: Any, covariances: Any, is_accepted: Any) -> None:
        """Takes the whitened residuals, and the covariance of each in a fit without its own loop."""
        log_dets = np.linalg.slogdet(covariances)[1]
        is_unchecked = is_accepted & (log_dets > -self.dimension * math.log(_MIN_REDUNDANCY))
        self.is_testable, self.log_dets = self._has_full_rank & ~is_unchecked, log_dets + self._measurement_log_dets
        rotation_rows = self._inverse_roots[:, : self._rotation_size]
        self._rotation_log_dets = np.linalg.slogdet(rotation_rows @ covariances @ rotation_rows.swapaxes(1, 2))[1]
        self._fit_outliers(abs(self._inverse_roots @ residuals[:, :, None])[~is_accepted], len(residuals))

    def _fit_outliers(self, errors: Any, loop_count: int) -> None:
        """Estimates the distribution of false loops from the absolute errors of the rejected ones."""
        rotations, translations = np.split(errors, [self._rotation_size], axis=1)
        self._sigma = max(self._min_sigma, 1.48 * float(np.median(translations)) if len(errors) else 0.0)
        self._rotation_volume = _ROTATION_VOLUMES[self._rotation_size]
        if len(errors) >= max(_MIN_FIT_COUNT, _MIN_FIT_FRACTION * loop_count):
            # On level ground, even false loops have little error in roll and pitch.
            volume = float(np.prod(_WIDTH_PER_MEDIAN * np.median(rotations, axis=0)))
            self._rotation_volume = min(self._rotation_volume, max(volume, _MIN_ROTATION_VOLUME))

    def _get_bounds(self) -> list[tuple[Any, float]]:
        """(log a, b) of two upper bounds a * cost ** b on the probability: from the whole error and its rotation."""
        rotation_volume = self._rotation_volume
        volume = rotation_volume * (2 * math.pi * self._sigma**2) ** (self._translation_size / 2)
        spaces = (
            (self.dimension, self.log_dets, volume),
            (self._rotation_size, self._rotation_log_dets, rotation_volume),
        )
        return [(math.log(_compute_ball_volume(size) / total) + dets / 2, size / 2) for size, dets, total in spaces]

    def compute_probabilities(self, costs: Any) -> Any:
        """For each loop, the probability that a false one in its position costs at most this much."""
        bounds = [np.exp(log_factor) * costs**power for log_factor, power in self._get_bounds()]
        return np.where(self.is_testable, np.minimum(*bounds), 0.0)

    def compute_max_costs(self, probabilities: Any) -> Any:
        """The inverse of `compute_probabilities`."""
        bounds = [np.exp((np.log(probabilities) - log_factor) / power) for log_factor, power in self._get_bounds()]
        return np.where(self.is_testable, np.maximum(*bounds), np.inf)
