"""Certificates that a registration is the global least-squares optimum of its matches. They need Clarabel.

With the translation eliminated, the cost is a quartic in a quaternion: a unit one for a pose, and one of squared norm
`scale` for a view. If the quartic minus a constant is a sum of squares, that constant is a lower bound on the cost.
The largest such constant is the solution of a semidefinite program.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.backend.arrays import to_host
from cunls_ros.geometry import Array
from cunls_ros.geometry.linearize import symmetrize
from cunls_ros.solver import registration_forms as forms
from cunls_ros.solver.registration import get_mesh_arrays

_RELATIVE_GAP, _SOLVER_PRECISION = 1e-3, 1e-8
_PAIRS = list(itertools.combinations_with_replacement(range(4), 2))
_SQUARED_NORM = np.array([float(i == j) for i, j in _PAIRS])


class Certificate(NamedTuple):
    """Costs are sums of squared distances over the inliers."""

    is_optimal: bool  # within 0.1% of the global minimum; False also if the relaxation is not tight
    cost: float  # of the given pose
    lower_bound: float  # on the cost of every pose
    optimum: Array  # the relaxation's solution, in the format of the given pose


def _compute_rotation_map() -> Array:
    """(9, 10): |q|^2 times the rotation of q, flattened, is linear in the products of two of q's entries."""

    def compute_scaled_rotation(q: Array) -> Array:
        return forms.quaternion_to_matrix(q).ravel() * (q @ q)

    e = np.eye(4)
    return np.array(
        [
            compute_scaled_rotation(e[i])
            if i == j
            else compute_scaled_rotation(e[i] + e[j]) - compute_scaled_rotation(e[i]) - compute_scaled_rotation(e[j])
            for i, j in _PAIRS
        ]
    ).T


def _find_null_gram_matrices(monomials: list[tuple[int, ...]]) -> list[Array]:
    """The Gram matrices of the zero polynomial: differences of two factorizations of one monomial."""
    e, factorizations = np.eye(len(monomials)), defaultdict(list)
    for i, j in itertools.combinations_with_replacement(range(len(monomials)), 2):
        factorizations[tuple(sorted(monomials[i] + monomials[j]))].append(np.outer(e[i], e[j]) + np.outer(e[j], e[i]))
    return [other - first for first, *others in factorizations.values() for other in others]


def _solve_sum_of_squares(gram: Array, one: Array, monomials: list[tuple[int, ...]]) -> tuple[float, float, Array]:
    """The largest lower bound on m' gram m subject to one' m = 1, its infeasibility per |m|^2, and the optimal m."""
    try:
        import clarabel
    except ImportError:
        raise RuntimeError("certificates need Clarabel: pip install '.[certify]'") from None
    from scipy.sparse import csc_matrix

    matrices = np.array([np.outer(one, one), *_find_null_gram_matrices(monomials)])
    rows, columns = np.tril_indices(len(gram))  # Clarabel packs the upper triangle by columns
    packing, count = np.where(rows == columns, 1, np.sqrt(2)), len(matrices)
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel, settings.tol_feas = False, 1e-11, 1e-11, 1e-11
    constraints = csc_matrix((matrices[:, rows, columns] * packing).T), gram[rows, columns] * packing
    cones = [clarabel.PSDTriangleConeT(len(gram))]
    solved = clarabel.DefaultSolver(
        csc_matrix((count, count)), -np.eye(count)[0], *constraints, cones, settings
    ).solve()
    products = np.zeros_like(gram)
    products[rows, columns] = solved.z / packing
    min_eigenvalue = np.linalg.eigvalsh(gram - np.tensordot(solved.x, matrices, 1))[0]
    return solved.x[0], max(-min_eigenvalue, 0.0), symmetrize(products) @ one


def _solve_relaxation(form: Array) -> tuple[float, Array]:
    """A lower bound on a form, and the rotation that the relaxation found."""
    size, rotation = np.trace(form), _compute_rotation_map()
    monomials: list[tuple[int, ...]] = list(_PAIRS)
    if len(form) == 10:
        lift, max_norm_sq = np.vstack([rotation, _SQUARED_NORM]), 1.0
    else:
        monomials += [(0,), (1,), (2,), (3,), ()]
        lift = np.vstack([np.pad(rotation[:6], ((0, 0), (0, 5))), np.eye(15)[-1]])
        # The optimal view's variance is at most that of the pixels, which bounds its scale, and so |m|^2.
        scale = np.sqrt(form[-1, -1] / max(np.linalg.eigvalsh(form[:3, :3])[:2].sum(), 1e-30))
        max_norm_sq = 1 + scale + scale**2
    bound, infeasibility, optimal = _solve_sum_of_squares(lift.T @ form @ lift / size, lift[-1], monomials)
    outer = np.zeros((4, 4))
    outer[np.triu_indices(4)] = optimal[: len(_PAIRS)]
    return float((bound - infeasibility * max_norm_sq) * size), forms.quaternion_to_matrix(
        np.linalg.eigh(outer, "U")[1][:, -1]
    )


def _certify(model: Array, source: Array, target: Array, metrics: Array) -> Certificate:
    """For the cost e' metric e of each row's e = model @ (source, 1) - target."""
    rows = len(model)
    if not all(np.isfinite(array).all() for array in (model, source, target, metrics)):
        raise ValueError("pose and the inlier matches must be finite: pass the result's mask as `inliers`")
    if len(source) < 3 or not (np.ptp(source, axis=0).any() and np.ptp(target, axis=0).any()):
        raise ValueError(f"a certificate needs at least 3 inliers that do not coincide, got {len(source)}")
    errors = source @ model[:, :3].T + model[:, 3] - target
    cost = float(np.einsum("ni,nij,nj", errors, metrics, errors))

    # Center and scale the points for the solver's precision. Only a view's scale can absorb two different sizes.
    centers = source.mean(axis=0), target.mean(axis=0)
    source, target = source - centers[0], target - centers[1]
    source_size = source.std()
    target_size = source_size if rows == 3 else target.std()
    lifted = np.column_stack([source / source_size, np.ones(len(source))])
    affine = np.dstack([np.kron(np.eye(rows), lifted[:, None]), -target / target_size])
    form, translation_map = forms.eliminate_translation(np.tensordot(affine, metrics @ affine, ((0, 1), (0, 1))), 1e-15)
    bound, rotation = _solve_relaxation(form)
    bound, local = float(max(bound, 0.0) * target_size**2), forms.compute_linear_part(form, rotation)
    linear = local * target_size / source_size
    translation = translation_map @ forms.append_one(local) * target_size + centers[1] - linear @ centers[0]
    tolerance = _RELATIVE_GAP * cost + _SOLVER_PRECISION * np.trace(form) * target_size**2
    return Certificate(bool(cost - bound <= tolerance), cost, bound, np.column_stack([linear, translation]))


def _select_inliers(arrays: Sequence[Any], widths: Sequence[int], mask: Any) -> list[Array]:
    result = [to_host(array, "the matches").astype(np.float64) for array in arrays]
    is_inlier = np.ones(result[0].shape[:1], bool) if mask is None else to_host(mask, "inliers") != 0
    if (shapes := [array.shape for array in result]) != (
        expected := [(*is_inlier.shape, w) for w in widths[: len(result)]]
    ):
        raise ValueError(f"shapes disagree: the matches must have the shapes {expected}, got {shapes}")
    return [array[is_inlier] for array in result]


def _validate_pose(pose: Any, shape: tuple[int, int]) -> Array:
    pose = to_host(pose, "pose").astype(np.float64)
    if pose.shape != shape:
        raise ValueError(f"pose must have the shape {shape}, got {pose.shape}")
    linear = pose[:3, :3]
    squared_scale = 1 if shape == (4, 4) else (linear**2).sum() / 2
    is_mirror = shape == (4, 4) and np.linalg.det(linear) < 0
    if is_mirror or np.abs(linear @ linear.T - squared_scale * np.eye(len(linear))).max() > 1e-5 * squared_scale:
        raise ValueError("the pose's rotation is not orthonormal, or is a reflection")
    return pose[:3]


def certify_registration(
    pose: Any,
    points: Sequence[Any] | None = None,
    lines: Sequence[Any] | None = None,
    planes: Sequence[Any] | None = None,
    *,
    inliers: Any = None,
) -> Certificate:
    """Checks whether target_T_source is the global optimum for its inliers, which are given as in `register_mesh`.

    `inliers` is what `register_mesh` or `register_points` returned; without it, all matches count.
    """
    masks = inliers if isinstance(inliers, tuple) else (inliers, None, None)
    points, lines, planes = map(_select_inliers, get_mesh_arrays(points, lines, planes), [(3, 3, 3)] * 3, masks)
    with np.errstate(invalid="ignore"):
        projections = [a[:, None] * a[:, :, None] / (a * a).sum(axis=1)[:, None, None] for a in (lines[2], planes[2])]
    metrics = np.concatenate([np.tile(np.eye(3), (len(points[0]), 1, 1)), np.eye(3) - projections[0], projections[1]])
    source, target = (np.concatenate([points[k], lines[k], planes[k]]) for k in (0, 1))
    result = _certify(_validate_pose(pose, (4, 4)), source, target, metrics)
    return result._replace(optimum=np.vstack([result.optimum, np.eye(4)[3]]))


def certify_shape(pose: Any, points: Any, pixels: Any, *, inliers: Any = None) -> Certificate:
    """Checks whether a 2x4 view from `align_shape` is the global optimum for its inliers."""
    points, pixels = _select_inliers((points, pixels), (3, 2), inliers)
    return _certify(_validate_pose(pose, (2, 4)), points, pixels, np.tile(np.eye(2), (len(points), 1, 1)))
