"""`GncMinimizer` on a sparse system."""

import math
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.solver.gnc import GncRun
from cunls_ros.solver.options import GncOptions
from cunls_ros.solver.sparse.optimizer import OptimizerResult, SparseOptimizer
from cunls_ros.solver.sparse.resampling import resample_states

_MAX_ERROR_RATIO, _INLIER_QUANTILE = 50, 0.25  # the local start is convex up to this multiple of that quantile
_MIN_MAX_ERROR = 2.0  # in squared thresholds
_SUFFICIENT_INLIER_FRACTION = 0.9
_MAX_RESAMPLINGS = 4


class _Candidate(NamedTuple):
    truncated_cost: float
    values: Any
    gnc_run: GncRun
    optimization: OptimizerResult


def _compute_local_max_error(errors: Any) -> float:
    errors = errors[np.isfinite(errors)]
    return max(_MAX_ERROR_RATIO * float(np.quantile(errors, _INLIER_QUANTILE)) if len(errors) else 0.0, _MIN_MAX_ERROR)


def solve_gnc(optimizer: SparseOptimizer, options: GncOptions) -> tuple[OptimizerResult, int]:
    """Sets the system's weights to the inlier mask. Returns the final optimization's result and the GNC step count.

    A convex first fit discards the initial values, and in it one outlier can send a landmark to infinity. So unless
    always-on rows determine the states, a GNC run that stays near the initial values competes with it.
    """
    system, initial_values = optimizer.system, optimizer.system.x
    thresholds_sq = system.repeat_by_row([batch.binding.term.threshold_sq for batch in system.batches])
    thresholds_sq = thresholds_sq[: system.sampled_count]
    weights = system.weights[: system.sampled_count]
    weights[:] = 0
    is_anchored = options.loss == "tls" and system.sampled_count < len(system.weights) and optimizer.is_determined()
    local_max_error = _compute_local_max_error(system.squares[: system.sampled_count] / thresholds_sq)
    candidates = []
    for max_error in (math.inf,) if is_anchored else (local_max_error, math.inf):
        system.evaluate(initial_values)
        gnc_run = optimizer.run_gnc(options, thresholds_sq, is_anchored=is_anchored, max_error=max_error)
        optimization = optimizer.fit_inliers(thresholds_sq, options.final_iterations)
        candidates.append(
            _Candidate(system.compute_truncated_costs(thresholds_sq).sum(), system.x, gnc_run, optimization)
        )
        if max_error < math.inf and weights.mean() >= _SUFFICIENT_INLIER_FRACTION and optimizer.is_determined():
            break
    _, values, gnc_run, optimization = min(candidates, key=lambda candidate: candidate.truncated_cost)
    system.evaluate(values)
    for _ in range(_MAX_RESAMPLINGS):
        if not resample_states(system, thresholds_sq, initial_values):
            break
        optimization = optimizer.fit_inliers(thresholds_sq, options.final_iterations)
    weights[:] = system.squares[: system.sampled_count] <= thresholds_sq
    return OptimizerResult(optimization.costs, optimization.has_converged and gnc_run.has_converged), gnc_run.step_count
