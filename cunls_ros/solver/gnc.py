"""Graduated non-convexity (Yang, Antonante, Tzoumas and Carlone, 2020): its losses, its schedule and its host loop.

An error is a squared residual divided by the squared threshold. The same functions run on arrays and are traced into
the kernels.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cunls_ros import math
from cunls_ros.backend import codegen
from cunls_ros.backend.trace import flatten, symbols

_COST_TOLERANCE = 1e-5


class GncLoss(ABC):
    @abstractmethod
    def compute_initial_mu(self, max_error: Any) -> Any:
        """The mu at which the surrogate cost is convex up to `max_error`."""

    @abstractmethod
    def compute_weight(self, error: Any, mu: Any) -> Any: ...

    @abstractmethod
    def compute_next_mu(self, mu: Any, step: Any) -> Any: ...

    @abstractmethod
    def has_converged(self, mu: Any, cost: Any, previous_cost: Any) -> Any:
        """Takes the weighted costs of the solve with `mu` and of the previous solve."""


class _GemanMcClure(GncLoss):
    def compute_initial_mu(self, max_error: Any) -> Any:
        return math.maximum(2 * max_error, 1.0)

    def compute_weight(self, error: Any, mu: Any) -> Any:
        return (mu / (error + mu)) ** 2

    def compute_next_mu(self, mu: Any, step: Any) -> Any:
        return math.maximum(mu / step, 1.0)

    def has_converged(self, mu: Any, cost: Any, previous_cost: Any) -> Any:
        return mu <= 1


class _TruncatedLeastSquares(GncLoss):
    def compute_initial_mu(self, max_error: Any) -> Any:
        return 1 / math.maximum(2 * max_error - 1, 1e-4)  # errors that small all have weight 1

    def compute_weight(self, error: Any, mu: Any) -> Any:
        return math.clip(math.sqrt(mu * (mu + 1) / math.maximum(error, 1e-20)) - mu, 0.0, 1.0)

    def compute_next_mu(self, mu: Any, step: Any) -> Any:
        return mu * step

    def has_converged(self, mu: Any, cost: Any, previous_cost: Any) -> Any:
        # While mu is small all weights are near zero, so a constant cost does not indicate convergence.
        return (mu >= 1e4) | ((mu >= 1) & (abs(cost - previous_cost) <= _COST_TOLERANCE * previous_cost))


GNC_LOSSES: dict[str, GncLoss] = {"tls": _TruncatedLeastSquares(), "gm": _GemanMcClure()}


class GncProgress(NamedTuple):
    """The state after a weighted solve, in the order in which kernels/solver/gnc_schedule.h passes it."""

    step: Any  # 0 for the first solve, in which every weight is 1
    mu: Any
    cost: Any
    previous_cost: Any
    max_error: Any  # used only at step 0
    mu_step: Any
    max_steps: Any


def advance_schedule(gnc_loss: GncLoss, progress: GncProgress) -> tuple[Any, Any, Any]:
    """Returns the next mu, whether GNC has converged, and whether it stops."""
    initial_mu = gnc_loss.compute_initial_mu(progress.max_error)
    mu = math.where(progress.step > 0, gnc_loss.compute_next_mu(progress.mu, progress.mu_step), initial_mu)
    has_converged = (progress.step > 0) & gnc_loss.has_converged(progress.mu, progress.cost, progress.previous_cost)
    return mu, has_converged, has_converged | (progress.step >= progress.max_steps)


@functools.cache
def generate_gnc_source(gnc_loss: GncLoss) -> str:
    """Generates `struct GncLoss` for a kernel."""
    weight = gnc_loss.compute_weight(*symbols("error", 1), *symbols("mu", 1))
    schedule = advance_schedule(gnc_loss, GncProgress(*symbols("progress", len(GncProgress._fields))))
    return (
        "struct GncLoss {\n"
        + codegen.generate_function("compute_weight", ["error", "mu"], {"out": flatten(weight)})
        + codegen.generate_function("advance_schedule", ["progress"], {"out": flatten(schedule)})
        + "};\n"
    )


class GncRun(NamedTuple):
    weights: Any  # of the last solve
    errors: Any  # after the last solve
    step_count: int
    has_converged: bool


def run_gnc(
    solve: Callable[[Any], Any], rows: int, gnc_loss: GncLoss, mu_step: float, max_steps: int, max_error: float = np.inf
) -> GncRun:
    """Alternates the weight update with `solve(weights)`, which fits its model and returns each row's error.

    The initial cost is convex up to the largest error, or up to `max_error` if that is lower.
    """
    weights, mu, cost, step = np.ones(rows), 0.0, 0.0, 0
    while True:
        errors = np.asarray(solve(weights), np.float64)
        is_finite = np.isfinite(errors)
        finite_errors = np.where(is_finite, errors, 0.0)
        previous_cost, cost = cost, float(weights @ finite_errors)
        convex_error = min(finite_errors.max(initial=0.0), max_error)
        progress = GncProgress(step, mu, cost, previous_cost, convex_error, mu_step, max_steps)
        mu, has_converged, should_stop = advance_schedule(gnc_loss, progress)
        if should_stop:
            return GncRun(weights, errors, step, bool(has_converged))
        step += 1
        weights = gnc_loss.compute_weight(finite_errors, mu) * is_finite
