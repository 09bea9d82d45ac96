"""The summaries of a solve. Fields are read lazily from the kernel's result record."""

import functools
from typing import Any

import numpy as np

from cunls_ros.solver import covariance
from cunls_ros.solver.degeneracy import find_unconstrained_states, format_unconstrained_states
from cunls_ros.solver.interface import MAX_RECORDED_COSTS, Header, Termination
from cunls_ros.solver.plan import Plan
from cunls_ros.solver.states import Selection, States

_TERMINATIONS = np.array(list(Termination), object)


def _make_record_property(entry: Header, value_type: type) -> Any:
    return property(lambda self: self._unwrap_copies(self._records[:, entry].astype(value_type)))


class Summary:
    """Costs are half the sum of the rows' losses. For a problem with copies, every field has one entry per copy."""

    _REPR_FIELDS: tuple[str, ...] = ("success", "termination", "initial_cost", "final_cost", "num_iterations")

    def __init__(self, plan: Plan, output: Any, records: Any, success: Any) -> None:
        self.success = success
        self._output, self._records, self._states = output, records, plan.states
        self._masks, self._device_masks = plan.masks, plan.device_masks
        self._copies, self._is_centered = plan.layout.problem.copies, plan.is_centered
        self._noise = plan.noise

    def _unwrap_copies(self, values: Any) -> Any:
        return values if self._copies else values.tolist()[0] if values.ndim == 1 else values[0]

    def _select_on_success(self, values: Any, otherwise: Any) -> Any:
        return self._unwrap_copies(np.where(self.success, values, otherwise))

    num_iterations = _make_record_property(Header.NUM_ITERATIONS, int)
    num_skipped = _make_record_property(Header.NUM_SKIPPED, int)

    @property
    def termination(self) -> Any:
        return self._unwrap_copies(_TERMINATIONS[self._records[:, Header.TERMINATION].astype(int)])

    @property
    def initial_cost(self) -> Any:
        """The cost of all rows that can be evaluated."""
        return self._unwrap_copies(self._records[:, Header.INITIAL_COST] / 2)

    @property
    def final_cost(self) -> Any:
        """The cost of the inliers and the always-on rows; the initial cost after a failure."""
        result = self._records[:, Header.INLIER_COST] + self._records[:, Header.ALWAYS_ON_COST]
        return self._select_on_success(result / 2, self.initial_cost)

    @property
    def iteration_costs(self) -> Any:
        """The cost after each of the first 127 iterations of the final optimization."""
        counts = np.minimum(self._records[:, Header.NUM_ITERATIONS].astype(int) + 1, MAX_RECORDED_COSTS)
        costs = [(row[-MAX_RECORDED_COSTS:][1:n] / 2).tolist() for row, n in zip(self._records, counts, strict=True)]
        return costs if self._copies else costs[0]

    @functools.cached_property
    def _covariances(self) -> Any:
        result = covariance.compute_covariances(self._records, self._states, self._noise, self._is_centered)
        if not np.all(self.success):
            result[~np.atleast_1d(self.success)] = np.diag(np.full(result.shape[1], np.inf))
        return result

    @property
    def covariance(self) -> Any:
        """The joint covariance of all free states' tangents, in order of addition. Infinite after a failure."""
        return self.covariance_of()

    def covariance_of(self, *states: States | Selection) -> Any:
        """The joint marginal covariance of some states."""
        indices = self._states.get_tangent_indices(states)
        return self._unwrap_copies(self._covariances[:, indices[:, None], indices])

    @functools.cached_property
    def unconstrained_states(self) -> Any:
        """After a `degenerate` termination, (States, index) of states that the inliers do not determine."""
        per_copy = [find_unconstrained_states(record, self._states, copy) for copy, record in enumerate(self._records)]
        return per_copy if self._copies else per_copy[0]

    def __repr__(self) -> str:
        fields = [f"{name}={getattr(self, name)}" for name in self._REPR_FIELDS]
        if not self._copies and self.unconstrained_states:
            fields.append(format_unconstrained_states(self.unconstrained_states))
        return f"{type(self).__name__}({', '.join(fields)})"


class RobustSummary(Summary):
    """After a failure there are no inliers."""

    _REPR_FIELDS: tuple[str, ...] = (*Summary._REPR_FIELDS, "num_inliers", "inlier_ratio")

    @property
    def num_inliers(self) -> Any:
        return self._select_on_success(self._records[:, Header.NUM_INLIERS].astype(int), 0)

    @property
    def inlier_ratio(self) -> Any:
        rows = sum(each.stop - each.start for each in self._masks.values()) // (self._copies or 1)
        return self.num_inliers / max(rows, 1)

    def inlier_mask(self, batch: Any) -> Any:
        """Which rows of a sampled batch are inliers at the returned state. It is on the GPU if the batch's data is."""
        match: Any = None
        for binding in self._masks:
            if batch is binding.term or batch is binding.term.source:
                match = False if match else binding  # a batch that was added twice must be identified by its term
        if not match:
            raise ValueError("batch must be the term that problem.add returned for a sampled batch of this problem")
        mask = self._device_masks.get(match)
        if mask is None:
            mask = self._output[self._masks[match]].view(bool)
        if self._copies:
            mask = mask.reshape(self._copies, -1)
            mask[np.flatnonzero(~self.success)] = False
        elif not self.success:
            mask.fill(False)
        return mask


class RansacSummary(RobustSummary):
    _REPR_FIELDS = (*RobustSummary._REPR_FIELDS, "num_hypotheses")

    num_rounds = _make_record_property(Header.NUM_ROUNDS, int)
    num_hypotheses = _make_record_property(Header.NUM_HYPOTHESES, int)
    num_valid_hypotheses = _make_record_property(Header.NUM_VALID_HYPOTHESES, int)
    refinement_reverted = _make_record_property(Header.REFINEMENT_REVERTED, bool)
    best_score = _make_record_property(Header.BEST_SCORE, float)


class GncSummary(RobustSummary):
    _REPR_FIELDS = (*RobustSummary._REPR_FIELDS, "num_steps")

    num_steps = _make_record_property(Header.NUM_ROUNDS, int)
