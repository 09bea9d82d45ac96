"""cr.math and the quantiles, against NumPy and SciPy."""

import ctypes

import numpy as np
import pytest
from scipy.stats import chi2

import cunls_ros as cr
from cunls_ros.backend import codegen, get_target, rowwise
from cunls_ros.backend.autodiff import differentiate_along, evaluate
from cunls_ros.backend.trace import symbols


class Arguments(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("rows", ctypes.c_int))


FUNCTIONS = {
    "tan": (np.tan, lambda x: 1 / np.cos(x) ** 2, 1.5),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(x) ** 2, 300),
    "asin": (np.arcsin, lambda x: (1 - x * x) ** -0.5, 0.999),
    "acos": (np.arccos, lambda x: -((1 - x * x) ** -0.5), 0.999),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x), 1e6),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_math_function_and_derivative_match_numpy_when_traced(name):
    (reference, derivative, max_input), function, x = FUNCTIONS[name], getattr(cr.math, name), symbols("x", 1)
    values, traced = max_input * np.linspace(-1, 1, 41) ** 7, function(x[0])
    result = function(values), *evaluate([traced, *differentiate_along([traced], x, [1.0])], x, [values])
    np.testing.assert_allclose(
        result, [reference(values), reference(values), derivative(values)], rtol=1e-11, atol=1e-15
    )


def test_math_functions_and_derivatives_match_numpy_when_compiled():
    def compute_values_and_derivatives(x):
        values = [getattr(cr.math, name)(x[index]) for index, name in enumerate(FUNCTIONS)]
        return np.array(values), np.array(differentiate_along(values, list(x), [1.0] * len(x)))

    inputs = np.outer(np.linspace(-1, 1, 41) ** 7, [max_input for *_, max_input in FUNCTIONS.values()])
    values, derivatives = rowwise(compute_values_and_derivatives)(inputs)
    for index, (name, (function, derivative, _)) in enumerate(FUNCTIONS.items()):
        actual, x = (values[:, index], derivatives[:, index]), inputs[:, index]
        np.testing.assert_allclose(actual, (function(x), derivative(x)), rtol=1e-11, atol=1e-15, err_msg=name)


def test_asin_and_acos_are_exact_at_bounds_and_nan_outside():
    values = np.array([-1, 1, 1.001])
    np.testing.assert_allclose(cr.math.asin(values), [-np.pi / 2, np.pi / 2, np.nan])
    np.testing.assert_allclose(cr.math.acos(values), [np.pi, 0, np.nan])


def evaluate_functions(x):
    """Functions that each target implements itself, and transcendental ones that only some lanes or none need."""
    m = cr.math
    shared = m.sin(1 / (1 + x * x))
    branches = m.where(x < 1, m.where(x < -1, m.atan2(1.0, x), shared), m.where(x > 5, m.exp(-x), 2 * shared))
    return [m.log(x), m.cbrt(x), 1 / x, m.sqrt(x), 1 / m.sqrt(x), branches]


@pytest.mark.parametrize("number", ["float", "double"])
def test_compiled_math_is_accurate_to_four_ulp(device, number):
    dtype, rng, target = np.dtype({"float": "f4", "double": "f8"}[number]), np.random.default_rng(0), get_target(device)
    info, rows = np.finfo(dtype), 2048
    x = np.exp(rng.uniform(np.log(info.tiny) + 2, np.log(info.max) - 2, rows)) * rng.choice([-1, 1, 1], rows)
    x[:1024] = np.sort(rng.normal(1, 3, 1024))
    x[-4:] = 0, np.inf, np.nan, 1
    x = x.astype(dtype)
    source = codegen.generate_structures(Arguments) + codegen.generate_function(
        "evaluate", ["x"], {"out": evaluate_functions(symbols("x", 1)[0])}
    )
    source += f"""struct Scratch {{}};
        FUNCTION void run(const Arguments& arguments, Scratch&, int, int) {{
          using Simd = Lanes<{number}>;
          Simd *values = static_cast<Simd*>(arguments.values), out[6];
          const int count = arguments.rows / LANES_OF<Simd>;
          for (int k = Team::rank(); k < count; k += Team::SIZE) {{
            evaluate(values + k, out);
            for (int f = 0; f < 6; ++f) values[f * count + k] = out[f];
          }}
        }}"""
    buffer, stream = target.allocate_mapped(6 * x.nbytes), target.get_current_stream()
    result, arguments = buffer.array.view(dtype).reshape(6, rows), Arguments(buffer.address, rows)
    result[0] = x
    target.load_kernel(source).launch(ctypes.addressof(arguments), stream=stream)
    target.wait(stream)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, evaluate_functions(np.float64(x)), rtol=4 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("quantile", [1e-3, 0.5, 0.99, 1 - 1e-12])
def test_sampled_quantile_threshold_matches_scipy(quantile):
    degrees_of_freedom = [*range(1, 12), 45, 600]
    result = [cr.Sampled(quantile=quantile).get_squared_threshold(count) for count in degrees_of_freedom]
    np.testing.assert_allclose(result, chi2.isf(1 - quantile, degrees_of_freedom), rtol=1e-8)
