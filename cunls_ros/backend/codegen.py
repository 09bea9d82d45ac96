"""Writes traced expressions and ctypes structures as C++."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from cunls_ros.backend.trace import Expression, Scalar, sort_topologically

_INFIX = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "less": "{} < {}",
    "at_most": "{} <= {}",
    "equal": "{} == {}",
    "invert": "!{}",
}
_TRANSCENDENTAL = frozenset({"cbrt", "exp", "sin", "cos", "atan2"})
_C_TYPES: dict[Any, str] = {
    ctypes.c_short: "short",
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned",
    ctypes.c_int64: "long long",
    ctypes.c_uint64: "unsigned long long",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_void_p: "void*",
}


def _format_literal(value: float) -> str:
    if math.isfinite(value):
        return f"Number({value!r})"
    return "Number(NOT_A_NUMBER)" if math.isnan(value) else f"Number({'-' * (value < 0)}INF)"


def _find_guards(nodes: list[Expression], outputs: list[Scalar]) -> dict[int, frozenset[tuple[int, bool]]]:
    """For each node, the branches that contain all its uses, as (serial of the condition, required value)."""
    guards = {output.serial: frozenset[tuple[int, bool]]() for output in outputs if isinstance(output, Expression)}
    for node in reversed(nodes):
        for position, argument in enumerate(node.arguments):
            if isinstance(argument, Expression):
                conditions = guards[node.serial]
                if position and node.operation == "select":
                    conditions |= {(cast(Expression, node.arguments[0]).serial, position == 1)}
                guards[argument.serial] = conditions & guards.get(argument.serial, conditions)
    return guards


def generate_function(
    name: str, inputs: Sequence[str], outputs: Mapping[str, Sequence[Scalar]], inline: bool = True
) -> str:
    """A static function template `name(inputs..., outputs...)` over pointers, or for inputs anything with `[]`.

    `inputs` are the names given to `symbols`. Each array may hold scalars or SIMD lanes, all of the precision of the
    outputs. All inputs are read before an output is written, so the two may overlap.
    """
    names: dict[int, str] = {}

    def format_value(value: Scalar) -> str:
        return _format_literal(value) if isinstance(value, float) else names[value.serial]

    lines = ["using Number = ScalarOf<Out>;"]
    results = [value for values in outputs.values() for value in values]
    nodes = sort_topologically(results)
    guards = _find_guards(nodes, results) if any(node.operation in _TRANSCENDENTAL for node in nodes) else {}
    for node in nodes:
        arguments = [format_value(argument) for argument in node.arguments]
        if not arguments:
            value = node.operation
        elif node.operation in _INFIX:
            value = _INFIX[node.operation].format(*arguments)
        elif node.operation == "reciprocal" and (root := cast(Expression, node.arguments[0])).operation == "sqrt":
            value = f"math::inverse_sqrt({format_value(root.arguments[0])})"
        else:
            value = f"math::{node.operation}({', '.join(arguments)})"
        # Skip a transcendental function if no lane selects the branch that uses it.
        if node.operation in _TRANSCENDENTAL and guards[node.serial]:
            conditions = sorted(
                f"math::any({'!' * (not required_value)}{names[serial]})"
                for serial, required_value in guards[node.serial]
            )
            value = f"{' && '.join(conditions)} ? {value} : decltype({value}){{}}"
        names[node.serial] = f"v{len(names)}"
        lines.append(f"const auto {names[node.serial]} = {value};")
    for output, values in outputs.items():
        lines += [f"{output}[{index}] = broadcast<Out>({format_value(value)});" for index, value in enumerate(values)]
    types = "".join(f"class In{index}, " for index in range(len(inputs)))
    parameters = [f"const In{index} {each}" for index, each in enumerate(inputs)] + [f"Out* {each}" for each in outputs]
    body = "\n  ".join(lines)
    qualifier = "FUNCTION" if inline else "OUT_OF_LINE"
    return f"template <{types}class Out>\nstatic {qualifier} void {name}({', '.join(parameters)}) {{\n  {body}\n}}\n"


def generate_constants(**values: int) -> str:
    """Compile-time integers and flags."""
    return "".join(
        f"static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {int(value)};\n"
        for name, value in values.items()
    )


def generate_structures(*types: type[ctypes.Structure]) -> str:
    """The C++ definitions of ctypes structures, so that host and kernel have the same layout."""
    text = ""
    for structure in types:
        text += f"struct {structure.__name__} {{\n"
        for field in structure._fields_:
            name, field_type = field[0], cast(Any, field[1])
            extent, field_type = (
                (f"[{field_type._length_}]", field_type._type_)
                if issubclass(field_type, ctypes.Array)
                else ("", field_type)
            )
            text += f"  {_C_TYPES.get(field_type, field_type.__name__)} {name}{extent};\n"
        text += f"}};\nstatic_assert(sizeof({structure.__name__}) == {ctypes.sizeof(structure)});\n"
    return text
