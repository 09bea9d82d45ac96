"""Decides whether the normal equations describe the uncertainty of a solution.

kernels/solver/determinacy.h steps away from the solution, and compares the inliers' cost with its quadratic model.
Steps and Jacobians are whitened, so the model's Hessian is the identity. A row's leverage is the squared norm of its
whitened Jacobian: the number of directions that it determines alone.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from cunls_ros import math
from cunls_ros.backend import codegen
from cunls_ros.backend.trace import flatten, reshape_scalars, symbols
from cunls_ros.geometry import Array
from cunls_ros.geometry.linearize import symmetrize, whiten
from cunls_ros.geometry.matrices import compute_adjugate, compute_determinant, normalize_vector, select_longest

CRITICAL_PERCENT = 3  # of a direction's information, from which a row with high leverage is critical for it
_PROBE_SIGMAS = 4.0
_MAX_NONLINEARITY = 0.15  # the relative error of the model, for a step that moves each inlier by a threshold
_MIN_SUBSET_INFORMATION = 0.05  # in every direction, relative to the subset's fraction of the inliers
_MAX_HIGH_LEVERAGE = 0.4  # the information of the rows with high leverage, in any direction
MIN_REMAINING_INFORMATION = 1e-5  # without those rows; less is rounding noise
_MAX_DEFICIT = 0.6  # of the cost's increase, relative to the model and summed over the directions
_MAX_EXCESS_SCALE, _MAX_STRICT_EXCESS = 9.0, 4.0
_MAX_STRICT_SIGMA_RAD = 0.1
_MIN_THICKNESS_THRESHOLDS = 10.0
_MIN_SQUARED_LEVER = 1.5  # in variances; noise alone gives at most 1
_MAX_TIED_LOG_ODDS = 7.0


class Fit(NamedTuple):
    inlier_count: Any
    inlier_squares: Any
    threshold_squares: Any  # summed over the inliers
    residual_count: Any  # of a row
    row_count: Any


class ProbeSums(NamedTuple):
    """Sums over the inliers for one step. The kernel packs the lower triangles of matrices."""

    count: Any
    linear: Any  # the squared change of the linearized residuals
    excess: Any  # the actual cost, less the modelled one
    absolute_excess: Any
    critical_count: Any
    low_excess: Any  # of the rows with low leverage
    # Of the rows with low leverage, if the rows hold points that a pose moves:
    point_count: Any
    point_gain: Any  # the squared norm of the residuals' Jacobian with respect to the point
    points: Any
    point_products: Any
    # Of the rows with low leverage and the always-on batches:
    gradient: Any
    information: Any


def _unpack_symmetric(packed: Any, size: int) -> Array:
    high, low = np.maximum(*np.indices((size, size))), np.minimum(*np.indices((size, size)))
    return np.array(packed, object)[high * (high + 1) // 2 + low]


def compute_whitening(factors: Array, inverse_pivots: Array) -> Array:
    """The lower-triangular square root of the covariance, from the eliminated system [r J]' [r J]."""
    root = np.diag(math.sqrt(inverse_pivots))
    for index in range(1, len(root)):
        root[index] -= factors[index + 1, 1 : index + 1] @ root[:index] * inverse_pivots[index]
    return root


def _estimate_variance(fit: Fit, dimension: int) -> Any:
    """The variance of one residual, inflated where few residuals may underestimate it."""
    degrees_of_freedom = math.maximum(fit.inlier_count * fit.residual_count - dimension, 1.0)
    variance = fit.inlier_squares / degrees_of_freedom
    bound = math.minimum(
        variance * (1 + 8 / degrees_of_freedom + 400 / degrees_of_freedom**3),
        fit.threshold_squares / fit.inlier_count / 6,
    )
    return math.maximum(variance, bound)


def choose_scales(fit: Fit, inverse_pivots: Array) -> list[Any]:
    """Returns the screening step along each axis, the length of a probe, and the threshold for high leverage."""
    dimension, squared_threshold = len(inverse_pivots), fit.threshold_squares / fit.inlier_count
    # Without noise a probe must still exceed the rounding errors.
    min_variance = math.minimum(1e-4 * squared_threshold, 1e-9 / functools.reduce(math.minimum, inverse_pivots))
    variance = math.maximum(_estimate_variance(fit, dimension), min_variance)
    max_leverage = math.clip(4 * dimension / fit.inlier_count, 0.02, 0.45)
    return [math.sqrt(fit.threshold_squares / dimension), _PROBE_SIGMAS * math.sqrt(variance), max_leverage]


def _is_linear(sums: ProbeSums) -> Any:
    return sums.absolute_excess <= _MAX_NONLINEARITY * sums.linear


def _compute_scatter(fit: Fit, sums: ProbeSums) -> Array:
    """The covariance of the points, in units of the residuals."""
    scatter = sums.point_products - np.outer(sums.points, sums.points / sums.point_count)
    return scatter * (sums.point_gain / (sums.point_count**2 * fit.residual_count))


def _is_collinear(fit: Fit, sums: ProbeSums) -> Any:
    """Whether the points' distances from a line are within the noise."""
    scatter, variance = _compute_scatter(fit, sums), _estimate_variance(fit, len(sums.information))
    squared_lever = np.trace(compute_adjugate(scatter / np.trace(scatter))) * np.trace(scatter) / 2
    return (sums.point_count > 2) & (squared_lever < (_MIN_SQUARED_LEVER + 4 / math.sqrt(sums.point_count)) * variance)


def _is_positive_definite(matrix: Array) -> Any:
    result = matrix[0, 0] > 0
    while len(matrix) > 1:
        matrix = symmetrize(matrix[1:, 1:] - np.outer(matrix[1:, 0], matrix[1:, 0] / matrix[0, 0]))
        result &= matrix[0, 0] > 0
    return result


def screen_subset(fit: Fit, sums: ProbeSums) -> list[Any]:
    """Whether a subset's rows are linear and constrain every direction, and whether its points are non-planar."""
    minimum = np.eye(len(sums.information)) * (_MIN_SUBSET_INFORMATION * sums.count / fit.inlier_count)
    scatter = _compute_scatter(fit, sums)
    squared_thickness = compute_determinant(scatter) / np.trace(compute_adjugate(scatter))
    min_squared_thickness = _MIN_THICKNESS_THRESHOLDS**2 * fit.threshold_squares / fit.inlier_count
    min_squared_thickness += 1e-3 * np.trace(scatter)
    is_regular = (sums.count > 0) & _is_linear(sums) & _is_positive_definite(sums.information - minimum)
    return [is_regular, squared_thickness > min_squared_thickness]


def screen_all_rows(fit: Fit, sums: ProbeSums) -> list[Any]:
    """Whether no probe is needed, and whether only those for the rows with high leverage are."""
    is_regular = _is_linear(sums) & ~_is_collinear(fit, sums)
    minimum = np.eye(len(sums.information)) * (1 - _MAX_HIGH_LEVERAGE)
    return [is_regular & _is_positive_definite(sums.information - minimum), is_regular]


def _find_dominant_eigenvector(matrix: Array) -> Array:
    vector = select_longest(matrix := matrix / np.trace(matrix))
    for _ in range(4):
        vector = matrix @ vector
    return normalize_vector(vector)


def choose_directions(whitening: Array, sums: ProbeSums, angle_count: int) -> list[Array]:
    """Returns three steps in whitened coordinates.

    They are the direction in which the first `angle_count` unknowns are most uncertain, the direction that depends most
    on the rows with high leverage, and the Newton step to the minimum without those rows.
    """
    identity, angles = np.eye(len(whitening)), whitening[:angle_count]
    root = np.array([whiten(identity * MIN_REMAINING_INFORMATION + sums.information, axis) for axis in identity])
    inverse = root @ root.T
    weakest = _find_dominant_eigenvector(inverse)
    weakest = weakest * math.sqrt(weakest @ inverse @ weakest)  # one standard deviation without those rows
    return [_find_dominant_eigenvector(angles.T @ angles), weakest, -inverse @ sums.gradient]


def assess_probes(
    fit: Fit, sums: ProbeSums, increases: Array, whitening: Array, directions: Array, is_strict: bool
) -> list[Any]:
    """Returns the covariance's scale, and whether some direction is unconstrained without the high-leverage rows.

    `increases` are relative to the model, on both sides of each axis and of the two chosen directions. The last pair
    leaves out the rows with high leverage.
    """
    *axes, uncertain, remaining = increases.sum(axis=1) / 2
    # A cost that is flatter than the model scales the covariance by the sandwich formula. A curved valley extends
    # beyond the model's ellipsoid.
    deficits = math.maximum(1 - np.array([*axes, uncertain]), 0.0)
    deficit = functools.reduce(math.maximum, deficits, 0.0 if is_strict else deficits[:-1].sum())
    excess = functools.reduce(math.maximum, axes, 1.0)
    scale = math.minimum(excess, _MAX_EXCESS_SCALE) / (1 - deficit) ** 2
    max_excess = _MAX_STRICT_EXCESS if is_strict else math.inf
    is_determined = (deficit < _MAX_DEFICIT) & (excess < max_excess)
    if is_strict:
        angles = whitening @ directions[0]
        is_determined &= scale * _estimate_variance(fit, len(angles)) * (angles @ angles) < _MAX_STRICT_SIGMA_RAD**2
    # The last step had a floor under the remaining information.
    remaining -= MIN_REMAINING_INFORMATION * (directions[1] @ directions[1])
    is_redundant = (1 - remaining < _MAX_DEFICIT) & (remaining < max_excess)
    is_collinear = _is_collinear(fit, sums)
    is_determined &= ~is_collinear | (sums.critical_count > 0)
    return [math.where(is_determined, scale, math.inf), is_collinear | ~is_redundant]


def assess_alternative(fit: Fit, cost_difference: Any, dimension: int, is_strict: bool) -> Any:
    """Whether a second minimum that costs this much more is statistically tied with the first."""
    margin = 2 * _MAX_TIED_LOG_ODDS * _estimate_variance(fit, dimension)
    if is_strict:  # each minimum fits a different component of the noise, and has its own chance inliers
        outlier_count = fit.row_count - fit.inlier_count
        chance_count = math.minimum(outlier_count / 3, 2 + 0.3 * math.sqrt(outlier_count))
        noise_margin = 6 * math.sqrt(fit.inlier_count) * _estimate_variance(fit, dimension)
        margin = math.norm([margin, noise_margin, chance_count * fit.threshold_squares / fit.inlier_count])
    return cost_difference <= margin


@functools.cache
def generate_source(dimension: int, angle_count: int, is_strict: bool) -> str:
    if not dimension:
        return ""
    sizes = {"points": 3, "point_products": 6, "gradient": dimension, "information": dimension * (dimension + 1) // 2}
    offsets = np.cumsum([0, *(sizes.get(name, 1) for name in ProbeSums._fields)]).tolist()
    values = [symbols("sums", end - begin, begin) for begin, end in itertools.pairwise(offsets)]
    fit, sums = Fit(*symbols("fit", len(Fit._fields))), ProbeSums(*(np.array(v) if v[1:] else v[0] for v in values))
    sums = sums._replace(
        point_products=_unpack_symmetric(sums.point_products, 3),
        gradient=np.ravel(sums.gradient),
        information=_unpack_symmetric(np.ravel(sums.information), dimension),
    )
    factors = _unpack_symmetric(symbols("factors", (dimension + 1) * (dimension + 2) // 2), dimension + 1)
    inverse, step = np.array(symbols("inverse", dimension)), np.array(symbols("step", dimension))
    whitening = np.tril(reshape_scalars(symbols("whitening", dimension**2), (dimension, dimension)))
    increases = reshape_scalars(symbols("increases", 2 * dimension + 4), (-1, 2))
    directions = reshape_scalars(symbols("directions", 2 * dimension), (2, -1))
    functions = {
        "compute_whitening": (["factors", "inverse"], compute_whitening(factors, inverse)),
        "unwhiten_step": (["whitening", "step"], whitening @ step),
        "choose_scales": (["fit", "inverse"], choose_scales(fit, inverse)),
        "screen_subset": (["fit", "sums"], screen_subset(fit, sums)),
        "screen_all_rows": (["fit", "sums"], screen_all_rows(fit, sums)),
        "test_collinearity": (["fit", "sums"], _is_collinear(fit, sums)),
        "choose_directions": (["whitening", "sums"], choose_directions(whitening, sums, angle_count)),
        "assess_probes": (
            ["fit", "sums", "increases", "whitening", "directions"],
            assess_probes(fit, sums, increases, whitening, directions, is_strict),
        ),
        "assess_alternative": (["fit", "cost"], assess_alternative(fit, symbols("cost", 1)[0], dimension, is_strict)),
    }
    indices = {f"SUM_{name.upper()}": offset for name, offset in zip(ProbeSums._fields, offsets, strict=False)}
    return codegen.generate_constants(**indices, CRITICAL_PERCENT=CRITICAL_PERCENT) + "".join(
        codegen.generate_function(name, inputs, {"out": flatten(outputs)})
        for name, (inputs, outputs) in functions.items()
    )
