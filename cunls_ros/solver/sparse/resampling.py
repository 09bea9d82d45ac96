"""RANSAC for single states with all others fixed, such as the landmarks of a bundle adjustment.

GNC is unreliable for a state with few rows: two outliers can move it to where all its rows are rejected. States that
share no row are independent given the rest, so each round tests one hypothesis for each of them.
"""

from typing import Any

import numpy as np

from cunls_ros.solver.sparse.system import System

_ROUND_COUNT = 48
_SAMPLE_ITERATIONS, _REFINEMENT_ITERATIONS = 5, 2
_MIN_INLIER_FRACTION = 0.75  # states with more keep their value
_DAMPING = 1e-9


def _find_inliers(system: System, thresholds_sq: Any) -> Any:
    """A mask of all rows, in which the always-on ones count as inliers."""
    return np.append(
        system.squares[: system.sampled_count] <= thresholds_sq,
        np.ones(len(system.squares) - system.sampled_count, bool),
    )


def _select_states(system: System, is_inlier: Any) -> Any:
    """A mask of states with mostly sampled rows and few inliers. Of two that share a row, the one with fewer rows."""
    row_counts = system.sum_by_state(np.ones(len(is_inlier)))
    is_selected = system.sum_by_state(is_inlier) < _MIN_INLIER_FRACTION * row_counts
    is_selected &= 2 * system.sum_by_state(np.arange(len(is_inlier)) < system.sampled_count) > row_counts
    ranks = np.argsort(np.argsort(row_counts, kind="stable"))
    first, second = system.pairs[:, is_selected[system.pairs].all(axis=0)]
    is_selected[np.where(ranks[first] > ranks[second], first, second)] = False
    return is_selected


class _Resampler:
    """Arrays with an entry for each of `rows` belong to the selected state that the row refers to."""

    def __init__(self, system: System, thresholds_sq: Any, is_selected: Any) -> None:
        self._system, self._thresholds_sq, self._is_selected = system, thresholds_sq, is_selected
        self.rows, self.states = system.incidence[:, is_selected[system.incidence[1]]]
        self._is_always_on = self.rows >= system.sampled_count
        self._row_counts = self._sum_by_state(np.ones(len(system.squares)))

    def _sum_by_state(self, values: Any) -> Any:
        return np.bincount(self.states, values[self.rows], len(self._is_selected))

    def compute_costs(self) -> Any:
        """Each state's truncated cost at the system's current value."""
        return self._sum_by_state(self._system.compute_truncated_costs(self._thresholds_sq))

    def find_significant_states(self) -> Any:
        """Among many outliers, some sample has one redundant residual that fits by chance. Two rarely do."""
        is_inlier = _find_inliers(self._system, self._thresholds_sq)
        redundancies = self._sum_by_state(is_inlier * self._system.residual_counts) - self._system.sizes
        return redundancies >= np.where(2 * self._sum_by_state(is_inlier) > self._row_counts, 1, 2)

    def draw_samples(self, generator: np.random.Generator) -> Any:
        """For each state, random sampled rows with just as many residuals as it has unknowns, or a few more."""
        order = np.lexsort((generator.random(len(self.rows)) + self._is_always_on, self.states))
        states, counts = self.states[order], self._system.residual_counts[self.rows[order]]
        preceding = np.cumsum(counts) - counts
        is_drawn = np.empty(len(order), bool)
        is_drawn[order] = preceding - preceding[np.searchsorted(states, states)] < self._system.sizes[states]
        return is_drawn | self._is_always_on

    def take_step(self, is_used: Any) -> None:
        """One Gauss-Newton step of each state on its used rows."""
        system = self._system
        weights = np.zeros(len(system.weights))
        weights[self.rows] = is_used * np.maximum(system.loss_derivatives[self.rows], 0)
        blocks, gradient = system.compute_diagonal_blocks(weights, self._is_selected), system.multiply(weights)
        is_unknown = np.arange(blocks.shape[1]) < system.sizes[self._is_selected, None]
        is_moved, right_sides = np.repeat(self._is_selected, system.sizes), np.zeros(is_unknown.shape)
        right_sides[is_unknown] = -gradient[is_moved]
        diagonals = np.einsum("nii->ni", blocks)
        diagonals += np.where(diagonals > 0, _DAMPING * diagonals, 1.0)
        step = np.zeros(len(gradient))
        step[is_moved] = np.nan_to_num(np.linalg.solve(blocks, right_sides[..., None]))[is_unknown, 0]
        system.evaluate(system.apply_step(step))


def resample_states(system: System, thresholds_sq: Any, initial_values: Any) -> bool:
    """Moves poorly supported states to values of lower truncated cost. Returns whether any gained an inlier.

    `thresholds_sq` has one entry per sampled row. Hypotheses start at `initial_values`, a flat state vector.
    """
    was_inlier = _find_inliers(system, thresholds_sq)
    if not (is_selected := _select_states(system, was_inlier)).any():
        return False
    resampler, generator = _Resampler(system, thresholds_sq, is_selected), np.random.default_rng(0)
    previous_values, best_values, best_costs = system.x, system.x, resampler.compute_costs()
    start = np.where(np.repeat(is_selected, system.ambient_sizes), initial_values, system.x)
    for _ in range(_ROUND_COUNT):
        system.evaluate(start)
        sample = resampler.draw_samples(generator)
        for _ in range(_SAMPLE_ITERATIONS):
            resampler.take_step(sample)
        for _ in range(_REFINEMENT_ITERATIONS):
            resampler.take_step(_find_inliers(system, thresholds_sq)[resampler.rows])
        costs = np.where(resampler.find_significant_states(), resampler.compute_costs(), np.inf)
        best_values = np.where(np.repeat(costs < best_costs, system.ambient_sizes), system.x, best_values)
        best_costs = np.minimum(costs, best_costs)
    system.evaluate(best_values)
    if not (has_gained := bool((_find_inliers(system, thresholds_sq) & ~was_inlier).any())):
        system.evaluate(previous_values)
    return has_gained
