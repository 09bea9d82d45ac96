"""One-call registration of point clouds and meshes, without a guess."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.backend.arrays import as_floats
from cunls_ros.factors import PointToLine, PointToPlane, PointToPoint
from cunls_ros.factors.base import GenericBatch
from cunls_ros.geometry import SE3
from cunls_ros.solver.global_gnc import get_gnc_minimizer
from cunls_ros.solver.pose import Found, get_ransac_minimizer, update_cached_problem
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.problem_cache import get_cached_problem
from cunls_ros.solver.roles import Sampled
from cunls_ros.solver.states import States
from cunls_ros.solver.term import Term

_NO_ROWS = np.zeros((0, 3))
_FACTORS: tuple[Callable[..., GenericBatch], ...] = PointToPoint, PointToLine, PointToPlane
_ARRAYS = {
    "points": ("source", "target"),
    "lines": ("source", "target", "directions"),
    "planes": ("source", "target", "normals"),
}


class MeshInliers(NamedTuple):
    """A mask for each type of match, empty where none was given."""

    points: Any
    lines: Any
    planes: Any


def register_points(
    source: Any,
    target: Any,
    threshold: float,
    method: str = "ransac",
    *,
    initial: Any = None,
    quality: Any = None,
    device: str = "auto",
    seed: int = 0,
    dtype: Any = np.float32,
    **options: Any,
) -> Found:
    """Estimates target_T_source from matched (n, 3) points, of which most may be outliers.

    `method` is "ransac", "gnc-tls" or "gnc-gm". The last two take the keywords `mu_step`, `max_steps`, `max_attempts`
    and `final_iterations`. The rest is as `estimate_pose`.
    """
    minimizer = (
        get_ransac_minimizer(device, **options) if method == "ransac" else get_gnc_minimizer(method, device, **options)
    )
    data = [as_floats(source, "source"), as_floats(target, "target")]
    problem, pose, term = update_cached_problem(PointToPoint, data, threshold, initial, quality, dtype)
    summary = minimizer.minimize(problem, seed)
    return Found(summary, pose.array, summary.inlier_mask(term))


def get_mesh_arrays(*groups: Sequence[Any] | None) -> list[Sequence[Any]]:
    """The arrays of the points, the lines and the planes, with no rows for those that are None."""
    for group, (name, names) in zip(groups, _ARRAYS.items(), strict=True):
        if group is not None and (not isinstance(group, tuple | list) or len(group) != len(names)):
            raise ValueError(f"{name} must be a tuple of (n, 3) arrays: ({', '.join(names)})")
    return [group or [_NO_ROWS] * len(names) for group, names in zip(groups, _ARRAYS.values(), strict=True)]


def create_mesh_problem(dtype: Any = np.float32) -> tuple[Problem, States, list[Term]]:
    """Creates a pose with empty batches of points, lines and planes, so that one kernel serves any mix of them."""
    problem, pose = Problem(dtype), States(SE3, np.eye(4))
    factor_arrays = zip(_FACTORS, get_mesh_arrays(None, None, None), strict=True)
    return (
        problem,
        pose,
        [problem.add(make_batch(*arrays), pose, role=Sampled(1.0)) for make_batch, arrays in factor_arrays],
    )


def register_mesh(
    points: Sequence[Any] | None = None,
    lines: Sequence[Any] | None = None,
    planes: Sequence[Any] | None = None,
    *,
    threshold: float,
    method: str = "gnc-tls",
    device: str = "auto",
    seed: int = 0,
    dtype: Any = np.float32,
    **options: Any,
) -> Found:
    """Estimates target_T_source from source points matched to a target's vertices, edges and faces, with no guess.

    `points` is (source, target), `lines` is (source, target, directions) and `planes` is (source, target, normals),
    all (n, 3), where `target` is any point of the line or plane. `threshold` is a distance. The result's `inliers` is
    a `MeshInliers`. Other keywords are as in `register_points`.
    """
    minimizer, role = get_gnc_minimizer(method, device, **options), Sampled(threshold)
    problem, pose, terms = get_cached_problem(create_mesh_problem, dtype)
    for term, arrays in zip(terms, get_mesh_arrays(points, lines, planes), strict=True):
        term.update(*arrays)
        term.role = role
    pose.array = np.eye(4)
    summary = minimizer.minimize(problem, seed)
    return Found(summary, pose.array, MeshInliers(*map(summary.inlier_mask, terms)))
