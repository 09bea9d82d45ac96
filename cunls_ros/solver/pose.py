"""One-call pose estimation, on cached problems."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cunls_ros.backend.arrays import as_floats, to_host
from cunls_ros.factors import PnP
from cunls_ros.factors.projection import undistort_pixels
from cunls_ros.factors.two_view import RelativePose
from cunls_ros.geometry import SE3, UnitSE3
from cunls_ros.solver.minimizers import RansacGaussNewtonMinimizer
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.problem_cache import get_cached_problem
from cunls_ros.solver.roles import Sampled
from cunls_ros.solver.states import States
from cunls_ros.solver.summary import RobustSummary

# The manifold, the default pose and the shapes of the empty arrays, for factors other than PointToPoint.
_SIGNATURES: dict[Any, Any] = {
    PnP: (SE3, np.eye(4), ((0, 3), (0, 2), (4,))),
    RelativePose: (UnitSE3, np.eye(4) + np.eye(4, k=3), ((0, 2), (0, 2), (2, 4), (1,))),
}
_NORMALIZED_INTRINSICS = np.array([[1.0, 1.0, 0.0, 0.0]] * 2)
_PARALLAX_TOLERANCE = 1.5  # in thresholds; a parallax has the noise of both images


class Found:
    """A pose with its inliers. After a failure the pose is the guess (or the identity), and nothing is an inlier."""

    def __init__(self, summary: RobustSummary, pose: Any, inliers: Any) -> None:
        self.summary, self.success, self.pose, self.inliers = summary, summary.success, pose, inliers

    @property
    def covariance(self) -> Any:
        """In the tangent of the pose's manifold, rotation first."""
        return self.summary.covariance

    def __repr__(self) -> str:
        return f"Found(pose=\n{self.pose},\n{self.summary})"


@functools.lru_cache(64)
def get_ransac_minimizer(device: str, **options: Any) -> RansacGaussNewtonMinimizer:
    return RansacGaussNewtonMinimizer(device=device, start="closed_form", **options)


def _validate_guess(initial: Any) -> Any:
    guess = np.array(to_host(initial, "initial"), np.float64)
    if guess.shape == SE3.shape:  # the usual case, without NumPy's overhead
        (a, b, c, x), (d, e, f, y), (g, h, i, z), last = guess.tolist()
        determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        squares = math.hypot(a, b, c, d, e, f, g, h, i) ** 2
        if last == [0, 0, 0, 1] and abs(determinant - 1) + abs(squares - 3) < 1e-5 and math.isfinite(x + y + z):
            return guess
    return States(SE3, guess).array


def _create_empty_problem(make_batch: Callable[..., Any], arrays: int, copies: int | None, dtype: Any) -> Any:
    manifold, default, shapes = _SIGNATURES.get(make_batch, (SE3, np.eye(4), ((0, 3), (0, 3))))
    identity = np.tile(default, (copies, 1, 1)) if copies else default
    problem, pose = Problem(dtype, copies), States(manifold, identity)
    return problem, pose, problem.add(make_batch(*map(np.ones, shapes[:arrays])), pose, role=Sampled(1.0)), identity


def update_cached_problem(
    make_batch: Callable[..., Any], data: list[Any], threshold: float, initial: Any, quality: Any, dtype: Any
) -> Any:
    """Fills the cached problem for this factor with new data. Returns the problem, its pose and its term."""
    first, second = data[:2]
    copies = len(first) if first.ndim == 3 else None
    if copies is not None:
        if second.shape[:2] != first.shape[:2]:
            raise ValueError(f"shapes disagree: {first.shape} and {second.shape}")
        data[:2] = first.reshape(-1, first.shape[2]), second.reshape(-1, *second.shape[2:])
    problem, pose, term, identity = get_cached_problem(_create_empty_problem, make_batch, len(data), copies, dtype)
    term.batch.update(*data)
    if quality is not None or term.quality is not None or threshold != term.role.threshold:
        term.role = Sampled(threshold, quality=quality)
    if initial is None:
        pose.array = identity.copy()
    else:
        guess = _validate_guess(initial)
        if guess.shape not in (identity.shape, SE3.shape):
            raise ValueError(f"initial must have the shape {identity.shape}, got {guess.shape}")
        pose.array = guess if guess.shape == identity.shape else guess + 0 * identity
    return problem, pose, term


def estimate_pose(
    points: Any,
    observations: Any,
    threshold: float,
    initial: Any = None,
    *,
    camera: Any = None,
    quality: Any = None,
    device: str = "auto",
    seed: int = 0,
    dtype: Any = np.float32,
    **options: Any,
) -> Found:
    """Estimates camera_T_world from (n, 3) world points and their (n, 2) observations, of which most may be outliers.

    Observations and threshold are in normalized image coordinates, or in pixels given `camera`, a `Camera` or a 3x3
    matrix. A guess is not needed; `initial` competes with the P3P hypotheses. Arrays with one more leading axis hold
    many problems (pad with NaN). Other keywords are `RansacGaussNewtonMinimizer`'s.
    """
    data = [as_floats(points, "points"), as_floats(observations, "observations")]
    if camera is not None:
        data[1:] = undistort_pixels(data[1], camera)
    problem, pose, term = update_cached_problem(PnP, data, threshold, initial, quality, dtype)
    summary = get_ransac_minimizer(device, **options).minimize(problem, seed)
    return Found(summary, pose.array, summary.inlier_mask(term))


def estimate_relative_pose(
    first: Any,
    second: Any,
    threshold: float,
    camera: Any = None,
    *,
    quality: Any = None,
    device: str = "auto",
    seed: int = 0,
    dtype: Any = np.float32,
    **options: Any,
) -> Found:
    """Estimates second_T_first, with a translation of length 1, from (n, 2) matches between two images.

    The threshold is on Sampson's distance. `camera` may also be a pair, one for each image. The covariance is 5x5, on
    `UnitSE3`. A pure rotation is `degenerate`. The rest is as `estimate_pose`.
    """
    images, intrinsics = [as_floats(first, "first"), as_floats(second, "second")], _NORMALIZED_INTRINSICS
    if camera is not None:
        cameras = camera if isinstance(camera, tuple | list) and len(camera) == 2 else (camera, camera)
        (images[0], first_intrinsics), (images[1], second_intrinsics) = map(undistort_pixels, images, cameras)
        intrinsics = np.array([first_intrinsics, second_intrinsics])
    tolerance = np.array([_PARALLAX_TOLERANCE * threshold / min(intrinsics[0, 0], intrinsics[1, 0])])
    problem, pose, term = update_cached_problem(
        RelativePose, [*images, intrinsics, tolerance], threshold, None, quality, dtype
    )
    summary = get_ransac_minimizer(device, **options).minimize(problem, seed)
    return Found(summary, pose.array, summary.inlier_mask(term))
