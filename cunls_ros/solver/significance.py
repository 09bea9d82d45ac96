"""Tests a consensus for statistical significance. kernels/solver/support.h measures the inputs."""

import functools
from typing import Any, NamedTuple

from cunls_ros import math
from cunls_ros.backend import codegen
from cunls_ros.backend.trace import flatten, symbols

SMALL_SAMPLE_SIZE, LARGE_SAMPLE_SIZE = 16, 128  # inliers that are compared pair by pair
EXTENT_SAMPLE_SIZE = 8
# Of the inliers' extent. Stricter except for matches: a residual may hardly depend on a value, as on x along a
# horizontal line.
DUPLICATE_PERCENT, MATCH_DUPLICATE_PERCENT = 2, 12
MISMATCH_COUNT = 256
_MAX_LOG_FALSE_ALARMS = -2.3


class Support(NamedTuple):
    """Counts of sampled rows. A shell's density is its count over its volume, in units of the inliers' volume."""

    row_count: Any
    inlier_count: Any
    sample_size: Any  # the number of rows that any model can fit
    residual_count: Any
    outer_count: Any  # between one and four thresholds
    outer_density: Any
    shell_volume: Any
    inner_count: Any  # between one and two thresholds, for thresholds whose outer shell exceeds the data's extent
    inner_density: Any
    mismatch_count: Any  # inliers among MISMATCH_COUNT rows that were paired at random
    compared_count: Any
    duplicate_count: Any  # pairs, among the compared inliers
    critical_count: Any  # the few inliers that alone determine some direction


def _estimate_multiplicity(support: Support, sigmas: float) -> Any:
    """How often an inlier occurs, on average, plus that many standard deviations of the sampling error."""
    pair_count = math.maximum(support.compared_count * (support.compared_count - 1) / 2, 1.0)
    unsampled_fraction = math.maximum(1 - support.compared_count / support.inlier_count, 0.0)
    margin = sigmas * (math.sqrt(support.duplicate_count) + max(sigmas, 0) * 0.75) * unsampled_fraction
    return 1 + (support.inlier_count - 1) * math.maximum(support.duplicate_count + margin, 0.0) / pair_count


def _estimate_chance_probability(support: Support, multiplicity: Any) -> Any:
    """The probability that an unrelated row is an inlier."""
    # The outer count may be zero, so it gets one more standard deviation. The inner shell also holds the tail of the
    # inliers, so it gets one less.
    one_row = 1 + (multiplicity - 1) * (1 - support.inlier_count / support.row_count)
    outer = support.outer_density + (math.sqrt(support.outer_count * multiplicity) + one_row) / support.shell_volume
    inner = support.inner_density * (1 - 1 / math.sqrt(support.inner_count / multiplicity + 1))
    # Where even the inner shell exceeds the data's extent, random pairs measure the probability. Pairs that restore a
    # duplicate or an outlier's true match are subtracted.
    outlier_count = support.row_count - support.inlier_count
    true_fraction = ((multiplicity - 1) * support.inlier_count + outlier_count) / support.row_count**2
    mismatches = math.maximum(support.mismatch_count - true_fraction * MISMATCH_COUNT, 0.0)
    mismatched = math.where(mismatches >= 4, (mismatches + 2 * math.sqrt(mismatches)) / MISMATCH_COUNT, 0.0)
    return math.maximum(math.maximum(outer, inner) / support.row_count, mismatched)


def _compute_entropy(count: Any, total: Any) -> Any:
    """-count log(count / total)"""
    return math.where(count > 1e-3, count * math.log(total / count), 0.0)


def _is_significant(inlier_count: Any, row_count: Any, sample_size: Any, chance_probability: Any) -> Any:
    """Whether few samples are expected to have as many chance inliers, by Chernoff's bound."""
    trials, hits = row_count - sample_size, inlier_count - sample_size
    misses = trials - hits
    log_probability = _compute_entropy(hits, trials) + _compute_entropy(misses, trials)
    log_probability += hits * math.log(chance_probability) + misses * math.log(1 - chance_probability)
    # Stirling's formula for the binomial coefficient.
    log_sample_count = _compute_entropy(sample_size, row_count) + _compute_entropy(trials, row_count)
    log_sample_count -= math.log(2 * math.pi * (sample_size + 1 / 6) * (trials + 1 / 6) / (row_count + 1 / 6)) / 2
    return (
        (hits > 0.75)
        & (hits > chance_probability * trials)
        & (log_sample_count + log_probability < _MAX_LOG_FALSE_ALARMS)
    )


def assess_support(support: Support) -> list[Any]:
    """Returns whether the inliers are significant, and whether the critical inliers alone are."""
    multiplicity = _estimate_multiplicity(support, 2.0)
    chance_probability = _estimate_chance_probability(support, _estimate_multiplicity(support, 0.0))
    rows, inliers = support.row_count / multiplicity, support.inlier_count / multiplicity
    lower_bound = _estimate_multiplicity(support, -2.0)
    outliers, critical = (support.row_count - support.inlier_count) / lower_bound, support.critical_count / lower_bound
    # The one or two unconstrained directions can be fitted to some outliers.
    fitted_count = math.where(support.residual_count > 1, 1.0, 2.0)
    is_critical_supported = _is_significant(critical, outliers + critical, fitted_count, chance_probability)
    return [
        _is_significant(inliers, rows, support.sample_size, chance_probability),
        (critical == 0) | (outliers == 0) | is_critical_supported,
    ]


@functools.cache
def generate_source() -> str:
    result = assess_support(Support(*symbols("support", len(Support._fields))))
    return codegen.generate_constants(
        **{f"SUPPORT_{name.upper()}": index for index, name in enumerate(Support._fields)},
        SUPPORT_FIELD_COUNT=len(Support._fields),
        SMALL_SAMPLE_SIZE=SMALL_SAMPLE_SIZE,
        LARGE_SAMPLE_SIZE=LARGE_SAMPLE_SIZE,
        EXTENT_SAMPLE_SIZE=EXTENT_SAMPLE_SIZE,
        DUPLICATE_PERCENT=DUPLICATE_PERCENT,
        MATCH_DUPLICATE_PERCENT=MATCH_DUPLICATE_PERCENT,
        MISMATCH_COUNT=MISMATCH_COUNT,
    ) + codegen.generate_function("assess_support", ["support"], {"out": flatten(result)})
