"""Computes each loop closure's cost, and an adaptive threshold from the costs."""

import math
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.solver.chi_squared import compute_chi_squared_threshold
from cunls_ros.solver.pose_graph.graph import PoseGraph
from cunls_ros.solver.sparse.optimizer import SparseOptimizer

_MAX_EXACT_WORK = 3e7  # loops times entries of the Cholesky factor
_SAMPLE_COUNT, _BORDERLINE_COUNT = 20, 32
_ABSORBED_FRACTION = 0.15
_STATED_TAIL_PROBABILITY = 1e-3
MIN_LOOP_COUNT = 8
_GAP_RATIO = 2.0
_MAX_MEDIAN_RATIO = 40.0
_GROSS_ERROR_RAD = 0.1
NEGLIGIBLE_COST = 1e-10  # a loop that is exact or not redundant carries no information about the noise


class LoopCosts(NamedTuple):
    costs: Any  # the increase of the minimum sum of squares due to each loop
    is_absorbed: Any  # the loop's own residual holds little of that cost, because the graph deforms
    residuals: Any  # whitened
    covariances: Any  # of each residual in a fit without its loop


def _regularize(covariances: Any) -> Any:
    return covariances + 1e-7 * np.eye(covariances.shape[1])  # the covariance of a non-redundant loop is singular


def _solve_regularized(covariances: Any, residuals: Any) -> Any:
    return np.linalg.solve(_regularize(covariances), residuals[..., None])[..., 0]


def compute_loop_costs(optimizer: SparseOptimizer) -> LoopCosts:
    """Requires a fit of the accepted loops.

    Residuals are insufficient: the odometry deforms to absorb a single false loop, and drifts from an excluded true
    one. In a large graph the costs are Monte Carlo estimates, and exact only for the loops nearest to the threshold.
    """
    system, equations = optimizer.system, optimizer.equations
    loops, is_accepted = system.batches[0], system.weights[: system.sampled_count] > 0
    residuals = loops.columns[:, 0]
    flipped = residuals.copy()  # each residual with its loop's acceptance inverted
    identity = np.eye(residuals.shape[1])
    covariances = np.tile(identity, (len(residuals), 1, 1))
    if equations.factor():
        is_exact = np.full(len(residuals), len(residuals) * equations.cholesky.fill <= _MAX_EXACT_WORK)
        if not is_exact.all():
            noise = equations.sample_residual_noise(loops, _SAMPLE_COUNT)
            covariances = noise.swapaxes(1, 2) @ noise / (_SAMPLE_COUNT - len(identity))
            flipped = _solve_regularized(covariances, residuals)
            order = np.argsort((residuals * flipped).sum(axis=1))
            is_exact[order[is_accepted[order]][-_BORDERLINE_COUNT:]] = True
            is_exact[order[~is_accepted[order]][:_BORDERLINE_COUNT]] = True
        signs = np.where(is_accepted[is_exact], -1.0, 1.0)[:, None, None]
        covariances[is_exact] = identity + signs * equations.compute_residual_covariances(loops, is_exact)
        flipped[is_exact] = _solve_regularized(covariances[is_exact], residuals[is_exact])
        covariances[is_accepted] = np.linalg.inv(_regularize(covariances[is_accepted]))
    costs, fitted = abs((residuals * flipped).sum(axis=1)), np.where(is_accepted[:, None], residuals, flipped)
    return LoopCosts(costs, np.square(fitted).sum(axis=1) < _ABSORBED_FRACTION * costs, residuals, covariances)


def _get_max_cost_ratio(count: int) -> float:
    """The maximum ratio of the largest to the median cost of `count` true loops: a power law fitted to real graphs."""
    return float(4 * count**0.6)


class AdaptiveThreshold:
    """Estimates the maximum cost of true loops from the costs. With too few loops, it uses the stated noise."""

    def __init__(self, graph: PoseGraph) -> None:
        loop_count = (~graph.trusted).sum()
        stated = compute_chi_squared_threshold(graph.group.dimension, _STATED_TAIL_PROBABILITY)
        # Above 100 loops the threshold rises, so that the expected number of rejected true loops stays constant.
        self.stated_threshold = stated + 2 * math.log(max(loop_count / 100, 1))
        rotation_information = np.sort(graph.information[~graph.trusted, 0, 0])
        # A loop with this cost is considered false, not noisier than stated.
        self._gross_cost = _GROSS_ERROR_RAD**2 * rotation_information[loop_count // 2]
        self.has_high_costs = False  # set by `compute_initial`: nearly all loops disagree with the odometry

    def compute_initial(self, costs: Any) -> float:
        """The threshold from the costs against odometry alone. Only the lowest costs need to be those of true loops."""
        if len(costs := costs[costs > NEGLIGIBLE_COST]) < MIN_LOOP_COUNT:
            return self.stated_threshold
        rank = max(len(costs) // 20, 2)
        low = np.sort(costs)[rank]
        self.has_high_costs = bool(low >= self._gross_cost)
        return self._clamp_threshold(min(_get_max_cost_ratio(rank), _MAX_MEDIAN_RATIO) * low, low)

    def compute_next(self, loop_costs: LoopCosts, is_accepted: Any) -> Any:
        """Each loop's threshold: the first wide gap above the bulk of the accepted costs.

        Real errors have heavier tails than chi-squared, so the bulk's dispersion and size bound the gap's position.
        """
        costs, ordered = loop_costs.costs, np.sort(loop_costs.costs[is_accepted & (loop_costs.costs > NEGLIGIBLE_COST)])
        if (count := len(ordered)) < MIN_LOOP_COUNT:
            return np.full(len(costs), self.stated_threshold)
        median = ordered[count // 2]
        dispersion = min(ordered[count * 9 // 10 - 1] / median, 6.0)
        threshold_sq = median * dispersion * (_GAP_RATIO * dispersion + 50 / count)
        ceiling = max(threshold_sq, median * dispersion**4)
        for cost in np.sort(costs[costs > threshold_sq / _GAP_RATIO]).tolist():
            if cost > threshold_sq:
                break
            threshold_sq = min(ceiling, _GAP_RATIO * cost)
        threshold_sq = self._clamp_threshold(min(threshold_sq, _get_max_cost_ratio(count) * median), median)
        # An absorbed loop's error is a sum of many errors, so its tail is light, and a false one deforms the whole map.
        strict = self._clamp_threshold(min(threshold_sq, _MAX_MEDIAN_RATIO * median), median)
        return np.where(loop_costs.is_absorbed & (costs.max() > threshold_sq), strict, threshold_sq)

    def _clamp_threshold(self, threshold_sq: float, typical: float) -> float:
        max_threshold = self.stated_threshold
        if typical < self._gross_cost:
            max_threshold = max(max_threshold, _MAX_MEDIAN_RATIO * typical)
        return float(min(threshold_sq, max_threshold))
