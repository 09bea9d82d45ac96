"""Forward-mode automatic differentiation. Unlike reverse mode, it ignores NaN in an unselected branch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cunls_ros.backend.trace import (
    CONDITIONS,
    EVALUATE,
    Expression,
    Scalar,
    apply,
    get_identity,
    is_number,
    sort_topologically,
    symbols,
)


def _apply_chain_rule(node: Any, derivatives: list[Any]) -> Any:
    x, dx = node.arguments[0], derivatives[0]
    match node.operation:
        case "add" | "subtract" | "negate":
            return apply(node.operation, *derivatives)
        case "multiply":
            return dx * node.arguments[1] + x * derivatives[1]
        case "reciprocal":
            return -(node * node) * dx
        case "sqrt":
            return (0.5 / node) * dx
        case "cbrt":
            return (node / (3 * x)) * dx
        case "exp":
            return node * dx
        case "log":
            return dx / x
        case "sin":
            return apply("cos", x) * dx
        case "cos":
            return -apply("sin", x) * dx
        case "atan2":
            denominator = node.arguments[1]
            return (denominator * dx - x * derivatives[1]) / (x * x + denominator * denominator)
        case _:
            return apply("select", x, derivatives[1], derivatives[2])


def differentiate_along(
    outputs: Sequence[Scalar], inputs: Sequence[Scalar], direction: Sequence[Scalar]
) -> list[Scalar]:
    """The directional derivative of `outputs` with respect to the symbols `inputs`."""
    derivative_by_node = {
        get_identity(x): dx for x, dx in zip(inputs, direction, strict=True) if isinstance(x, Expression)
    }
    for node in sort_topologically(outputs):
        derivatives = [derivative_by_node.get(get_identity(argument), 0.0) for argument in node.arguments]
        if node.operation not in CONDITIONS and not all(is_number(each, 0) for each in derivatives):
            derivative_by_node[node.serial] = _apply_chain_rule(node, derivatives)
    return [derivative_by_node.get(get_identity(output), 0.0) for output in outputs]


def substitute(outputs: Sequence[Scalar], inputs: Sequence[Scalar], values: Sequence[Scalar]) -> list[Scalar]:
    """The outputs with each input symbol replaced by its value."""
    replaced = {get_identity(x): value for x, value in zip(inputs, values, strict=True) if isinstance(x, Expression)}
    for node in sort_topologically(outputs):
        if any(get_identity(argument) in replaced for argument in node.arguments):
            replaced[node.serial] = apply(node.operation, *(replaced.get(get_identity(x), x) for x in node.arguments))
    return [replaced.get(get_identity(output), output) for output in outputs]


def differentiate_at_zero(
    retract: Callable[[list[Scalar]], Sequence[Scalar]], direction: Sequence[Scalar]
) -> list[Scalar]:
    """The directional derivative of `retract(step)` at a zero step."""
    step = symbols("step", len(direction))
    return substitute(differentiate_along(retract(step), step, direction), step, [0.0] * len(step))


def evaluate(outputs: Sequence[Scalar], inputs: Sequence[Scalar], values: Sequence[Any]) -> list[Any]:
    """Evaluates `outputs` for arrays of input values with NumPy, without a compiler."""
    values_by_node = dict(zip(map(get_identity, inputs), values, strict=True))
    with np.errstate(all="ignore"):
        for node in sort_topologically(outputs):
            if node.arguments:
                values_by_node[node.serial] = EVALUATE[node.operation](
                    *(values_by_node.get(get_identity(x), x) for x in node.arguments)
                )
    return [values_by_node.get(get_identity(output), output) for output in outputs]
