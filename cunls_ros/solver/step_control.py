"""The step control of Gauss-Newton and Levenberg-Marquardt.

The sparse solver calls these functions on numbers. The kernels call their traces, from kernels/solver/step_control.h.
"""

import functools
from typing import Any, NamedTuple

from cunls_ros import math
from cunls_ros.backend import codegen
from cunls_ros.backend.trace import flatten, symbols

MAX_STEP_HALVINGS = 8  # of a Gauss-Newton step that increases the cost
_RELATIVE_NOISE_FLOAT32, _RELATIVE_NOISE_FLOAT64 = 1e-4, 1e-12  # the rounding error of a cost


class DampingParameters(NamedTuple):
    """The options that `compute_next_damping` reads, in the order in which the kernels pass them."""

    lambda_upscale: Any
    lambda_downscale: Any
    lambda_min: Any
    lambda_max: Any
    step_accept_threshold: Any
    lambda_downscale_threshold: Any


def compute_gain_ratio(decrease: Any, predicted: Any, cost: Any, lost_row_count: Any, is_double: bool = True) -> Any:
    """A step's actual cost decrease, divided by the predicted one.

    It is -1 if the step made rows unusable, and 1 if both decreases are within the rounding error of `cost`.
    """
    noise = cost * (_RELATIVE_NOISE_FLOAT64 if is_double else _RELATIVE_NOISE_FLOAT32)
    ratio = math.where((predicted <= noise) & (decrease >= -noise), 1.0, decrease / math.maximum(predicted, 1e-300))
    return math.where(lost_row_count > 0, -1.0, ratio)


def compute_next_damping(options: Any, damping: Any, gain_ratio: Any) -> Any:
    """`options` has the fields of `DampingParameters`. A NaN `gain_ratio` counts as a rejected step."""
    accepted_scale = math.where(gain_ratio > options.lambda_downscale_threshold, options.lambda_downscale, 1.0)
    scale = math.where(gain_ratio >= options.step_accept_threshold, accepted_scale, options.lambda_upscale)
    return math.clip(damping * scale, options.lambda_min, options.lambda_max)


@functools.cache
def generate_source(is_double: bool) -> str:
    decrease, predicted, cost, lost_row_count = symbols("step", 4)
    gain_ratio = compute_gain_ratio(decrease, predicted, cost, lost_row_count, is_double)
    options = DampingParameters(*symbols("options", len(DampingParameters._fields)))
    damping = compute_next_damping(options, *symbols("state", 2))
    return (
        "struct StepControl {\n"
        + codegen.generate_constants(MAX_STEP_HALVINGS=MAX_STEP_HALVINGS)
        + codegen.generate_function("compute_gain_ratio", ["step"], {"out": flatten(gain_ratio)})
        + codegen.generate_function("compute_next_damping", ["options", "state"], {"out": flatten(damping)})
        + "};\n"
    )
