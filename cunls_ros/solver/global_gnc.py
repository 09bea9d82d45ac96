"""The minimizer for registration without a guess: graduated non-convexity around a global rotation solver."""

import functools
from dataclasses import dataclass
from typing import Any

from cunls_ros.solver.minimizers import Minimizer
from cunls_ros.solver.options import GncScheduleOptions
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.program import Variant
from cunls_ros.solver.registration_codegen import PRUNING_BYTES, generate_registration_skeleton
from cunls_ros.solver.schedule import Request
from cunls_ros.solver.summary import GncSummary
from cunls_ros.validation import make_range_field


@dataclass(frozen=True, kw_only=True)
class GlobalGnc(GncScheduleOptions, Minimizer):
    """For one pose or view, on sampled batches whose residuals are affine in it. It needs no guess."""

    _HAS_ROLES = True
    _SKELETON = "registration"

    max_attempts: int = make_range_field(16, 1, 1000)

    @functools.cached_property
    def _variant(self) -> Variant:
        return super()._variant._replace(gnc_loss=self.loss, generate_skeleton=generate_registration_skeleton)

    @functools.cached_property
    def _request(self) -> Request:
        options = self._make_kernel_options(
            max_rounds=self.max_attempts, sample_size=3, require_informative_inliers=True
        )
        return Request(options, workspace_bytes=PRUNING_BYTES)

    def minimize(self, problem: Problem, seed: int = 0) -> GncSummary:
        return self._solve(problem, GncSummary, int(seed))


@functools.lru_cache(64)
def get_gnc_minimizer(method: str, device: str, **options: Any) -> GlobalGnc:
    if method not in ("gnc-tls", "gnc-gm"):
        raise ValueError(f'method must be "gnc-tls" or "gnc-gm", or "ransac" for register_points, got {method!r}')
    return GlobalGnc(loss=method.removeprefix("gnc-"), device=device, **options)
