"""Least squares and graduated non-convexity for more unknowns than one kernel can hold."""

from cunls_ros.solver.sparse.minimize import minimize_sparse

__all__ = ["minimize_sparse"]
