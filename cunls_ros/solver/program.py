"""Derives the structure of a problem's kernel. Problems with equal programs share one kernel."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.geometry import SE3
from cunls_ros.geometry.poses import Rigid
from cunls_ros.solver import interface
from cunls_ros.solver.batch_type import MAX_ROW_PARALLEL_DIMENSION, BatchType
from cunls_ros.solver.jacobians import Differences
from cunls_ros.solver.layout import Access, Binding, Layout
from cunls_ros.solver.tracing import Trace, TracedManifold, trace_ambiguity, trace_closed_form, trace_loss

MAX_LANE_SAMPLE = 16
MAX_TEAM_SAMPLE = 256


class Variant(NamedTuple):
    """The minimizer options that are compiled into the kernel. The others are kernel arguments."""

    skeleton: str  # in kernels/solver
    is_damped: bool
    is_numeric: bool
    differences: Differences
    uses_closed_form: bool = False
    allows_lanes: bool = False
    check_determinacy: bool = False
    gnc_loss: str = "tls"
    generate_skeleton: Callable[["Program"], str] | None = None  # replaces the header that `skeleton` names


@dataclass(frozen=True)
class Program:
    variant: Variant
    is_double: bool
    has_copies: bool
    batch_types: tuple[tuple[BatchType, int], ...]  # each with its number of batches
    state_groups: tuple[TracedManifold, ...]  # the manifold of each group of consecutive free states
    fixed_sizes: tuple[int, int] | None  # the tangent and ambient sizes, if no state count can change
    lane_states: tuple[TracedManifold, ...]  # the states of a lane hypothesis; empty if a team fits each hypothesis
    closed_form: Trace | None
    ambiguity: Trace | None
    is_strict: bool  # see Ambiguity.is_strict
    angle_count: int  # the leading sampled unknowns that are angles, or all of them
    checked_dimension: int  # the sampled unknowns, or 0 where only their rank is tested

    @property
    def arguments_type(self) -> Any:
        sources = sum(len(batch_type.columns) * count for batch_type, count in self.batch_types)
        return interface.make_arguments_type(
            sum(count for _, count in self.batch_types), sources, len(self.state_groups)
        )

    @property
    def capacity(self) -> tuple[int, int]:
        """The maximum tangent and ambient sizes."""
        max_dimension = interface.MAX_DIMENSION
        return self.fixed_sizes or (
            max_dimension,
            max(-(-max_dimension * manifold.ambient_size // manifold.dimension) for manifold in self.state_groups),
        )


def _is_centered(layout: Layout) -> bool:
    """Whether the only free state is one pose, and every batch declares points in the same frames of it."""
    frames = len(layout.bindings[0].term.factor.frames)
    return layout.dimension == SE3.dimension and all(
        binding.term.factor.manifolds == (SE3,)
        and list(binding.access) == [Access.FREE]
        and not binding.is_linked
        and len(binding.term.factor.frames) == frames
        and not any(binding.term.batch.shared[k] for k in binding.term.factor.frames)
        for binding in layout.bindings
    )


def _get_batch_type(layout: Layout, binding: Binding, variant: Variant, is_centered: bool) -> BatchType:
    term, is_sampled = binding.term, layout.is_sampled(binding.term)
    is_numeric = variant.is_numeric if term.jacobian is None else term.jacobian == "numeric"
    return BatchType(
        residual=term.trace,
        manifolds=tuple(layout.state_blocks[selection.states].manifold for selection in term.selections),
        access=tuple(binding.access),
        shared=tuple(term.batch.shared),
        whitening=term.whitening,
        loss=trace_loss(type(term.loss)),
        differences=variant.differences if is_numeric else None,
        is_sampled=is_sampled,
        is_precise=term.factor.precise and not is_sampled,
        is_linked=binding.is_linked,
        is_declared_match=term.factor.is_match,
        frames=term.factor.frames if is_centered else (),
    )


def _trace_ambiguity(layout: Layout, batch_types: list[BatchType]) -> Trace | None:
    """None unless the problem has one free state, and all its sampled batches are of one type with an `Ambiguity`."""
    terms = {
        batch_type: binding.term
        for batch_type, binding in zip(batch_types, layout.bindings, strict=True)
        if batch_type.is_sampled
    }
    term, *others = terms.values()
    if others or not term.factor.ambiguity or [layout.dimension] != [each.dimension for each in term.factor.manifolds]:
        return None
    return trace_ambiguity(term.factor, tuple(term.batch.shapes))


def _count_angles(layout: Layout) -> int:
    first = next(states.manifold for states, block in layout.state_blocks.items() if (block.tangent_offsets == 1).any())
    return math.comb(first.shape[0] - 1, 2) if isinstance(first, Rigid) else layout.sampled_dimension


def plan_program(layout: Layout, variant: Variant) -> tuple[Program, list[tuple[Binding, BatchType]], list[int]]:
    """Returns the program, the batches in its order, and the number of states in each of its state groups."""
    is_centered = _is_centered(layout)
    batch_types = [_get_batch_type(layout, binding, variant, is_centered) for binding in layout.bindings]
    sampled = [batch_type for batch_type in batch_types if batch_type.is_sampled]
    lane_states: tuple[TracedManifold, ...] = ()
    fits_in_lanes = 0 < layout.sampled_dimension <= MAX_ROW_PARALLEL_DIMENSION and not any(
        k.is_linked or k.is_column_parallel for k in sampled
    )
    if variant.allows_lanes and fits_in_lanes:
        lane_states = tuple(
            manifold for manifold, count in layout.state_groups[: len(layout.state_groups) // 2] for _ in range(count)
        )
        batch_types = [
            replace(
                batch_type, lane_slots=tuple(zip(*np.array(layout.get_slot_offsets(binding)).tolist(), strict=True))
            )
            if batch_type.is_sampled
            else batch_type
            for batch_type, binding in zip(batch_types, layout.bindings, strict=True)
        ]
    closed_form, term = None, layout.bindings[0].term
    minimal_solver = term.factor.closed_form if lane_states and len(batch_types) == len(term.selections) == 1 else None
    if variant.uses_closed_form and not minimal_solver:
        raise ValueError('start="closed_form" needs one sampled batch on one state, such as PnP or PointToPoint')
    if minimal_solver and (variant.uses_closed_form or minimal_solver.is_default):
        closed_form = trace_closed_form(term.factor, tuple(term.batch.shapes))
    is_fixed = all(len(block.is_free) == 1 or not block.is_free.any() for block in layout.state_blocks.values())
    state_groups = [(manifold, count) for manifold, count in layout.state_groups if count or not is_fixed]
    batch_counts, is_checked = Counter(batch_types), fits_in_lanes and variant.check_determinacy
    program = Program(
        variant=variant,
        has_copies=bool(layout.problem.copies),
        is_double=layout.problem.dtype == np.float64,
        batch_types=tuple(batch_counts.items()),
        state_groups=tuple(manifold for manifold, _ in state_groups),
        fixed_sizes=(layout.dimension, layout.ambient_size) if is_fixed else None,
        lane_states=lane_states,
        closed_form=closed_form,
        ambiguity=_trace_ambiguity(layout, batch_types) if is_checked and is_fixed else None,
        is_strict=any(b.term.factor.ambiguity and b.term.factor.ambiguity.is_strict for b in layout.bindings),
        angle_count=_count_angles(layout) if is_checked else 0,
        checked_dimension=layout.sampled_dimension if is_checked else 0,
    )
    ordered = [
        (b, batch_type)
        for batch_type in batch_counts
        for b, other_type in zip(layout.bindings, batch_types, strict=True)
        if other_type == batch_type
    ]
    return program, ordered, [count for _, count in state_groups]
