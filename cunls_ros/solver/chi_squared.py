"""The chi-squared quantile, without SciPy: the odometry needs it on startup, and scipy.special is slow to import."""

import functools
import math


def _compute_tail_probability(degrees_of_freedom: int, value: float) -> float:
    is_odd, half = degrees_of_freedom % 2, value / 2
    shapes = (twice / 2 for twice in range(is_odd, degrees_of_freedom, 2))
    terms = (math.exp(shape * math.log(half) - half - math.lgamma(shape + 1)) for shape in shapes)
    return is_odd * math.erfc(math.sqrt(half)) + sum(terms)


@functools.lru_cache(1024)
def compute_chi_squared_threshold(degrees_of_freedom: int, tail_probability: float) -> float:
    """The value that a chi-squared variable exceeds with `tail_probability`, by bisection."""
    low, high = 0.0, 100.0 + 3 * degrees_of_freedom
    for _ in range(56):
        middle = (low + high) / 2
        is_too_low = _compute_tail_probability(degrees_of_freedom, middle) > tail_probability
        low, high = (middle, high) if is_too_low else (low, middle)
    return high
