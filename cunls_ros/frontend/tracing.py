"""Generates C++ from Python functions whose annotations give the layout of their parameters."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any

from cunls_ros.backend import codegen
from cunls_ros.backend.record_kernels import trace_record
from cunls_ros.backend.trace import flatten, reshape_scalars, symbols

type TracedFunction = Callable[..., Any]

Number = Annotated[Any, ()]
Vector2 = Annotated[Any, (2,)]
Vector3 = Annotated[Any, (3,)]


def get_parameter_types(function: TracedFunction) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}


def _trace_parameter(name: str, annotation: Any) -> Any:
    if isinstance(annotation, type):
        return trace_record(annotation, name)
    (shape,) = annotation.__metadata__
    return reshape_scalars(symbols(name, math.prod(shape)), shape)


def generate_traced_function(function: TracedFunction) -> str:
    """The C++ function `traced::name(parameters..., result)`, whose arguments are flat arrays.

    Each parameter's annotation is a `Record` type or `Annotated[Any, shape]`. `result` receives the return value.
    A function without a return value assigns fields of its first parameter, and `result` receives that whole record.
    """
    parameters = {name: _trace_parameter(name, each) for name, each in get_parameter_types(function).items()}
    result = function(**parameters)
    outputs = flatten(next(iter(parameters.values())).values if result is None else result)
    definition = codegen.generate_function(function.__name__, list(parameters), {"result": outputs})
    return f"namespace traced {{\n{definition}}}\n"
