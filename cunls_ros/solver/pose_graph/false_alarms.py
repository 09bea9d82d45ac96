"""Adjusts each loop's threshold so that few false loops pass by chance, and long true loops do pass."""

import math
from typing import Any

import numpy as np

from cunls_ros.solver.pose_graph.false_loop_model import FalseLoopModel
from cunls_ros.solver.pose_graph.graph import PoseGraph
from cunls_ros.solver.pose_graph.loop_selection import MIN_LOOP_COUNT, NEGLIGIBLE_COST, LoopCosts

_MAX_FALSE_ALARM_RATE = 0.3  # of one loop, and among the inliers of similar cost
_FALSE_ALARM_RATE_PER_INLIER = 0.01
_MAX_CONSENSUS_FALSE_ALARMS = 0.01  # the expected number of equally consistent sets among false loops
_SIGNIFICANCE_LEVEL = 0.01
_MAX_LONG_LOOP_FALSE_ALARMS = 0.1
_LONG_LOOP_VARIANCE_RATIO = 3.0  # per axis, to the median inlier


class FalseAlarmControl:
    """`initial` holds the costs against odometry alone, and `stated_threshold` is for the stated noise."""

    def __init__(self, graph: PoseGraph, initial: LoopCosts, stated_threshold: float) -> None:
        self._model, self._stated_threshold = FalseLoopModel(graph), stated_threshold
        self._model.update(initial.residuals, initial.covariances, initial.costs <= NEGLIGIBLE_COST)
        self._initial_probabilities = self._model.compute_probabilities(initial.costs)

    def compute_initial_thresholds(self) -> Any:
        """The costs against odometry that are significant by Benjamini and Hochberg's procedure."""
        probabilities = np.sort(self._initial_probabilities[self._model.is_testable])
        levels = _MAX_FALSE_ALARM_RATE * np.arange(1, len(probabilities) + 1) / len(probabilities)
        min_level = _MAX_FALSE_ALARM_RATE / len(self._initial_probabilities)
        return self._model.compute_max_costs(levels[probabilities <= levels].max(initial=min_level))

    def adjust_thresholds(self, thresholds_sq: Any, loop_costs: LoopCosts, is_accepted: Any) -> Any:
        """`thresholds_sq` are the adaptive thresholds from the inliers' costs."""
        self._model.update(loop_costs.residuals, loop_costs.covariances, is_accepted)
        adjusted = self._lower_thresholds(thresholds_sq, loop_costs.costs)
        if (is_accepted & (loop_costs.costs > NEGLIGIBLE_COST)).sum() < MIN_LOOP_COUNT:
            return adjusted
        return np.maximum(adjusted, self._compute_long_loop_thresholds(loop_costs.costs, is_accepted))

    def _lower_thresholds(self, thresholds_sq: Any, costs: Any) -> Any:
        """Lowers each threshold until the outliers would rarely pass it, compared with the inliers of similar cost."""
        is_inlier = costs <= thresholds_sq
        is_significant = self._model.is_testable & (self._model.compute_probabilities(costs) < _SIGNIFICANCE_LEVEL)
        if is_inlier.all() and is_significant.sum() >= max(MIN_LOOP_COUNT, len(costs) / 2):
            return thresholds_sq  # no evidence of false loops
        while True:
            inlier_costs, outlier_count = np.sort(costs[is_inlier & (costs > NEGLIGIBLE_COST)]), int((~is_inlier).sum())
            # Few inliers among many outliers may all be false alarms, so each has to be more significant.
            rate = _FALSE_ALARM_RATE_PER_INLIER * len(inlier_costs) + _MAX_FALSE_ALARM_RATE / (outlier_count + 1)
            similar_counts = np.maximum(len(inlier_costs) - np.searchsorted(inlier_costs, costs / 2), 1)
            probabilities = min(rate, _MAX_FALSE_ALARM_RATE) * similar_counts / max(outlier_count, 1)
            thresholds_sq = np.minimum(
                thresholds_sq, self._model.compute_max_costs(np.minimum(probabilities, _MAX_FALSE_ALARM_RATE))
            )
            if np.array_equal(costs <= thresholds_sq, is_inlier):
                return thresholds_sq
            is_inlier = costs <= thresholds_sq

    def _compute_long_loop_thresholds(self, costs: Any, is_accepted: Any) -> Any:
        """Tests long loops against the stated noise, since short loops do not predict their drift.

        A loop is long if its relative pose is far less certain than the inliers' are. Other loops get 0.
        """
        model = self._model
        margin = model.dimension * math.log(_LONG_LOOP_VARIANCE_RATIO)
        is_long = model.is_testable & (model.log_dets > np.median(model.log_dets[is_accepted]) + margin)
        is_plausible = costs <= np.minimum(self._stated_threshold, model.compute_max_costs(_MAX_FALSE_ALARM_RATE))
        is_false = ~is_accepted & ~(is_long & is_plausible)
        # The expected number of long false loops: those observed, plus a term in the odds of any loop being false.
        false_count = (is_false & is_long).sum() + 10 * is_false.sum() / is_accepted.sum()
        probability = min(_MAX_FALSE_ALARM_RATE, _MAX_LONG_LOOP_FALSE_ALARMS / max(false_count, 1e-9))
        return np.where(is_long, np.minimum(self._stated_threshold, model.compute_max_costs(probability)), 0.0)

    def find_chance_consensus(self, costs: Any, is_accepted: Any) -> Any:
        """A mask of the accepted loops if false ones would form as consistent a set by chance; else an empty mask.

        Two false loops can confirm each other, so the more significant half counts only as the odometry confirms it.
        """
        is_tested, outlier_count = is_accepted & self._model.is_testable, int((~is_accepted).sum())
        if outlier_count < MIN_LOOP_COUNT or not is_tested.any():
            return np.zeros_like(is_tested)
        probabilities = np.sort(self._model.compute_probabilities(costs)[is_tested])
        half_count = (len(probabilities) + 1) // 2
        probabilities[:half_count] = np.minimum(np.sort(self._initial_probabilities[is_tested])[:half_count], 1.0)
        subset_ratios = 1 + outlier_count / np.arange(1, len(probabilities) + 1)  # their product counts the subsets
        log_false_alarms = np.log(np.maximum(probabilities, 1e-300) * subset_ratios).sum()
        return is_tested & (log_false_alarms > math.log(_MAX_CONSENSUS_FALSE_ALARMS))
