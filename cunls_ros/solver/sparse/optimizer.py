"""Gauss-Newton, Levenberg-Marquardt and graduated non-convexity on a sparse system."""

import math
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.solver.gnc import GNC_LOSSES, GncRun, run_gnc
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.options import CommonOptions, DampingOptions, GncOptions
from cunls_ros.solver.sparse.normal import NormalEquations
from cunls_ros.solver.sparse.system import System
from cunls_ros.solver.step_control import MAX_STEP_HALVINGS, compute_gain_ratio, compute_next_damping

_MAX_REFITS = 10


class OptimizerResult(NamedTuple):
    costs: list[float]  # after each step
    has_converged: bool


class SparseOptimizer:
    """Updates `system.x`. The problem's states are unchanged until `commit`."""

    def __init__(self, layout: Layout, options: CommonOptions) -> None:
        self.options, self.system = options, System(layout, options)
        self.equations = NormalEquations(self.system)
        self.gauge_freedom = options.gauge_freedom or max(term.factor.gauge_freedom for term in layout.problem.terms)

    def commit(self) -> None:
        self.system.states.write(self.system.x, self.system.states.allocate_outputs())

    def is_determined(self) -> bool:
        """Leaves the undamped system at the current state factored."""
        return self.equations.factor() and self.equations.is_determined(self.gauge_freedom)

    def _try_step(self, step: Any, predicted: float, min_gain_ratio: float = 0.0, max_halvings: int = 0) -> float:
        """Backtracks along `step`. Returns the gain ratio of the accepted step, or -1 if the state is unchanged."""
        system = self.system
        start, cost, skipped_count = system.x, system.cost, system.skipped_count
        for halving_count in range(max_halvings + 1):
            system.evaluate(system.apply_step(step / 2**halving_count))
            gain_ratio = compute_gain_ratio(cost - system.cost, predicted, cost, system.skipped_count - skipped_count)
            if gain_ratio >= min_gain_ratio:
                return float(gain_ratio)
            system.x = start
        system.evaluate(start)
        return -1.0

    def optimize(self, max_iterations: int, *, is_approximate: bool = False) -> OptimizerResult:
        """Minimizes the weighted cost."""
        options, system, costs = self.options, self.system, list[float]()
        damping = options.initial_lambda if isinstance(options, DampingOptions) else 0.0
        while len(costs) < max_iterations and self.equations.factor(damping, is_approximate=is_approximate):
            step, predicted = self.equations.compute_step()
            if not math.isfinite(predicted):
                break
            is_small = step @ step <= options.state_tolerance or predicted <= options.cost_tolerance * system.cost
            if not isinstance(options, DampingOptions):
                gain_ratio = self._try_step(step, predicted, max_halvings=0 if is_small else MAX_STEP_HALVINGS)
                is_done = is_small or gain_ratio < 0
            elif (gain_ratio := self._try_step(step, predicted, options.step_accept_threshold)) >= 0 and is_small:
                # Any damping suppresses the low-curvature modes of a long chain, so convergence requires lambda_min.
                is_done, damping = damping <= options.lambda_min, options.lambda_min
            else:
                is_done = gain_ratio < 0 and (is_small or damping >= options.lambda_max)
                damping = float(compute_next_damping(options, damping, gain_ratio))
            costs.append(system.cost)
            if is_done:
                return OptimizerResult(costs, True)
        return OptimizerResult(costs, False)

    def run_gnc(
        self, options: GncOptions, thresholds_sq: Any, *, is_anchored: bool, max_error: float = math.inf
    ) -> GncRun:
        """`thresholds_sq` has one entry per sampled row. `is_anchored` means that always-on rows determine the states.

        Anchored states skip the initial fit to all rows, in which outliers would wrap rotations into a local minimum.
        So does a finite `max_error`, in squared thresholds: it starts at a mu that gives larger errors little weight.
        """
        system, is_first = self.system, True

        def solve(weights: Any) -> Any:
            nonlocal is_first
            system.weights[: system.sampled_count] = weights * ~np.isnan(system.squares[: system.sampled_count])
            if not is_first:
                self.optimize(options.inner_iterations, is_approximate=is_anchored)
            elif not is_anchored and max_error == math.inf:
                self.optimize(max(options.final_iterations, options.inner_iterations))
            is_first = False
            return system.squares[: system.sampled_count] / thresholds_sq

        return run_gnc(
            solve, system.sampled_count, GNC_LOSSES[options.loss], options.mu_step, options.max_steps, max_error
        )

    def fit_inliers(self, thresholds_sq: Any, max_iterations: int) -> OptimizerResult:
        """Alternates fitting and classifying until the inlier set is stable. The weights become the inlier mask."""
        system, costs = self.system, list[float]()
        weights = system.weights[: system.sampled_count]
        weights[:] = system.squares[: system.sampled_count] <= thresholds_sq
        for _ in range(_MAX_REFITS):
            optimization = self.optimize(max_iterations)
            costs += optimization.costs
            fitted, weights[:] = weights.copy(), system.squares[: system.sampled_count] <= thresholds_sq
            if np.array_equal(fitted, weights):
                return OptimizerResult(costs, optimization.has_converged)
        return OptimizerResult(costs, False)
