"""The structures that the host and the solver's kernels exchange. Their C++ definitions are generated from these."""

import ctypes
import functools
from ctypes import c_double, c_int, c_int64, c_uint, c_void_p
from enum import IntEnum, StrEnum, auto
from typing import Any

from cunls_ros.backend import codegen
from cunls_ros.factors.base import MAX_STATES

MAX_DIMENSION = 64
MAX_FINALISTS = 64
MAX_RECORDED_COSTS = 128
TILE = 32


class Termination(StrEnum):
    """Why a solve stopped. The first two are successes."""

    CONVERGED = auto()
    MAX_ITERATIONS = auto()
    NO_CONSENSUS = auto()  # the number of inliers is not statistically significant
    DEGENERATE = auto()  # the inliers leave some direction of the states unconstrained
    INVALID_ALWAYS_ON = auto()  # an always-on row cannot be evaluated

    @property
    def code(self) -> int:
        """The value in a result record."""
        return list(Termination).index(self)


LAST_SUCCESS = Termination.MAX_ITERATIONS.code


class Header(IntEnum):
    """The first entries of a result record.

    They are followed by the solution, any alternative solution, the whitened information of the rows with low leverage,
    and the iterations' costs. A solution is a state, its factored system and its inverse pivots.
    """

    TERMINATION = 0
    INITIAL_COST = auto()
    INLIER_COST = auto()
    ALWAYS_ON_COST = auto()
    INLIER_RESIDUALS = auto()
    ALWAYS_ON_RESIDUALS = auto()
    BEST_SCORE = auto()
    NUM_ITERATIONS = auto()
    NUM_ROUNDS = auto()
    NUM_HYPOTHESES = auto()
    NUM_VALID_HYPOTHESES = auto()
    NUM_INLIERS = auto()
    NUM_SKIPPED = auto()
    REFINEMENT_REVERTED = auto()
    RANK = auto()
    BUDGET_EXCEEDED = auto()  # the search needs more hypotheses than `hypothesis_budget`
    EXTRA_COVARIANCE = auto()  # the covariance's scale, minus 1
    COPY_COUNT = auto()  # how often an inlier is repeated, on average
    HAS_ALTERNATIVE = auto()  # a second solution is tied with the first
    HAS_UNSUPPORTED_ROWS = auto()  # the inliers with high leverage may be inliers by chance
    ORIGIN_X = auto()
    ORIGIN_Y = auto()
    ORIGIN_Z = auto()


def _declare_fields(field_type: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, field_type) for name in names.split()]


class Options(ctypes.Structure):
    _fields_ = (
        *_declare_fields(c_double, "log_failure early_stop_inlier_ratio state_tolerance cost_tolerance"),
        *_declare_fields(c_double, "initial_lambda lambda_upscale lambda_downscale lambda_min lambda_max"),
        *_declare_fields(c_double, "step_accept_threshold lambda_downscale_threshold mu_step"),
        *_declare_fields(c_int, "max_hypotheses max_rounds sample_size scoring_subset_size scoring_finalists"),
        *_declare_fields(c_int, "hypothesis_iterations final_iterations inner_iterations max_steps"),
        *_declare_fields(c_int, "count_inliers score_always_on require_informative_inliers needs_full_rank"),
        ("seed", c_uint),
    )


class Source(ctypes.Structure):
    """An input array. Strides count values, and `index` optionally selects an array row for each row of the batch."""

    _fields_ = (
        *_declare_fields(c_void_p, "data index"),
        ("problem_stride", c_int64),
        *_declare_fields(c_int, "stride is_double"),
    )


class Term(ctypes.Structure):
    """A batch. `first` is the index of its first row among all sampled rows."""

    _fields_ = (
        *_declare_fields(c_void_p, "order mask"),
        ("packed_offset", c_int64),
        *_declare_fields(c_double, "threshold_sq loss_scale"),
        *_declare_fields(c_int, "count first first_source"),
        *_declare_fields(ctypes.c_short * MAX_STATES, "offsets tangent_offsets"),
    )


@functools.cache
def make_arguments_type(term_count: int, source_count: int, group_count: int) -> Any:
    fields = [
        ("options", Options),
        *_declare_fields(c_void_p, "start result workspace ranking"),
        *_declare_fields(c_int64, "workspace_stride result_stride start_offset partial_offset slots_offset"),
        ("all_outlier_score", c_double),  # the MSAC score if every sampled row were an outlier
        *_declare_fields(
            c_int, "problem_count dimension ambient_size gauge_freedom origin_row packer_count hypothesis_budget"
        ),
        *_declare_fields(c_int, "sampled_count sampled_dimension min_residual_count full_sample_size"),
        *_declare_fields(c_int, "first_round_size max_round_size refines_on_one_team"),
        ("free_counts", c_int * group_count),
        ("terms", Term * term_count),
        ("sources", Source * max(source_count, 1)),
    ]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def generate_declarations(arguments: Any) -> str:
    return codegen.generate_structures(Options, Source, Term, arguments) + codegen.generate_constants(
        **{entry.name: entry.value for entry in Header},
        **{reason.name: reason.code for reason in Termination},
        HEADER=len(Header),
        MAX_FINALISTS=MAX_FINALISTS,
        MAX_RECORDED_COSTS=MAX_RECORDED_COSTS,
        TILE=TILE,
    )
