"""The minimizers. Each is a frozen set of options with a `minimize` method."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from cunls_ros.backend import CPU, Target, build_or_fall_back, get_target
from cunls_ros.solver import device_selection
from cunls_ros.solver.batch_type import MAX_ROW_PARALLEL_DIMENSION
from cunls_ros.solver.gnc import GNC_LOSSES, run_gnc
from cunls_ros.solver.interface import LAST_SUCCESS, MAX_DIMENSION, Header, Options, Termination
from cunls_ros.solver.jacobians import Differences
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.memory import Memory
from cunls_ros.solver.options import CommonOptions, DampingOptions, GncOptions, RansacOptions
from cunls_ros.solver.plan import Plan
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.program import MAX_LANE_SAMPLE, Variant
from cunls_ros.solver.roles import Sampled
from cunls_ros.solver.schedule import Request
from cunls_ros.solver.sparse import minimize_sparse
from cunls_ros.solver.summary import GncSummary, RansacSummary, Summary
from cunls_ros.validation import make_range_field

_DEGENERATE = Termination.DEGENERATE.code
_STATE = len(Header)


def _get_stream_handle(stream: Any) -> int:
    """Takes CuPy's and PyTorch's streams, and raw handles."""
    for name in ("ptr", "cuda_stream"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    return int(stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream)


@dataclass(frozen=True, kw_only=True)
class Minimizer(CommonOptions):
    _SKELETON: ClassVar[str] = "least_squares"
    _HAS_ROLES: ClassVar[bool] = False

    @functools.cached_property
    def _variant(self) -> Variant:
        differences = Differences(self.numeric_method, self.numeric_step)
        variant = Variant(self._SKELETON, isinstance(self, DampingOptions), self.jacobian == "numeric", differences)
        return variant._replace(check_determinacy=getattr(self, "check_determinacy", self._HAS_ROLES))

    @functools.cached_property
    def _request(self) -> Request:
        return Request(self._make_kernel_options(), self.gauge_freedom)

    def _make_kernel_options(self, **derived: Any) -> Options:
        """The kernel's options: the fields of the same name, and `derived`."""
        return Options(**{name: getattr(self, name) for name, *_ in Options._fields_ if hasattr(self, name)} | derived)

    def _select_target(self, layout: Layout) -> Target:
        if self.device == "auto" and self.stream is None and device_selection.should_use_cpu(layout):
            return CPU
        return get_target(self.device)

    def _can_switch_to_gpu(self, plan: Plan) -> bool:
        return self.device == "auto" and isinstance(self, RansacOptions) and device_selection.can_switch_to_gpu(plan)

    def _get_gpu_plan(self, layout: Layout) -> Plan:
        return self._get_plan(layout.problem, layout, get_target(self.device))

    def _get_layout(self, problem: Problem) -> Layout:
        layout: Layout | None = problem.prepared.get(self._HAS_ROLES)
        if layout is None or not layout.is_current():
            layout = Layout(problem, self._HAS_ROLES)
            if self._HAS_ROLES and not any(map(layout.is_sampled, problem.terms)):
                raise ValueError("nothing is sampled: add a batch with role=cr.Sampled(threshold)")
            problem.prepared[self._HAS_ROLES] = layout
        return layout

    def plan(self, problem: Problem) -> Plan:
        """Compiles the problem's kernel, if necessary, without solving."""
        layout = self._get_layout(problem)
        plan = self._get_plan(problem, layout, self._select_target(layout))
        if self._can_switch_to_gpu(plan):
            self._get_gpu_plan(layout)
        return plan

    def _get_plan(self, problem: Problem, layout: Layout, target: Target) -> Plan:
        if layout.dimension > MAX_DIMENSION:
            raise ValueError(f"the free states have D = {layout.dimension} unknowns; the limit is {MAX_DIMENSION}")
        plan: Plan | None = layout.plans.get((self._variant, target))
        if plan is None or (plan.target is not target and self.device != "auto"):
            plan, reason = build_or_fall_back(self.device, target, functools.partial(self._build_plan, problem, layout))
            layout.plans[self._variant, target], plan.device_reason = plan, reason
        return plan

    def _build_plan(self, problem: Problem, layout: Layout, target: Target) -> Plan:
        plan: Plan | None = layout.plans.get((self._variant, target))
        if plan is None or plan.target is not target:
            memory = problem.prepared.setdefault(target, Memory(target))
            plan = layout.plans[self._variant, target] = Plan(layout, self._variant, target, memory)
        return plan

    def _solve[S: Summary](self, problem: Problem, summary: type[S], seed: int = 0) -> S:
        layout = self._get_layout(problem)
        if layout.dimension > MAX_DIMENSION and not isinstance(self, RansacOptions):
            return cast(S, minimize_sparse(self, layout))
        plan, seed = self._get_plan(problem, layout, self._select_target(layout)), (seed ^ seed >> 32) & 0xFFFFFFFF
        if self._can_switch_to_gpu(plan):
            plan, output, records = device_selection.run_with_gpu_switch(plan, self._get_gpu_plan, self._request, seed)
            stream, outputs = plan.target.get_current_stream(), plan.states.allocate_outputs()
        else:
            stream = plan.target.get_current_stream()
            if self.stream is not None:
                stream = _get_stream_handle(self.stream)
            plan.prepare(self._request, seed)
            plan.launch(stream)
            outputs = plan.states.allocate_outputs()
            output, records = plan.collect(stream)
        if problem.copies:
            success = records[:, Header.TERMINATION] <= LAST_SUCCESS
            plan.states.write_copies(records[:, _STATE:], success)
            return summary(plan, output, records, success)
        termination = records.item(0)
        if termination == _DEGENERATE and plan.is_centered and plan.masks:
            # Outliers spread over a large map can put the local origin too far away for float32. Retry about an inlier.
            plan.arguments.origin_row = plan.find_median_inlier()
            plan.launch(stream)
            output, records = plan.collect(stream)
            termination = records.item(0)
        if success := termination <= LAST_SUCCESS:
            plan.states.write(records[0, _STATE:], outputs)
        return summary(plan, output, records, success)


@dataclass(frozen=True, kw_only=True)
class GaussNewtonMinimizer(Minimizer):
    """Least squares over all rows, whatever their role. A step that raises the cost is halved."""

    max_iterations: int = make_range_field(50, 0)

    def _make_kernel_options(self, **derived: Any) -> Options:
        return super()._make_kernel_options(final_iterations=self.max_iterations)

    def minimize(self, problem: Problem) -> Summary:
        return self._solve(problem, Summary)


@dataclass(frozen=True, kw_only=True)
class LevenbergMarquardtMinimizer(DampingOptions, GaussNewtonMinimizer):
    """Least squares with damping in proportion to the diagonal of the normal equations."""


@dataclass(frozen=True, kw_only=True)
class RansacGaussNewtonMinimizer(RansacOptions, Minimizer):
    """Fits hypotheses to samples of the sampled batches and to the always-on ones, and refines the best."""

    _SKELETON: ClassVar[str] = "ransac"
    _HAS_ROLES: ClassVar[bool] = True

    @functools.cached_property
    def _variant(self) -> Variant:
        allows_lanes = self.linearize_always_on and self.sample_size <= MAX_LANE_SAMPLE
        return super()._variant._replace(uses_closed_form=self.start == "closed_form", allows_lanes=allows_lanes)

    @functools.cached_property
    def _request(self) -> Request:
        options = self._make_kernel_options(
            seed=0,
            log_failure=math.log1p(-self.confidence),
            count_inliers=self.scoring == "inlier_count",
            needs_full_rank=self.linear_solver == "cholesky",
        )
        return Request(options, self.gauge_freedom, self.hypotheses_per_round)

    def minimize(self, problem: Problem, seed: int | None = None) -> RansacSummary:
        """Solves the problem, and writes the result to its states if it succeeds. `seed` overrides the option."""
        return self._solve(problem, RansacSummary, int(self.seed if seed is None else seed))


@dataclass(frozen=True, kw_only=True)
class RansacLevenbergMarquardtMinimizer(DampingOptions, RansacGaussNewtonMinimizer):
    """RANSAC in which each hypothesis and the refinement have their own damping."""


class GncResult(NamedTuple):
    """The result of `GncMinimizer.graduate`. `inliers` is the classification at `model`."""

    model: Any
    inliers: Any
    weights: Any
    num_steps: int
    converged: bool


@dataclass(frozen=True, kw_only=True)
class GncMinimizer(GncOptions, Minimizer):
    """Graduated non-convexity: weighted solves of a cost that moves from convex to robust, with no samples."""

    _SKELETON: ClassVar[str] = "gnc"
    _HAS_ROLES: ClassVar[bool] = True

    @functools.cached_property
    def _variant(self) -> Variant:
        return super()._variant._replace(gnc_loss=self.loss)

    def _make_kernel_options(self, **derived: Any) -> Options:
        return super()._make_kernel_options(score_always_on=True)

    def minimize(self, problem: Problem) -> GncSummary:
        summary, layout = self._solve(problem, GncSummary), self._get_layout(problem)
        # GNC can leave a state with few rows, such as a landmark, without inliers. The sparse solver recovers those.
        is_graph = MAX_ROW_PARALLEL_DIMENSION < layout.dimension <= MAX_DIMENSION and any(
            b.is_linked for b in layout.bindings
        )
        return minimize_sparse(self, layout) if is_graph and not summary.success else summary

    def graduate(self, solver: Callable[[Any], tuple[Any, Any]], rows: int, threshold: float) -> GncResult:
        """Runs GNC around `solver(weights)`, which returns its model, and a residual or its norm for each row."""
        threshold_sq, model = Sampled(threshold).get_squared_threshold(1), None

        def compute_errors(weights: Any) -> Any:
            nonlocal model
            model, residuals = solver(weights)
            if np.shape(residuals)[:1] != (rows,):
                raise ValueError(f"solver must return residuals for {rows} rows, got the shape {np.shape(residuals)}")
            return np.square(residuals).reshape(rows, -1).sum(axis=1) / threshold_sq

        result = run_gnc(compute_errors, rows, GNC_LOSSES[self.loss], self.mu_step, self.max_steps)
        return GncResult(model, result.errors <= 1, result.weights, result.step_count, result.has_converged)
