"""One-call alignment of a 3-D shape with its image under weak perspective, without a guess."""

from typing import Any

import numpy as np

from cunls_ros.factors.shape import WeakPerspective, WeakPerspectiveView
from cunls_ros.solver.global_gnc import get_gnc_minimizer
from cunls_ros.solver.pose import Found
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.problem_cache import get_cached_problem
from cunls_ros.solver.roles import Sampled
from cunls_ros.solver.states import States
from cunls_ros.solver.term import Term


class FoundShape(Found):
    """pixels = scale * rotation[:2] @ point + shift. `pose` is the 2x4 matrix [scale * rotation[:2], shift].

    The covariance is of the rotation (on the right), the shift and the logarithm of the scale.
    """

    @property
    def scale(self) -> float:
        return float(WeakPerspectiveView.get_scale(self.pose))

    @property
    def rotation(self) -> Any:
        rows = self.pose[:, :3] / self.scale
        return np.vstack([rows, np.cross(*rows)])

    @property
    def shift(self) -> Any:
        return self.pose[:, 3]


def create_shape_problem(dtype: Any = np.float64) -> tuple[Problem, States, Term]:
    """Creates a view with an empty batch of matches."""
    problem, view = Problem(dtype), States(WeakPerspectiveView, np.eye(2, 4))
    return problem, view, problem.add(WeakPerspective(np.zeros((0, 3)), np.zeros((0, 2))), view, role=Sampled(1.0))


def align_shape(
    points: Any,
    pixels: Any,
    threshold: float,
    method: str = "gnc-tls",
    *,
    device: str = "auto",
    seed: int = 0,
    dtype: Any = np.float64,
    **options: Any,
) -> FoundShape:
    """Estimates the scale, rotation and shift that map a shape's (n, 3) points to (n, 2) pixels, with outliers.

    `threshold` is in pixels. Other keywords are as in `register_points`.
    """
    minimizer = get_gnc_minimizer(method, device, **options)
    problem, view, term = get_cached_problem(create_shape_problem, dtype)
    term.update(points, pixels)
    term.role, view.array = Sampled(threshold), np.eye(2, 4)
    summary = minimizer.minimize(problem, seed)
    return FoundShape(summary, view.array, summary.inlier_mask(term))
