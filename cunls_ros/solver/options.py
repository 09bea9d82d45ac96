"""The minimizers' options. docs/solver.md explains each."""

import math
from dataclasses import dataclass
from typing import Any

from cunls_ros.backend import check_device
from cunls_ros.solver.gnc import GNC_LOSSES
from cunls_ros.solver.interface import MAX_FINALISTS
from cunls_ros.solver.jacobians import DIFFERENCES, METHODS
from cunls_ros.validation import make_choice_field, make_range_field, validate_fields


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    device: str = "auto"
    stream: Any = None
    jacobian: str = make_choice_field("analytic", METHODS)
    numeric_method: str = make_choice_field("central", DIFFERENCES)
    numeric_step: float = make_range_field(1e-4, 0, is_exclusive=True)
    state_tolerance: float = make_range_field(1e-10, 0)
    cost_tolerance: float = make_range_field(1e-7, 0)
    gauge_freedom: int = make_range_field(0, 0)

    def __post_init__(self) -> None:
        check_device(self.device)
        validate_fields(self)


@dataclass(frozen=True, kw_only=True)
class DampingOptions(CommonOptions):
    initial_lambda: float = make_range_field(1e-3, 0, math.inf, is_exclusive=True)
    lambda_upscale: float = make_range_field(8.0, 1, math.inf, is_exclusive=True)
    lambda_downscale: float = make_range_field(0.125, 0, 1, is_exclusive=True)
    lambda_min: float = make_range_field(1e-12, 0, math.inf, is_exclusive=True)
    lambda_max: float = make_range_field(1e8, 0, math.inf, is_exclusive=True)
    step_accept_threshold: float = make_range_field(1e-3, 0, 1)
    lambda_downscale_threshold: float = make_range_field(0.5, 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lambda_min <= self.initial_lambda <= self.lambda_max:
            raise ValueError(
                f"initial_lambda must be between lambda_min ({self.lambda_min}) and lambda_max ({self.lambda_max}), "
                f"got {self.initial_lambda}"
            )


@dataclass(frozen=True, kw_only=True)
class RansacOptions(CommonOptions):
    seed: int = make_range_field(0, 0, 2**64 - 1)
    confidence: float = make_range_field(0.999, 0, 1, is_exclusive=True)
    early_stop_inlier_ratio: float = make_range_field(1.0, 1e-9, 1)
    hypotheses_per_round: int = make_range_field(0, 0)
    max_rounds: int = make_range_field(0, 0)
    max_hypotheses: int = make_range_field(0, 0)
    sample_size: int = make_range_field(0, 0)
    start: str = make_choice_field("state", ("state", "closed_form"))
    linearize_always_on: bool = True
    scoring: str = make_choice_field("msac", ("msac", "inlier_count"))
    score_always_on: bool = True
    require_informative_inliers: bool = True
    check_determinacy: bool = True
    scoring_subset_size: int = make_range_field(2048, 0)
    scoring_finalists: int = make_range_field(4, 1, MAX_FINALISTS)
    hypothesis_iterations: int = make_range_field(5, 1, 1000)
    final_iterations: int = make_range_field(20, 0)
    linear_solver: str = make_choice_field("ldlt", ("ldlt", "cholesky"))


@dataclass(frozen=True, kw_only=True)
class GncScheduleOptions(CommonOptions):
    loss: str = make_choice_field("tls", tuple(GNC_LOSSES))
    mu_step: float = make_range_field(1.4, 1, math.inf, is_exclusive=True)
    max_steps: int = make_range_field(200, 1)
    final_iterations: int = make_range_field(20, 0)


@dataclass(frozen=True, kw_only=True)
class GncOptions(GncScheduleOptions):
    inner_iterations: int = make_range_field(2, 1)
    require_informative_inliers: bool = True
    check_determinacy: bool = True
