"""Traced scalars: arithmetic on them records an expression graph with equal sub-expressions merged."""

from __future__ import annotations

import itertools
import operator
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

type Scalar = Expression | float

# The NumPy implementation of each operation. The key is also its C++ name in kernels/common/math.h.
EVALUATE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "cbrt": np.cbrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "atan2": np.arctan2,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": operator.eq,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "invert": np.logical_not,
    "select": np.where,
}
CONDITIONS = frozenset({"less", "at_most", "equal", "logical_and", "logical_or", "invert"})

_interned_nodes: dict[tuple[Any, ...], Expression] = {}
_serials = itertools.count()


class TraceError(ValueError, TypeError):
    """A function did something that cannot be turned into straight-line code."""


def _make_operator(build: Callable[[Any, Any], Any]) -> Callable[[Expression, Any], Any]:
    def method(self: Expression, other: Any) -> Any:
        if isinstance(other, Expression):
            return build(self, other)
        return NotImplemented if np.ndim(other) else build(self, scalar(other))

    return method


class Expression:
    """A node of the graph. Constants are plain floats, so zeros and ones are folded during construction."""

    __slots__ = ("arguments", "digest", "operation", "serial")

    def __init__(self, operation: str, arguments: tuple[Scalar, ...]) -> None:
        self.operation, self.arguments, self.serial = operation, arguments, next(_serials)
        # Operands are ordered by structure, not by creation, so the generated code is the same in every process.
        self.digest: int = hash((zlib.crc32(operation.encode()), *map(_get_digest, arguments)))

    __add__ = __radd__ = _make_operator(lambda a, b: add(a, b))
    __mul__ = __rmul__ = _make_operator(lambda a, b: multiply(a, b))
    __sub__ = _make_operator(lambda a, b: add(a, negate(b)))
    __rsub__ = _make_operator(lambda a, b: add(b, negate(a)))
    __truediv__ = _make_operator(lambda a, b: multiply(a, apply("reciprocal", b)))
    __rtruediv__ = _make_operator(lambda a, b: multiply(b, apply("reciprocal", a)))
    __pow__ = _make_operator(lambda a, b: power(a, b))
    __rpow__ = _make_operator(lambda a, b: power(b, a))
    __lt__ = _make_operator(lambda a, b: apply("less", a, b))
    __gt__ = _make_operator(lambda a, b: apply("less", b, a))
    __le__ = _make_operator(lambda a, b: apply("at_most", a, b))
    __ge__ = _make_operator(lambda a, b: apply("at_most", b, a))
    __eq__ = _make_operator(lambda a, b: apply("equal", a, b))
    __ne__ = _make_operator(lambda a, b: apply("invert", apply("equal", a, b)))
    __and__ = __rand__ = _make_operator(lambda a, b: apply("logical_and", a, b))
    __or__ = __ror__ = _make_operator(lambda a, b: apply("logical_or", a, b))
    __hash__ = object.__hash__

    def __neg__(self) -> Scalar:
        return negate(self)

    def __pos__(self) -> Scalar:
        return self

    def __abs__(self) -> Scalar:
        return apply("select", self < 0, -self, self)

    def __invert__(self) -> Scalar:
        return apply("invert", self)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a Python `if`, `and`, `or`, `min`, `max` or array comparison cannot depend on a state or on data: compare "
            "single values, join them with & and |, and write cr.math.where(condition, a, b), minimum or maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value cannot be converted to a float: use cr.math instead of Python's math module, and build "
            "arrays with np.array([...]) instead of filling np.zeros(...)"
        )

    def __index__(self) -> NoReturn:
        raise TraceError("a state or data value cannot be an index or a count: select with cr.math.where")

    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        """NumPy's functions look for a method of their own name on objects, so np.sqrt(x) traces too."""
        operation = "atan2" if name == "arctan2" else name
        if operation not in EVALUATE:
            raise AttributeError(f"a traced value has no `{name}`: see cr.math for the functions that can be traced")
        return lambda *others: apply(operation, self, *map(scalar, others))

    def conjugate(self) -> Scalar:
        return self

    def __repr__(self) -> str:
        return f"<traced {self.operation}>"


def scalar(value: Any) -> Scalar:
    if isinstance(value, np.ndarray):
        value = value.item()
    return value if isinstance(value, Expression) else float(value)


def _get_digest(value: Scalar) -> int:
    return value.digest if isinstance(value, Expression) else int.from_bytes(struct.pack("d", value))


def get_identity(value: Scalar) -> int | str:
    """A hashable key that is equal exactly when two scalars are the same expression or number."""
    return value.serial if isinstance(value, Expression) else value.hex()


def _intern_node(operation: str, *arguments: Scalar) -> Expression:
    key = (operation, *map(get_identity, arguments))
    existing = _interned_nodes.get(key)
    return (
        _interned_nodes.setdefault(key, Expression(operation, arguments)) if existing is None else existing
    )  # thread-safe


def symbols(name: str, count: int, first: int = 0) -> list[Scalar]:
    """The inputs name[first], name[first + 1], ... of a generated function."""
    return [_intern_node(f"{name}[{index}]") for index in range(first, first + count)]


def is_number(value: Scalar, number: float) -> bool:
    return isinstance(value, float) and value == number


def _split_sign(value: Scalar) -> tuple[bool, Scalar]:
    if isinstance(value, float):
        return value < 0, abs(value)
    return (True, value.arguments[0]) if value.operation == "negate" else (False, value)


def _as_number(value: Scalar) -> Scalar:
    return (
        _intern_node("select", value, 1.0, 0.0)
        if isinstance(value, Expression) and value.operation in CONDITIONS
        else value
    )


def _as_condition(value: Scalar) -> Scalar:
    return value if isinstance(value, float) or value.operation in CONDITIONS else value != 0


def negate(value: Scalar) -> Scalar:
    if isinstance(value, float):
        return 0.0 - value
    return value.arguments[0] if value.operation == "negate" else _intern_node("negate", _as_number(value))


def add(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, float) and isinstance(b, float):
        return a + b
    a, b = _as_number(a), _as_number(b)
    if is_number(a, 0) or is_number(b, 0):
        return b if is_number(a, 0) else a
    (a_negative, a), (b_negative, b) = sorted((_split_sign(a), _split_sign(b)), key=lambda pair: _get_digest(pair[1]))
    if a is b and a_negative != b_negative:
        return 0.0
    total = _intern_node("add" if a_negative == b_negative else "subtract", a, b)
    return negate(total) if a_negative else total


def multiply(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, float) and isinstance(b, float):
        return a * b
    if is_number(a, 0) or is_number(b, 0):
        return 0.0
    (a_negative, a), (b_negative, b) = _split_sign(_as_number(a)), _split_sign(_as_number(b))
    product = (
        b if is_number(a, 1) else a if is_number(b, 1) else _intern_node("multiply", *sorted((a, b), key=_get_digest))
    )
    return product if a_negative == b_negative else negate(product)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if not isinstance(exponent, float) or not (2 * exponent).is_integer():
        return apply("exp", multiply(exponent, apply("log", base)))
    if exponent < 0:
        return apply("reciprocal", power(base, -exponent))
    if exponent < 1:
        return apply("sqrt", base) if exponent else 1.0
    if exponent < 2:
        return multiply(base, power(base, exponent - 1))
    return multiply(power(multiply(base, base), exponent // 2), power(base, exponent % 2))


def apply(operation: str, *arguments: Scalar) -> Scalar:
    """The result of one operation, folded as far as its constant arguments allow."""
    if all(isinstance(argument, float) for argument in arguments):
        with np.errstate(all="ignore"):
            return float(EVALUATE[operation](*map(np.float64, arguments)))
    match operation, arguments:
        case "add", (a, b):
            return add(a, b)
        case "subtract", (a, b):
            return add(a, negate(b))
        case "multiply", (a, b):
            return multiply(a, b)
        case "negate", (a,):
            return negate(a)
        case "select", (float(condition), a, b):
            return a if condition else b
        case "select", (condition, a, b):
            is_same = get_identity(a) == get_identity(b)
            return a if is_same else _intern_node(operation, _as_condition(condition), _as_number(a), _as_number(b))
        case "logical_and" | "logical_or", (float(constant), other) | (other, float(constant)):
            return _as_condition(other) if bool(constant) == (operation == "logical_and") else float(bool(constant))
    return _intern_node(
        operation,
        *map(_as_condition if operation in ("logical_and", "logical_or", "invert") else _as_number, arguments),
    )


def sort_topologically(outputs: Iterable[Scalar]) -> list[Expression]:
    """Every node that the outputs need, each after its arguments."""
    order: list[Expression] = []
    visited: set[int] = set()
    pending = [(output, False) for output in outputs][::-1]
    while pending:
        node, is_expanded = pending.pop()
        if isinstance(node, float):
            continue
        if is_expanded:
            order.append(node)
        elif node.serial not in visited:
            visited.add(node.serial)
            pending.append((node, True))
            pending.extend((argument, False) for argument in node.arguments[::-1])
    return order


def flatten(values: Any) -> list[Scalar]:
    """The scalars of a number, an array, or any nesting of lists of them."""
    if isinstance(values, np.ndarray):
        values = values.ravel().tolist()
    if isinstance(values, list | tuple):
        return [each for value in values for each in flatten(value)]
    return [_as_number(scalar(values))]


def reshape_scalars(values: list[Scalar], shape: tuple[int, ...]) -> Any:
    """An object array of this shape, or the scalar itself for the shape ()."""
    return np.array(values, dtype=object).reshape(shape) if shape else values[0]
