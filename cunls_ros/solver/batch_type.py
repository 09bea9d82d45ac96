"""The compile-time description of a batch: everything except counts, thresholds and addresses."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.backend.trace import Scalar, apply, flatten, reshape_scalars, symbols
from cunls_ros.factors.base import Shape
from cunls_ros.geometry import SE3
from cunls_ros.solver.jacobians import Differences, Linearization
from cunls_ros.solver.layout import Access
from cunls_ros.solver.tracing import Trace, TracedManifold, trace_manifold

# Above these, a row's Jacobian and normal equations do not fit one thread's registers.
MAX_ROW_PARALLEL_DIMENSION, _MAX_ROW_PARALLEL_JACOBIAN_SIZE = 12, 54
# Above this, the code for all Jacobian columns takes too long to compile.
_MAX_ROW_PARALLEL_OPERATIONS = 4000


class Column(NamedTuple):
    width: int
    is_shared: bool


@dataclass(frozen=True)
class BatchType:
    residual: Trace
    manifolds: tuple[TracedManifold, ...]
    access: tuple[Access, ...]
    shared: tuple[bool, ...]  # for each data array
    whitening: tuple[bool, Shape] | None
    loss: Trace
    differences: Differences | None
    is_sampled: bool
    is_precise: bool
    is_linked: bool
    is_declared_match: bool
    frames: tuple[int, ...] = ()  # the data arrays that are shifted to a local origin
    lane_slots: tuple[tuple[int, int], ...] = ()  # each free state's ambient and tangent offsets in a lane hypothesis

    @property
    def free_manifolds(self) -> list[TracedManifold]:
        return [
            manifold
            for manifold, mode in zip(self.manifolds, self.access, strict=True)
            if mode in (Access.FREE, Access.EITHER)
        ]

    @property
    def tangent_size(self) -> int:
        return sum(manifold.dimension for manifold in self.free_manifolds)

    @property
    def is_column_parallel(self) -> bool:
        """Whether each lane computes one Jacobian column. Otherwise each lane computes one row."""
        return (
            self.is_precise
            or self.tangent_size > MAX_ROW_PARALLEL_DIMENSION
            or self.tangent_size * len(self.residual.outputs) > _MAX_ROW_PARALLEL_JACOBIAN_SIZE
            or self.tangent_size * self.residual.operation_count > _MAX_ROW_PARALLEL_OPERATIONS
        )

    @functools.cached_property
    def columns(self) -> list[Column]:
        """Data, whitening, constant states, links: the order of `Binding.get_arrays`."""
        columns = list(map(Column, self.residual.sizes[len(self.manifolds) :], self.shared))
        if self.whitening:
            columns.append(Column(math.prod(self.whitening[1]), self.whitening[0]))
        for manifold, mode in zip(self.manifolds, self.access, strict=True):
            if mode is not Access.FREE:
                columns.append(Column(manifold.ambient_size, mode is Access.SHARED_CONSTANT))
        return columns + [Column(1 + 2 * len(self.free_manifolds), False)] * self.is_linked

    def get_width(self, is_shared: bool) -> int:
        return sum(column.width for column in self.columns if column.is_shared == is_shared)

    def get_offsets(self) -> list[int]:
        """The offset of each column, in a row or in the shared values."""
        columns = self.columns
        return [sum(c.width for c in columns[:k] if c.is_shared == each.is_shared) for k, each in enumerate(columns)]

    def get_symbols(self, row: str = "row", first: int = 0) -> list[list[Scalar]]:
        """Each column's symbols, for a row that starts at `first`."""
        return [
            symbols("shared", column.width, offset) if column.is_shared else symbols(row, column.width, first + offset)
            for column, offset in zip(self.columns, self.get_offsets(), strict=True)
        ]

    @functools.cached_property
    def point_array(self) -> int | None:
        """The index of the data array that holds points which the factor's first state, a pose, transforms."""
        sizes, state_count = self.residual.sizes, len(self.manifolds)
        if not self.is_sampled or self.manifolds[0] != trace_manifold(SE3) or self.access[0] is not Access.FREE:
            return None
        # At the identity, a translation of the pose is equivalent to a translation of the point, up to its sign.
        rng = np.random.default_rng(0)
        groups = [rng.uniform(0.1, 1, (size, 32)) for size in sizes]
        groups[0], offset = np.eye(4)[:3].reshape(-1, 1), rng.uniform(0, 0.01, (3, 1))
        translated = groups[0] + np.kron(offset, np.eye(4)[:, 3:])
        expected = self.residual.evaluate(translated, *groups[1:])
        for index, sign in itertools.product(range(state_count, len(sizes)), (1, -1)):
            if sizes[index] == 3 and not self.shared[index - state_count]:
                actual = self.residual.evaluate(*groups[:index], groups[index] + sign * offset, *groups[index + 1 :])
                if np.allclose(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True):
                    return index - state_count
        return None

    @property
    def data_widths(self) -> list[int]:
        """The width of each data array in a row; 0 for a shared array."""
        return [0 if column.is_shared else column.width for column in self.columns[: len(self.shared)]]

    @property
    def is_match(self) -> bool:
        """A factor on a point and one more array, such as a user's PnP, needs no declaration."""
        widths = self.data_widths
        if not (self.is_sampled and len(widths) > 1 and all(widths[:2])):
            return False
        is_pair = not any(widths[2:]) and len(self.residual.outputs) > 1
        return self.is_declared_match or (is_pair and self.point_array is not None)

    def linearize(self) -> Linearization:
        """The whitened residual as a function of the arrays `x` (the free states), `row` and `shared`."""
        inputs, arrays = self.get_symbols(), len(self.shared)

        def compute_residual(free_states: list[list[Scalar]]) -> list[Scalar]:
            free, constants = iter(enumerate(free_states)), iter(inputs[arrays + bool(self.whitening) :])
            states = []
            for mode in self.access:
                if mode is Access.EITHER:
                    slot, state = next(free)
                    is_constant = apply("less", inputs[-1][1 + slot], 0.0)
                    states.append(
                        [apply("select", is_constant, *pair) for pair in zip(next(constants), state, strict=True)]
                    )
                else:
                    states.append(next(free)[1] if mode is Access.FREE else next(constants))
            raw: Any = np.array(self.residual(*states, *inputs[:arrays]), object)
            if not self.whitening:
                return flatten(raw)
            weights = reshape_scalars(inputs[arrays], self.whitening[1])
            return flatten(weights @ raw if np.ndim(weights) == 2 else raw / weights)

        ends = np.cumsum([manifold.ambient_size for manifold in self.free_manifolds]).tolist()
        states = [
            symbols("x", m.ambient_size, end - m.ambient_size) for m, end in zip(self.free_manifolds, ends, strict=True)
        ]
        return Linearization(compute_residual, states, self.free_manifolds, self.differences)
