"""The offsets of the free states in the problem's state vector, and the bindings of batches to states."""

import itertools
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from cunls_ros.backend.arrays import ON_HOST
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.roles import Sampled
from cunls_ros.solver.states import States
from cunls_ros.solver.term import Term
from cunls_ros.solver.tracing import TracedManifold, trace_manifold

_MAX_SEGMENT_LENGTH = 2**20  # links are stored as float32, which is exact up to 2**24


class Access(Enum):
    """How a batch accesses one of its states."""

    FREE = "free"
    SHARED_CONSTANT = "one constant for all rows"
    ROW_CONSTANT = "one constant per row"
    EITHER = "free in some rows, constant in others"


@dataclass
class StateBlock:
    """The offsets of a `States` in the problem. Constant states have -1."""

    manifold: TracedManifold
    is_free: Any
    offsets: Any  # in the flat state
    tangent_offsets: Any  # of the first tangent coordinate, counted from 1 as in the kernels


@dataclass(eq=False)
class Binding:
    """The states that a term's rows refer to."""

    term: Term
    indices: list[Any]  # for each state of the factor: one index, or one per row
    access: list[Access]
    rows: int | None  # the row count that the indices imply
    is_linked: bool  # whether rows differ in their free states
    constants: list[tuple[States, Any]] = field(default_factory=list)
    order: Any = None  # sorts a linked batch's rows by their states
    links: list[Any] = field(default_factory=list)

    def count_rows(self) -> int:
        """The number of rows, over all copies of the problem."""
        term = self.term
        rows = term.batch.rows
        if self.rows is not None and rows is not None and self.rows != rows:
            raise ValueError(f"shapes disagree: {term.factor.name} has {rows} rows, but states for {self.rows}")
        if rows is None:
            rows = 1 if self.rows is None else self.rows
        if term.whitening and not term.whitening[0] and len(term.weights[0]) != rows:
            raise ValueError(
                f"shapes disagree: {term.factor.name} has {rows} rows, "
                f"but sigma or sqrt_information has {len(term.weights[0])}"
            )
        return rows

    def is_on_device(self) -> bool:
        return not ON_HOST.issuperset(map(type, self.get_arrays()))

    def get_arrays(self) -> list[Any]:
        """In the order of the kernel's columns."""
        term = self.term
        if not (self.constants or self.links):
            return term.batch.arrays + term.weights
        constants = [
            states.array if index.ndim else states.array.reshape(len(states), -1)[int(index)]
            for states, index in self.constants
        ]
        return term.batch.arrays + term.weights + constants + self.links


class Layout:
    """The free states of sampled batches come first, so that the others can be eliminated."""

    def __init__(self, problem: Problem, has_roles: bool) -> None:
        if not problem.terms:
            raise ValueError("the problem has no factors")
        self.problem, self.has_roles = problem, has_roles
        self.plans: dict[Any, Any] = {}  # by variant and target
        self.state_blocks: dict[States, StateBlock] = {}
        for states in (selection.states for term in problem.terms for selection in term.selections):
            if states not in self.state_blocks:
                self.state_blocks[states] = self._create_block(states)
        self._dependencies: list[Any] = [*problem.terms, *self.state_blocks]
        self._revision = sum(each.revision for each in self._dependencies)
        self.bindings = [self._bind(term) for term in problem.terms]
        self._assign_offsets()
        if self.dimension == 0:
            raise ValueError("every state is constant: D is 0")

    def is_current(self) -> bool:
        revision = 0
        for each in self._dependencies:
            revision += each.revision
        return revision == self._revision and len(self.problem.terms) == len(self.bindings)

    def is_sampled(self, term: Term) -> bool:
        return self.has_roles and isinstance(term.role, Sampled)

    def _create_block(self, states: States) -> StateBlock:
        is_free, copies = ~states.constant, self.problem.copies
        if copies:
            if len(states) != copies or not is_free.all():
                raise ValueError(f"each States of a problem with {copies} copies needs {copies} free values: {states}")
            is_free = is_free[:1]
        return StateBlock(trace_manifold(states.manifold), is_free, *np.full((2, len(is_free)), -1))

    def _bind(self, term: Term) -> Binding:
        name, indices, access = term.factor.name, [], []
        for selection in term.selections:
            is_free, index = self.state_blocks[selection.states].is_free, selection.index
            if index is None:
                index = np.int32(0) if len(is_free) == 1 else np.arange(len(is_free), dtype=np.int32)
            elif self.problem.copies:
                raise ValueError("a problem with copies takes whole States, not states[indices]")
            elif index.size and index.max() >= len(is_free):
                raise ValueError(f"{name} refers to state {index.max()}, but there are only {len(is_free)}")
            indices.append(index)
            if not index.ndim:
                access.append(Access.FREE if is_free[index] else Access.SHARED_CONSTANT)
            else:
                access.append(Access.FREE if is_free.all() else Access.EITHER if is_free.any() else Access.ROW_CONSTANT)
        if len(lengths := {len(index) for index in indices if index.ndim}) > 1:
            raise ValueError(f"shapes disagree: {name}'s state indices have the lengths {sorted(lengths)}")
        if not {Access.FREE, Access.EITHER} & set(access):
            access[0] = Access.EITHER  # all states are constant, but the rows still add to the cost
        is_linked = any(
            a is Access.EITHER or (a is Access.FREE and i.ndim) for a, i in zip(access, indices, strict=True)
        )
        binding = Binding(term, indices, access, min(lengths, default=None), is_linked)
        for selection, index, mode in zip(term.selections, indices, access, strict=True):
            if mode is not Access.FREE:
                rows = np.full(binding.count_rows(), index, np.int32) if mode is Access.EITHER else index
                binding.constants.append((selection.states, rows))
        return binding

    def _assign_offsets(self) -> None:
        used = {states: np.zeros((2, len(block.is_free)), bool) for states, block in self.state_blocks.items()}
        for binding in self.bindings:
            for selection, index in zip(binding.term.selections, binding.indices, strict=True):
                used[selection.states][: 1 + self.is_sampled(binding.term), index] = True
        manifolds = list(dict.fromkeys(block.manifold for block in self.state_blocks.values() if block.is_free.any()))
        self.state_groups: list[tuple[TracedManifold, int]] = []
        self.ambient_size = self.dimension = self.sampled_dimension = self.sampled_ambient_size = 0
        for is_sampled, manifold in itertools.product((True, False) if self.has_roles else (False,), manifolds):
            count = 0
            for states, block in self.state_blocks.items():
                if block.manifold == manifold:
                    selected = np.flatnonzero(block.is_free & (used[states][1] == is_sampled))
                    indices = count + np.arange(len(selected))
                    block.offsets[selected] = self.ambient_size + manifold.ambient_size * indices
                    block.tangent_offsets[selected] = 1 + self.dimension + manifold.dimension * indices
                    count += len(selected)
            self.state_groups.append((manifold, count))
            self.ambient_size += count * manifold.ambient_size
            self.dimension += count * manifold.dimension
            if is_sampled:
                self.sampled_ambient_size, self.sampled_dimension = self.ambient_size, self.dimension
        # A state that no factor refers to is left unchanged, and does not make the problem degenerate.
        self.unreferenced_dimension = sum(
            block.manifold.dimension * int((block.is_free & ~used[states][0]).sum())
            for states, block in self.state_blocks.items()
        )

    def get_slot_offsets(self, binding: Binding) -> tuple[list[Any], list[Any]]:
        """The ambient and tangent offsets of a batch's free states. Each is a number, or one per row."""
        free_states = [
            (self.state_blocks[selection.states], index)
            for selection, index, mode in zip(binding.term.selections, binding.indices, binding.access, strict=True)
            if mode in (Access.FREE, Access.EITHER)
        ]
        offsets = [block.offsets[index] for block, index in free_states]
        for first, second in itertools.combinations(offsets, 2):
            if np.any((first == second) & (first >= 0)):
                raise ValueError(f"a row of {binding.term.factor.name} refers to the same free state twice")
        return offsets, [block.tangent_offsets[index] for block, index in free_states]

    def link_rows(self, binding: Binding) -> None:
        """Sets a linked batch's row order and its last column: see Rows in kernels/solver/rows.h."""
        binding.rows = rows = binding.count_rows()
        offsets, tangent_offsets = self.get_slot_offsets(binding)
        table = np.column_stack([np.broadcast_to(column, rows) for column in (0, *offsets, *tangent_offsets)])
        binding.order = order = np.lexsort(table.T).astype(np.int32)
        ends = np.append(np.flatnonzero(np.diff(table[order], axis=0).any(axis=1)) + 1, rows)
        remaining = np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(rows)
        table[order, 0] = np.minimum(remaining, _MAX_SEGMENT_LENGTH)
        binding.links = [table.astype(np.float32)]
