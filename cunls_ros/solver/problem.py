"""A factor graph, built once and solved many times."""

import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from cunls_ros.factors.base import Batch, GenericBatch
from cunls_ros.solver.losses import Loss
from cunls_ros.solver.roles import AlwaysOn, Sampled
from cunls_ros.solver.term import Term


class Problem:
    """Batches of factors on states. One thread at a time may use it.

    `dtype` is the precision of per-row work. With `copies`, it holds that many independent problems for one launch.
    Each has its own value of every `States`, and an equal, consecutive part of every batch's rows.
    """

    def __init__(self, dtype: npt.DTypeLike = np.float32, copies: int | None = None) -> None:
        self.dtype = np.dtype(dtype)
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {self.dtype}")
        if copies is not None and operator.index(copies) < 1:
            raise ValueError(f"copies must be at least 1, got {copies}")
        self.copies = copies
        self.terms: list[Term] = []
        self.prepared: dict[Any, Any] = {}  # the minimizers' layouts and buffers, reused between solves

    def add(
        self,
        batch: Batch | GenericBatch,
        *states: Any,
        role: AlwaysOn | Sampled = AlwaysOn(),  # noqa: B008 (immutable)
        loss: Loss | None = None,
        sigma: Any = None,
        sqrt_information: Any = None,
        jacobian: str | None = None,
    ) -> Term:
        """Adds a batch on one `States`, or `states[indices]`, for each state of its factor."""
        term = Term(batch, states, role, loss, jacobian, sigma=sigma, sqrt_information=sqrt_information)
        self.terms.append(term)
        return term
