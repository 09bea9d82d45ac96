"""Finds repeated rows, and states without redundant inliers."""

from typing import Any

import numpy as np

from cunls_ros.solver.sparse.system import System


def find_distinct_rows(system: System, mask: Any) -> Any:
    """The rows of `mask`, without the repetitions of a sampled row: same states, residual and Jacobian."""
    is_distinct, groups = mask.copy(), dict[Any, list[Any]]()
    for batch in system.batches:
        if batch.span.start < system.sampled_count:
            groups.setdefault((batch.tangent_offsets.shape[1], batch.columns.shape[1:]), []).append(batch)
    for batches in groups.values():
        rows = np.concatenate([np.arange(batch.span.start, batch.span.stop) for batch in batches])
        table = np.concatenate(
            [np.c_[batch.tangent_offsets, batch.columns.reshape(len(batch.columns), -1)] for batch in batches]
        )
        rows, table = rows[mask[rows]], table[mask[rows]]
        keys = table.view(f"V{table.itemsize * table.shape[1]}").ravel()
        is_distinct[rows] = False
        is_distinct[rows[np.unique(keys, return_index=True)[1]]] = True
    return is_distinct


def find_unconfirmed_states(system: System, is_inlier: Any, distinct_residuals: Any) -> Any:
    """A mask of the states that have outliers, no always-on row, and no more inlier residuals than unknowns.

    Such a state would fit one of its outliers equally well. `distinct_residuals` is each distinct inlier's count.
    """
    is_sampled = np.arange(len(is_inlier)) < system.sampled_count
    has_outliers = system.sum_by_state(~is_inlier & ~np.isnan(system.squares)) > 0
    has_redundancy = system.sum_by_state(distinct_residuals) > system.sizes
    return has_outliers & ~has_redundancy & (system.sum_by_state(~is_sampled) == 0)
