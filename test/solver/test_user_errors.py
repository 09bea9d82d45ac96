import math

import numpy as np
import pytest
from test_consensus import line

import cunls_ros as cr

V2 = cr.Vector(2)


def with_if(x, row):
    return [x[0] if x[1] > row else 0]


def with_python_math(x, row):
    return [math.sin(x[0])]


def with_zeros(x, row):
    out = np.zeros(1)
    out[0] = x[0]
    return out


def with_index(x, row):
    return [x[int(row)]]


def with_numpy_only(x, row):
    return [np.arcsinh(x[0])]


def with_linalg(x, row):
    return np.linalg.inv(np.outer(x, x))


def out_of_range(x, row):
    return [x[2]]


@pytest.mark.parametrize(
    ("function", "source_line", "hint"),
    [
        (with_if, "x[0] if x[1] > row", "cr.math.where"),
        (with_python_math, "math.sin", "cr.math"),
        (with_zeros, "out[0] = x[0]", "np.array("),
        (with_index, "x[int(row)]", "cr.math.where"),
        (with_numpy_only, "np.arcsinh", "cr.math"),
        (with_linalg, "np.linalg.inv", "cr.math"),
        (out_of_range, "x[2]", "out of bounds"),
    ],
)
def test_trace_error_quotes_line_with_hint(function, source_line, hint):
    with pytest.raises(cr.TraceError) as raised:
        cr.Problem().add(cr.factor(V2)(function)(np.ones(3)), cr.States(V2, [0, 0]))
    assert all(part in str(raised.value) for part in (__file__, source_line, hint))


@cr.factor(V2)
def offset(x, row):
    return x - row


@cr.factor(V2, V2)
def difference(x, y):
    return x - y


ROWS, SAMPLED = np.ones((5, 2)), cr.Sampled(0.1)


def make_state():
    return cr.States(V2, [0, 0])


def make_states(count=5, **keywords):
    return cr.States(V2, np.zeros((count, 2)), **keywords)


def solve(batch, *states, minimizer=cr.RansacGaussNewtonMinimizer, options=None, **keywords):
    problem = cr.Problem()
    problem.add(batch, *states, **{"role": SAMPLED} | keywords)
    return minimizer(**options or {}).minimize(problem)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: solve(offset(ROWS), make_states(constant=True)), "D is 0"),
        (lambda: solve(offset(np.ones((33, 2))), make_states(33)), "D = 66"),
        (lambda: solve(offset(ROWS), make_state(), role=cr.AlwaysOn()), "nothing is sampled"),
        (lambda: cr.RansacGaussNewtonMinimizer().minimize(cr.Problem()), "no factors"),
        (lambda: cr.Sampled(-1), "threshold"),
        (lambda: cr.Sampled(), "threshold or a quantile"),
        (lambda: cr.Sampled(quantile=95), "quantile"),
        (lambda: cr.factor(*[V2] * 9)(lambda *x: x), "1 to 8 states"),
        (lambda: solve(offset(ROWS), cr.States(cr.SE3, np.eye(4))), r"takes states on \[Vector\(2\)\]"),
        (lambda: solve(offset(ROWS), np.zeros(2)), "must be cr.States"),
        (lambda: solve(offset, make_state()), "called on its data"),
        (lambda: offset(ROWS, ROWS), "takes the arrays"),
        (lambda: offset(ROWS).update(np.ones((5, 3))), "shape"),
        (lambda: make_states()[[0, 5]], "not among these 5"),
        (lambda: solve(offset(ROWS), make_states(4)), "shapes disagree"),
        (lambda: solve(offset(ROWS), make_state(), sigma=np.ones(4)), "shapes disagree"),
        (lambda: solve(offset(ROWS[:2]), make_state(), sigma=np.ones(2)), r"\(2, 1\) by row"),
        (lambda: solve(offset(ROWS), make_state(), sigma=0), "sigma must be positive"),
        (lambda: solve(offset(ROWS), make_state(), sqrt_information=np.eye(3)), "sqrt_information"),
        (lambda: solve(difference(), *[make_states()] * 2), "same free state twice"),
        (lambda: solve(offset(ROWS), make_state(), jacobian="exact"), "jacobian"),
        (lambda: solve(offset(ROWS), make_state(), options={"start": "closed_form"}), "closed_form"),
        (lambda: solve(line(ROWS), make_state(), options={"sample_size": 6}), "sample size"),
        (lambda: cr.States(V2, [0, np.nan]), "finite"),
        (lambda: cr.States(cr.SO3, np.ones((3, 3))), "orthonormal"),
        (lambda: cr.States(cr.SE3, np.eye(3)), "shape"),
        (lambda: cr.Huber(0), "scale"),
        (lambda: cr.Problem(dtype=int), "dtype"),
        (lambda: cr.RansacGaussNewtonMinimizer(confidence=1), "confidence"),
        (lambda: cr.RansacGaussNewtonMinimizer(scoring_finalists=65), "scoring_finalists"),
        (lambda: cr.RansacGaussNewtonMinimizer(max_rounds=2.5), "max_rounds"),
        (lambda: cr.RansacGaussNewtonMinimizer(scoring="best"), "scoring"),
        (lambda: cr.RansacLevenbergMarquardtMinimizer(lambda_downscale=2), "lambda_downscale"),
        (lambda: cr.RansacLevenbergMarquardtMinimizer(lambda_min=1), r"initial_lambda .* lambda_min \(1.0\)"),
        (lambda: cr.GncMinimizer(mu_step=1), r"mu_step must be between 1 and inf \(exclusive\), got 1"),
        (lambda: cr.GncMinimizer(check_determinacy="no"), "check_determinacy must be of type bool, got 'no'"),
    ],
)
def test_invalid_call_raises_descriptive_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


@pytest.mark.parametrize("shape", [(), (2,), (1, 2), (5,), (5, 1), (5, 2), "matrix", "matrices"], ids=str)
def test_each_whitening_form_gives_weighted_mean(device, shape):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5, 2))
    if isinstance(shape, str):
        roots = rng.normal(size=(2, 2) if shape == "matrix" else (5, 2, 2))
        noise = {"sqrt_information": roots}
    else:
        noise = {"sigma": rng.uniform(0.5, 2, shape)}
        roots = (
            np.eye(2)
            / np.broadcast_to(noise["sigma"].reshape(5, 1) if shape == (5,) else noise["sigma"], (5, 2))[..., None]
        )
    information = np.broadcast_to(roots.swapaxes(-1, -2) @ roots, (5, 2, 2))
    mean = make_state()
    summary = solve(offset(rows), mean, minimizer=cr.GaussNewtonMinimizer, options={"device": device}, **noise)
    covariance = np.linalg.inv(information.sum(0))
    np.testing.assert_allclose(mean.values, covariance @ np.einsum("rij,rj->i", information, rows), atol=1e-5)
    np.testing.assert_allclose(summary.covariance, covariance, rtol=1e-4, atol=1e-7)
