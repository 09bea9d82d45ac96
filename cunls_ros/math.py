"""Math for factors. Each function accepts numbers, arrays and traced values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cunls_ros.backend.trace import EVALUATE, Expression, apply, scalar

pi, nan, inf = np.pi, np.nan, np.inf


def _make_elementwise(operation: str, arity: int = 1) -> Callable[..., Any]:
    trace = np.frompyfunc(lambda *values: apply(operation, *map(scalar, values)), arity, 1)

    def function(*values: Any) -> Any:
        is_traced = any(isinstance(value, Expression) or np.asarray(value).dtype == object for value in values)
        with np.errstate(all="ignore"):  # the branch that `where` discards may be NaN
            return trace(*values) if is_traced else np.asarray(EVALUATE[operation](*values))[()]

    function.__name__ = operation
    return function


sqrt, cbrt, exp, log, sin, cos = map(_make_elementwise, ("sqrt", "cbrt", "exp", "log", "sin", "cos"))
atan2 = _make_elementwise("atan2", 2)
where = _make_elementwise("select", 3)
_less = _make_elementwise("less", 2)


def minimum(a: Any, b: Any) -> Any:
    return where(_less(b, a), b, a)


def maximum(a: Any, b: Any) -> Any:
    return where(_less(a, b), b, a)


def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def sign(x: Any) -> Any:
    """-1 for negative values and 1 for the rest, zero included."""
    return where(_less(x, 0.0), -1.0, 1.0)


def tan(x: Any) -> Any:
    return sin(x) / cos(x)


def tanh(x: Any) -> Any:
    return 1 - 2 / (exp(2 * clip(x, -20.0, 20.0)) + 1)


def atan(x: Any) -> Any:
    return atan2(x, 1.0)


def asin(x: Any) -> Any:
    return atan2(x, sqrt(1 - x * x))


def acos(x: Any) -> Any:
    return atan2(sqrt(1 - x * x), x)


def dot(a: Any, b: Any) -> Any:
    return np.asarray(a) @ np.asarray(b)


def cross(a: Any, b: Any) -> Any:
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def norm(vector: Any) -> Any:
    return sqrt(dot(vector, vector))
