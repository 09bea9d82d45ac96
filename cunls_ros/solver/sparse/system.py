"""A problem of any size, linearized at its current state."""

import functools
import itertools
from typing import Any

import numpy as np

from cunls_ros.backend import rowwise
from cunls_ros.solver.interface import MAX_DIMENSION
from cunls_ros.solver.jacobians import Differences
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.options import CommonOptions
from cunls_ros.solver.program import Variant, plan_program
from cunls_ros.solver.sparse.rows import Rows, Task
from cunls_ros.solver.state_map import StateMap
from cunls_ros.solver.tracing import TracedManifold


@functools.cache
def _compile_retraction(manifold: TracedManifold) -> Any:
    return rowwise(lambda x, step: np.array(manifold.normalize(manifold.advance(x, step)), object))


class System:
    """Per-row arrays have the sampled rows first. A row that cannot be evaluated has a NaN squared residual."""

    def __init__(self, layout: Layout, options: CommonOptions) -> None:
        if layout.problem.copies:
            raise ValueError(f"with copies, the limit is {MAX_DIMENSION} unknowns per copy, got {layout.dimension}")
        self.layout, self.states = layout, StateMap(layout)
        differences = Differences(options.numeric_method, options.numeric_step)
        variant = Variant("sparse", False, options.jacobian == "numeric", differences, allows_lanes=False)
        ordered = sorted(plan_program(layout, variant)[1], key=lambda pair: not pair[1].is_sampled)
        self.is_numeric = any(batch_type.differences for _, batch_type in ordered)
        self.batches: list[Rows] = []
        self.sampled_count = rows = 0
        for binding, batch_type in ordered:
            requires_jacobian = batch_type.is_sampled and getattr(options, "require_informative_inliers", False)
            self.batches.append(Rows(layout, binding, batch_type, rows, requires_jacobian))
            rows = self.batches[-1].span.stop
            self.sampled_count = rows if batch_type.is_sampled else self.sampled_count
        self.squares, self.losses, self.loss_derivatives = np.zeros((3, rows))
        self.weights = np.ones(rows)
        self._state_groups = [(manifold, count) for manifold, count in layout.state_groups if count]
        self.sizes = np.concatenate([np.full(count, manifold.dimension) for manifold, count in self._state_groups])
        self.ambient_sizes = np.concatenate(
            [np.full(count, manifold.ambient_size) for manifold, count in self._state_groups]
        )
        self._find_couplings()
        self.read_states()

    def read_states(self) -> None:
        """Makes the problem's values the current state."""
        self.x = np.empty(self.layout.ambient_size)
        self.states.read(self.x[None])
        for _ in range(3):  # each zero step squares a value's distance from its manifold
            self.x = self.apply_step(np.zeros(self.layout.dimension))
        self.evaluate(self.x)

    def _find_couplings(self) -> None:
        """Lists the pairs of states that each row couples, and the unknowns that any row refers to."""
        self._state_of = state_of = np.repeat(np.arange(len(self.sizes)), self.sizes)
        couplings, is_referenced = [np.zeros((3, 0), np.int64)], np.zeros(len(self.sizes), bool)
        for batch in self.batches:
            is_referenced[state_of[batch.tangent_offsets[batch.tangent_offsets >= 0]]] = True
            for first, second in itertools.combinations(batch.tangent_offsets.T, 2):
                rows = np.flatnonzero((first >= 0) & (second >= 0))
                couplings.append(np.array([state_of[first[rows]], state_of[second[rows]], batch.span.start + rows]))
        table = np.concatenate(couplings, axis=1)
        self.pairs, self.row_of_pair, self.is_referenced = table[:2], table[2], is_referenced[state_of]

    @functools.cached_property
    def incidence(self) -> Any:
        """(2, n): each row, once for each of its free states, and that state."""
        parts = []
        for batch in self.batches:
            rows, slots = np.nonzero(batch.tangent_offsets >= 0)
            parts.append([batch.span.start + rows, self._state_of[batch.tangent_offsets[rows, slots]]])
        return np.concatenate(parts, axis=1)

    @functools.cached_property
    def residual_counts(self) -> Any:
        return self.repeat_by_row([batch.columns.shape[2] for batch in self.batches])

    def sum_by_state(self, values: Any) -> Any:
        """For each state, the sum of its rows' values."""
        rows, states = self.incidence
        return np.bincount(states, values[rows], len(self.sizes))

    def compute_diagonal_blocks(self, weights: Any, is_selected: Any) -> Any:
        """The block of J' W J of each selected state, padded with zeros to the size of the largest."""
        indices, size = np.cumsum(is_selected) - 1, self.sizes[is_selected].max()
        blocks = np.zeros((indices[-1] + 1, size, size))
        for batch in self.batches:
            for tangent_offsets, jacobians in zip(batch.tangent_offsets.T, batch.get_jacobians(), strict=True):
                states, row_weights = self._state_of[tangent_offsets], weights[batch.span]
                if len(rows := np.flatnonzero((tangent_offsets >= 0) & is_selected[states] & (row_weights > 0))):
                    products = row_weights[rows, None, None] * jacobians[rows] @ jacobians[rows].swapaxes(1, 2)
                    np.add.at(blocks[:, : products.shape[1], : products.shape[1]], indices[states[rows]], products)
        return blocks

    def repeat_by_row(self, values: list[Any]) -> Any:
        """Each batch's value, once for each of its rows."""
        return np.repeat(values, [len(batch.columns) for batch in self.batches])

    def apply_step(self, step: Any) -> Any:
        parts, x = [], self.x
        for manifold, count in self._state_groups:
            ambient_size, dimension = count * manifold.ambient_size, count * manifold.dimension
            parts.append(
                _compile_retraction(manifold)(x[:ambient_size].reshape(count, -1), step[:dimension].reshape(count, -1))
            )
            x, step = x[ambient_size:], step[dimension:]
        return np.concatenate(parts, axis=None)

    def evaluate(self, x: Any) -> None:
        """Makes `x` the current state."""
        self.x = x
        for batch in self.batches:
            squares, losses, loss_derivatives = (
                each[batch.span] for each in (self.squares, self.losses, self.loss_derivatives)
            )
            batch.run(Task.EVALUATE, input=x, squares=squares, losses=losses, loss_derivatives=loss_derivatives)

    @property
    def cost(self) -> float:
        """The weighted sum of the losses."""
        return float(self.weights @ self.losses)

    def compute_truncated_costs(self, thresholds_sq: Any) -> Any:
        """Each row's cost, given the sampled rows' squared thresholds. An always-on row without a value costs inf."""
        always_on = np.where(np.isnan(self.squares), np.inf, self.losses)[self.sampled_count :]
        return np.concatenate([np.fmin(self.squares[: self.sampled_count], thresholds_sq), always_on])

    @property
    def skipped_count(self) -> int:
        """The number of rows that have a nonzero weight but cannot be evaluated."""
        return int(np.count_nonzero(self.weights[np.isnan(self.squares)]))

    def run(self, task: Task, weights: Any, **arrays: Any) -> None:
        for batch in self.batches:
            batch.run(task, weights=weights[batch.span], **arrays)

    def multiply(self, weights: Any, vector: Any = None) -> Any:
        """J' W J vector, or the gradient J' W r without one."""
        product = np.zeros(self.layout.dimension)
        self.run(Task.MULTIPLY, weights, output=product, **({} if vector is None else {"input": vector}))
        return product
