"""The homography of four point pairs, without branches, so that each SIMD lane can solve one sample."""

from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.geometry.manifold import Array
from cunls_ros.geometry.matrices import compute_adjugate
from cunls_ros.geometry.poses import make_homogeneous
from cunls_ros.geometry.projective import SL3


def solve_homography(source: Array, target: Array) -> Array:
    """The homography of four pairs of 2-D points; NaN if it maps some of them across the horizon."""

    def compute_basis(corners: Array) -> tuple[Array, Array, Any]:
        # About one corner and at unit size, so that products of pixels stay within float32.
        size = abs(corners[:3] - corners[3]).sum()
        first_three = np.vstack([((corners[:3] - corners[3]) / size).T, np.ones(3)])
        return first_three * compute_adjugate(first_three)[:, 2], corners[3], size

    (a, a_origin, a_size), (b, b_origin, b_size) = compute_basis(source), compute_basis(target)
    from_source = make_homogeneous(np.eye(2) / a_size, -a_origin / a_size)
    to_target = make_homogeneous(np.eye(2) * b_size, b_origin)
    local, sides = b @ compute_adjugate(a), a[2] * b[2] * a[2].sum() * b[2].sum()
    is_in_view = (sides[0] > 0) & (sides[1] > 0) & (sides[2] > 0)  # rejects three in four outlier samples
    return SL3.normalize(to_target @ (local / math.where(is_in_view, local[2, 2], math.nan)) @ from_source)
