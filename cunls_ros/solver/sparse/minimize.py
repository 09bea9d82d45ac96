"""Runs the sparse solver with a minimizer's options, and writes the same result record as the kernels."""

import functools
from typing import Any

import numpy as np

from cunls_ros.backend.cuda import import_cupy
from cunls_ros.solver.interface import LAST_SUCCESS, MAX_RECORDED_COSTS, Header, Termination
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.noise import Noise, estimate_noise_variance
from cunls_ros.solver.options import CommonOptions, GncOptions
from cunls_ros.solver.sparse.gnc import solve_gnc
from cunls_ros.solver.sparse.optimizer import OptimizerResult, SparseOptimizer
from cunls_ros.solver.sparse.support import find_distinct_rows, find_unconfirmed_states
from cunls_ros.solver.states import Selection, States
from cunls_ros.solver.summary import GncSummary, Summary

MAX_COVARIANCE_UNKNOWNS = 10_000


class SparseSummary(Summary):
    """Holds the factored system, and computes covariances on demand."""

    def __init__(self, optimizer: SparseOptimizer, record: Any, is_unconstrained: Any) -> None:
        system = optimizer.system
        sampled = [batch for batch in system.batches if system.layout.is_sampled(batch.binding.term)]
        self.success = bool(record[Header.TERMINATION] <= LAST_SUCCESS)
        self._equations, self._states, self._is_referenced = optimizer.equations, system.states, system.is_referenced
        self._records, self._copies, self._output = record[None], None, system.weights[: system.sampled_count] > 0
        self._masks = {batch.binding: batch.span for batch in sampled}
        self._device_masks = {
            batch.binding: import_cupy().asarray(self._output[batch.span])
            for batch in sampled
            if batch.binding.is_on_device()
        }
        self._noise = Noise.from_layout(system.layout)
        is_degenerate = np.repeat(np.broadcast_to(is_unconstrained, system.sizes.shape), system.sizes)
        self.unconstrained_states = system.states.find_states(is_degenerate) if is_degenerate.any() else []

    @functools.cached_property
    def _variance(self) -> float:
        return float(estimate_noise_variance(self._records, self._noise)[0])

    def covariance_of(self, *states: States | Selection) -> Any:
        """The joint marginal covariance of some states. It is arbitrarily large along a gauge freedom."""
        indices = self._states.get_tangent_indices(states)
        if len(indices) > MAX_COVARIANCE_UNKNOWNS:
            raise ValueError(
                f"a covariance of {len(indices)} unknowns exceeds the limit of {MAX_COVARIANCE_UNKNOWNS}: "
                "pass fewer states to covariance_of"
            )
        if not self.success:
            return np.diag(np.full(len(indices), np.inf))
        result = np.empty((len(indices), len(indices)))
        for row, index in zip(result, indices, strict=True):
            unit = np.zeros(len(self._is_referenced))
            unit[index] = self._is_referenced[index]
            row[:] = self._equations.cholesky.solve(unit)[indices]
        return (result + result.T) * (self._variance / 2)


class SparseGncSummary(SparseSummary, GncSummary):
    pass


def _evaluate_result(optimizer: SparseOptimizer, optimization: OptimizerResult, record: Any) -> tuple[Termination, Any]:
    """Writes the final fit to the record. Returns the termination, and a mask of the states that cause a failure."""
    system, sampled = optimizer.system, optimizer.system.sampled_count
    used = system.weights * ~np.isnan(system.squares)
    costs, residuals = used * system.losses, used * system.residual_counts
    record[[Header.INLIER_COST, Header.ALWAYS_ON_COST]] = costs[:sampled].sum(), costs[sampled:].sum()
    record[[Header.INLIER_RESIDUALS, Header.ALWAYS_ON_RESIDUALS]] = residuals[:sampled].sum(), residuals[sampled:].sum()
    record[[Header.NUM_INLIERS, Header.NUM_SKIPPED]] = used[:sampled].sum(), system.skipped_count
    record[Header.RANK] = system.is_referenced.sum() - optimizer.gauge_freedom
    record[Header.NUM_ITERATIONS], recorded = len(optimization.costs), optimization.costs[: MAX_RECORDED_COSTS - 1]
    record[len(Header) + 1 :][: len(recorded)] = recorded
    # Inliers without redundancy would fit any measurements.
    residuals *= find_distinct_rows(system, used > 0)
    if system.layout.has_roles and not (used[:sampled].any() and residuals.sum() > record[Header.RANK]):
        return Termination.NO_CONSENSUS, False
    if not optimizer.equations.factor():
        return Termination.DEGENERATE, False
    if not optimizer.equations.is_determined(optimizer.gauge_freedom):
        return Termination.DEGENERATE, optimizer.equations.find_unconstrained_states(optimizer.gauge_freedom)
    if sampled and (is_unconfirmed := find_unconfirmed_states(system, used > 0, residuals)).any():
        return Termination.NO_CONSENSUS, is_unconfirmed
    return Termination.CONVERGED if optimization.has_converged else Termination.MAX_ITERATIONS, False


def minimize_sparse(minimizer: CommonOptions, layout: Layout) -> Any:
    """Solves on one CPU core in float64, and writes the result to the states if it succeeds."""
    optimizer, record = SparseOptimizer(layout, minimizer), np.zeros(len(Header) + MAX_RECORDED_COSTS)
    system = optimizer.system
    record[Header.INITIAL_COST], is_unconstrained = system.cost, False
    if not isinstance(minimizer, GncOptions):
        termination, is_unconstrained = _evaluate_result(
            optimizer, optimizer.optimize(getattr(minimizer, "max_iterations", 0)), record
        )
    elif skipped := np.isnan(system.squares[system.sampled_count :]).sum():
        termination, record[Header.NUM_SKIPPED] = Termination.INVALID_ALWAYS_ON, skipped
    else:
        optimization, record[Header.NUM_ROUNDS] = solve_gnc(optimizer, minimizer)
        termination, is_unconstrained = _evaluate_result(optimizer, optimization, record)
    record[Header.TERMINATION] = termination.code
    summary = (SparseGncSummary if layout.has_roles else SparseSummary)(optimizer, record, is_unconstrained)
    if summary.success:
        optimizer.commit()
    return summary
