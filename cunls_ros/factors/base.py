"""A factor is a Python function of states and one row of data. Calling it on arrays creates a batch."""

from __future__ import annotations

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cunls_ros.backend.arrays import as_floats
from cunls_ros.backend.trace import Scalar, TraceError, flatten
from cunls_ros.geometry import Manifold

MAX_STATES = 8
MAX_ROWS = 2**30

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shared:
    """Marks an array as common to all rows of a batch."""

    value: Any


@dataclass(frozen=True)
class ClosedForm:
    """A minimal solver: `solve(*rows)` returns candidate states for `size` rows, each a tuple of its data.

    A candidate that does not exist is NaN. With `is_default`, RANSAC uses the solver where possible, regardless of its
    `start` option.
    """

    size: int
    solve: Callable[..., Sequence[Any]]
    is_default: bool = False


@dataclass(frozen=True)
class Ambiguity:
    """Other states that can explain the same rows. `solve(state, *rows)` takes `size` inliers and returns states.

    The first replaces the solution: among states with equal residuals, it is the physically valid one. The second is a
    start for another minimum. The better minimum is returned, and if they are tied the covariance spans both. An
    optional third fits as well only if the data is degenerate.

    `is_strict` is for a residual from which an unknown point is eliminated. Its cost is less reliable, so a wider
    margin counts as a tie, and distant tied minima or a strongly nonlinear cost are `degenerate`.
    """

    size: int
    solve: Callable[..., Sequence[Any]]
    is_strict: bool = False


@dataclass(frozen=True, eq=False)
class Factor:
    """See `factor` for the fields."""

    residual: Callable[..., Any]
    manifolds: tuple[Manifold, ...]
    shapes: tuple[Shape, ...] | None = None
    precise: bool = False
    whitened: bool = False
    gauge_freedom: int = 0
    closed_form: ClosedForm | None = None
    frames: tuple[int, ...] = ()
    ambiguity: Ambiguity | None = None
    is_match: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(manifold, Manifold) for manifold in self.manifolds):
            raise ValueError("@factor takes the manifold of each state, as in @cr.factor(cr.SE3, cr.Vector(3))")
        if not 1 <= len(self.manifolds) <= MAX_STATES:
            raise ValueError(f"a factor must have 1 to {MAX_STATES} states, but {self.name} has {len(self.manifolds)}")

    @property
    def name(self) -> str:
        return getattr(self.residual, "__name__", "factor").lstrip("_")

    @functools.cached_property
    def data_names(self) -> list[str]:
        return list(inspect.signature(self.residual).parameters)[len(self.manifolds) :]

    def __call__(self, *arrays: Any) -> Batch:
        return Batch(self, arrays)

    def trace(self, *arguments: Any) -> list[Scalar]:
        residuals = trace_user_code(self.residual, *arguments)
        if not residuals:
            raise ValueError(f"{self.name} returns no residual")
        return residuals


def factor(*manifolds: Manifold, **options: Any) -> Callable[[Callable[..., Any]], Factor]:
    """Creates a factor from a function that takes one state of each manifold, then one row of each data array.

    Options:
        shapes: the shape of a row of each array. An array of exactly that shape is shared by all rows.
        precise: evaluate in float64 when always on, for any problem dtype. Use it for few rows of high information.
        whitened: the residual is already in standard deviations.
        gauge_freedom: the number of unobservable directions of its states.
        closed_form: a `ClosedForm` minimal solver.
        frames: for a rigid a_T_b, the arrays that hold points of b and (if any) of a. The solver then works about a
            local origin in each.
        ambiguity: an `Ambiguity`, for a factor on one state.
        is_match: a row pairs its first array with its other arrays, and an outlier pairs them at random.
    """
    return lambda residual: Factor(residual, manifolds, **options)


def trace_user_code(function: Callable[..., Any], *arguments: Any) -> list[Scalar]:
    """Returns the flattened result of `function` on traced values. A `TraceError` quotes the line that failed."""
    try:
        result = function(*arguments)
        if result is None:
            raise TraceError("it returns None instead of a list of residuals")
        return flatten(result)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise _make_trace_error(error, function) from error


def _make_trace_error(error: Exception, function: Callable[..., Any]) -> TraceError:
    lines = [
        (frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("cunls_ros", "numpy", "scipy")
    ]
    location = "".join(f"\n  {path}, line {n}: {linecache.getline(path, n).strip()}" for path, n in lines[-1:])
    cause = error.__cause__ if isinstance(error.__cause__, TraceError) else error
    hint = "" if isinstance(cause, TraceError | IndexError) else " (use arithmetic, indexing, @ and cr.math)"
    return TraceError(f"cannot trace {getattr(function, '__name__', function)}: {cause}{hint}{location}")


class Batch:
    """A factor with its data. The arrays are referenced, not copied."""

    def __init__(self, factor: Factor, arrays: Sequence[Any]) -> None:
        self.factor = factor
        try:
            inspect.signature(factor.residual).bind(*factor.manifolds, *arrays)
        except TypeError as error:
            raise ValueError(f"{factor.name} takes the arrays {factor.data_names}: {error}") from None
        names = [f"{factor.name}'s {name}" for name in (*factor.data_names, *["data"] * len(arrays))]
        self.arrays = [as_floats(a.value if type(a) is Shared else a, n) for a, n in zip(arrays, names, strict=False)]
        if factor.shapes is None:
            self.shared = [isinstance(a, Shared) or not b.ndim for a, b in zip(arrays, self.arrays, strict=True)]
            self.shapes = [a.shape[0 if shared else 1 :] for a, shared in zip(self.arrays, self.shared, strict=True)]
        else:
            self.shapes = list(factor.shapes[: len(arrays)])
            self.shared = [array.shape == shape for array, shape in zip(self.arrays, self.shapes, strict=True)]
        self.rows: int | None = None  # None where all data is shared
        self._columns = list(zip(self.shared, self.shapes, names, strict=False))
        self.update()

    def update(self, *arrays: Any) -> None:
        """Replaces the arrays, in their original order. Omitted trailing arrays are unchanged. The row count may
        change.
        """
        if len(arrays) > len(self.arrays):
            raise ValueError(f"{self.factor.name} has {len(self.arrays)} arrays, but {len(arrays)} were given")
        updated, rows = self.arrays.copy(), None
        for index, (shared, shape, name) in enumerate(self._columns):
            if index < len(arrays):
                array = arrays[index]
                updated[index] = as_floats(array.value if type(array) is Shared else array, name)
            actual = updated[index].shape
            if (actual != shape) if shared else (actual[1:] != shape or not actual):
                expected = shape if shared else f"(rows, {', '.join(map(str, shape))})"
                raise ValueError(f"{name} must have the shape {expected}, got {actual}")
            if not shared:
                if rows is not None and actual[0] != rows:
                    raise ValueError(f"shapes disagree: {name} has {actual[0]} rows, but earlier arrays have {rows}")
                rows = actual[0]
        if rows and rows > MAX_ROWS:
            raise ValueError(f"{self.factor.name} has {rows} rows; the limit is {MAX_ROWS}")
        self.arrays, self.rows = updated, rows


class GenericBatch:
    """The data of a factor that accepts any manifold. specialize() creates the `Batch` once the manifold is known."""

    def __init__(self, make_factor: Callable[[Manifold], Factor], *arrays: Any) -> None:
        self._make_factor, self._arrays = make_factor, arrays
        self._batch: Batch | None = None

    def specialize(self, manifold: Manifold) -> Batch:
        self._batch = self._batch or self._make_factor(manifold)(*self._arrays)
        return self._batch

    def update(self, *arrays: Any) -> None:
        if self._batch:
            self._batch.update(*arrays)
        else:
            self._arrays = arrays + self._arrays[len(arrays) :]
