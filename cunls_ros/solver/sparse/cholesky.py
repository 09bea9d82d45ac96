"""Sparse LDL' by QDLDL, which orders a pattern once with SuiteSparse's AMD."""

from typing import Any

import numpy as np

from cunls_ros.solver.sparse.pattern import MAX_FACTOR_ENTRIES, BlockPattern

RIDGE = 1e-14  # relative to the diagonal; keeps the pivots of null directions above their rounding errors


class Cholesky:
    """The factorization of one sparsity pattern. `values` may be refilled and factored repeatedly."""

    def __init__(self, pattern: BlockPattern) -> None:
        from scipy.sparse import csc_matrix

        if pattern.fill > MAX_FACTOR_ENTRIES:
            raise ValueError(
                f"the problem is too densely coupled: its Cholesky factor would have over {pattern.fill:.1e} "
                f"entries, and the limit is {MAX_FACTOR_ENTRIES:.0e}"
            )
        self.fill, self.work = pattern.fill, pattern.work
        self.starts, self.entries = pattern.expand_blocks()
        self._matrix = csc_matrix((np.zeros(len(self.entries)), self.entries, self.starts))
        self.values = self._matrix.data
        self._solver: Any = None

    def factor(self, damping: float = 0.0) -> bool:
        """Factors `values` with the diagonal scaled by 1 + `damping`. Returns False if that fails."""
        on_diagonal = self.starts[1:] - 1
        undamped = self.values[on_diagonal]
        self.diagonal = np.where(undamped > 0, undamped, 1.0)
        for ridge in (RIDGE, 1e2 * RIDGE, 1e5 * RIDGE):
            self.values[on_diagonal] = undamped + (damping + ridge) * self.diagonal
            if self._update_factors():
                return True
        return False

    def _update_factors(self) -> bool:
        """Returns whether all pivots are positive."""
        import qdldl

        if self._solver is not None:
            self._solver.update(self._matrix, upper=True)
        else:
            try:
                self._solver = qdldl.Solver(self._matrix, upper=True)
            except RuntimeError:  # a zero pivot
                return False
        return bool((self._solver.factors()[1] > 0).all())

    def get_factors(self) -> dict[str, Any]:
        """L in compressed columns, 1 / D and the inverse permutation, as `Task.RESIDUAL_COVARIANCE` takes them."""
        lower, pivots, order = self._solver.factors()
        indices = {"starts": lower.indptr, "entries": lower.indices, "positions": np.argsort(order)}
        indices = {name: array.astype(np.int64) for name, array in indices.items()}
        return indices | {"lower": lower.data, "inverse_pivots": 1 / pivots}

    def solve(self, right_side: Any) -> Any:
        return self._solver.solve(right_side)
