"""Traces of factors, manifolds and losses. Traces compare by structure, so equal traces generate equal code."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cunls_ros.backend.autodiff import differentiate_along, evaluate, substitute
from cunls_ros.backend.trace import Scalar, flatten, get_identity, reshape_scalars, sort_topologically, symbols
from cunls_ros.factors.base import Factor, Shape, trace_user_code
from cunls_ros.geometry import Manifold
from cunls_ros.geometry.linearize import differentiate_retraction


@dataclass(frozen=True)
class Trace:
    """A function from groups of scalars to a list of scalars."""

    sizes: tuple[int, ...]
    key: tuple[int | str, ...]
    outputs: list[Scalar] = field(compare=False, repr=False)

    @staticmethod
    def from_function(function: Callable[..., Any], *sizes: int) -> "Trace":
        outputs = flatten(function(*_make_parameters(sizes)))
        return Trace(sizes, tuple(map(get_identity, outputs)), outputs)

    @functools.cached_property
    def operation_count(self) -> int:
        return len(sort_topologically(self.outputs))

    def __call__(self, *groups: Sequence[Scalar]) -> list[Scalar]:
        return substitute(self.outputs, flatten(_make_parameters(self.sizes)), flatten(groups))

    def evaluate(self, *groups: Any) -> Any:
        """The outputs for numbers. Each group is an array (size, rows), or (size, 1)."""
        values = [row for group in groups for row in group]
        return np.array(np.broadcast_arrays(*evaluate(self.outputs, flatten(_make_parameters(self.sizes)), values)))


def _make_parameters(sizes: Sequence[int]) -> list[list[Scalar]]:
    return [symbols(f"parameter{index}", size) for index, size in enumerate(sizes)]


def expand_state(manifold: Manifold, coordinates: Sequence[Scalar]) -> Any:
    """Completes a state's ambient coordinates to the manifold's shape."""
    if len(coordinates) < math.prod(manifold.shape):
        coordinates = [*coordinates, *np.eye(manifold.shape[0]).ravel()[len(coordinates) :].tolist()]
    return reshape_scalars(list(coordinates), manifold.shape)


def _cache_if_builtin[**P, R](get_owner: Callable[[Any], Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Caches traces of the package's own code. User code may read a variable that has changed since the last trace."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        cached: Any = functools.cache(function)

        def traced(*arguments: P.args, **keywords: P.kwargs) -> R:
            is_builtin = getattr(get_owner(arguments[0]), "__module__", "").startswith("cunls_ros.")
            return (cached if is_builtin else function)(*arguments, **keywords)

        return traced

    return decorate


@_cache_if_builtin(lambda factor: factor.residual)
def trace_factor(factor: Factor, shapes: tuple[Shape, ...]) -> Trace:
    """Traces the residual as a function of each state's ambient coordinates, then a row of each array."""
    count = len(factor.manifolds)

    def residual(*groups: list[Scalar]) -> list[Scalar]:
        states = map(expand_state, factor.manifolds, groups[:count])
        return factor.trace(*states, *map(reshape_scalars, groups[count:], shapes))

    return Trace.from_function(
        residual, *(manifold.ambient_size for manifold in factor.manifolds), *map(math.prod, shapes)
    )


def _trace_states(
    manifold: Manifold, solve: Callable[..., Any], shapes: tuple[Shape, ...], groups: Sequence[list[Scalar]]
) -> list[list[Scalar]]:
    """The ambient coordinates of the states that `solve(*rows)` returns."""
    rows = [tuple(map(reshape_scalars, groups[first:], shapes)) for first in range(0, len(groups), len(shapes))]
    values, size = trace_user_code(solve, *rows), math.prod(manifold.shape)
    return [values[first : first + manifold.ambient_size] for first in range(0, len(values), size)]


@_cache_if_builtin(lambda factor: factor.residual)
def trace_closed_form(factor: Factor, shapes: tuple[Shape, ...]) -> Trace:
    """Traces the candidates' ambient coordinates as a function of the sample's rows."""
    closed_form, (manifold,) = factor.closed_form, factor.manifolds
    assert closed_form

    def compute_candidates(*groups: list[Scalar]) -> list[list[Scalar]]:
        return _trace_states(manifold, closed_form.solve, shapes, groups)

    return Trace.from_function(compute_candidates, *[*map(math.prod, shapes)] * closed_form.size)


@_cache_if_builtin(lambda factor: factor.residual)
def trace_ambiguity(factor: Factor, shapes: tuple[Shape, ...]) -> Trace:
    """Traces the ambiguous states' ambient coordinates as a function of a solution and some inlier rows."""
    ambiguity, (manifold,) = factor.ambiguity, factor.manifolds
    assert ambiguity

    def solve(state: list[Scalar], *groups: list[Scalar]) -> list[list[Scalar]]:
        return _trace_states(
            manifold, functools.partial(ambiguity.solve, expand_state(manifold, state)), shapes, groups
        )

    return Trace.from_function(solve, manifold.ambient_size, *[*map(math.prod, shapes)] * ambiguity.size)


@dataclass(frozen=True)
class TracedManifold:
    """A manifold's retraction and normalization, on ambient coordinates."""

    advance: Trace
    normalize: Trace
    derivative: Trace  # of `advance` along a tangent direction, at a zero step

    @property
    def ambient_size(self) -> int:
        return self.advance.sizes[0]

    @property
    def dimension(self) -> int:
        return self.advance.sizes[1]


@_cache_if_builtin(type)
def trace_manifold(manifold: Manifold) -> TracedManifold:
    def trace_method(method: Callable[..., Any], x: list[Scalar], *step: list[Scalar]) -> list[Scalar]:
        values = trace_user_code(
            method, expand_state(manifold, x), *(reshape_scalars(each, (len(each),)) for each in step)
        )
        if len(values) != math.prod(manifold.shape):
            raise ValueError(f"{manifold!r}.retract must return the shape {manifold.shape}, got {len(values)} values")
        return values[: manifold.ambient_size]

    advance = Trace.from_function(
        functools.partial(trace_method, manifold.advance), manifold.ambient_size, manifold.dimension
    )
    normalize = Trace.from_function(functools.partial(trace_method, manifold.normalize), manifold.ambient_size)
    derivative = Trace.from_function(
        lambda x, direction: differentiate_retraction(manifold, expand_state(manifold, x), direction)[: len(x)],
        *advance.sizes,
    )
    used = [*derivative.outputs, *(x for node in sort_topologically(derivative.outputs) for x in node.arguments)]
    if any(isinstance(value, float) and not math.isfinite(value) for value in used):
        raise ValueError(
            f"{manifold!r}.retract has no derivative at a zero step: where it divides by the step's length, "
            "choose a series for small steps with cr.math.where"
        )
    return TracedManifold(advance, normalize, derivative)


@_cache_if_builtin(lambda loss: loss)
def trace_loss(loss: Any) -> Trace:
    """Traces a loss class's value and derivative as a function of a squared residual and the scale."""

    def compute_value_and_derivative(square: list[Any], scale: list[Any]) -> list[Scalar]:
        if loss is type(None):
            return [square[0], 1.0]
        value = scale[0] ** 2 * trace_user_code(loss.shape, square[0] / scale[0] ** 2)[0]
        return [value, *differentiate_along([value], square, [1.0])]

    return Trace.from_function(compute_value_and_derivative, 1, 1)
