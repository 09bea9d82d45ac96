"""A batch in a problem, with its states, role, whitening and loss."""

from typing import Any

import numpy as np

from cunls_ros.backend.arrays import as_floats, is_on_device
from cunls_ros.factors.base import Batch, GenericBatch, Shape
from cunls_ros.solver.jacobians import METHODS
from cunls_ros.solver.losses import Loss
from cunls_ros.solver.roles import AlwaysOn, Sampled
from cunls_ros.solver.states import Selection, States
from cunls_ros.solver.tracing import trace_factor


def _as_selection(states: Any) -> Selection:
    if isinstance(states, States):
        return Selection(states)
    if not isinstance(states, Selection):
        raise ValueError(f"a factor's states must be cr.States or states[indices], got {type(states).__name__}")
    return states


class Term:
    """The handle that `Problem.add` returns, for updating a batch and for querying its inlier mask."""

    def __init__(
        self,
        batch: Batch | GenericBatch,
        states: tuple[Any, ...],
        role: AlwaysOn | Sampled,
        loss: Loss | None,
        jacobian: str | None,
        **whitening: Any,
    ) -> None:
        if not isinstance(batch, Batch | GenericBatch):
            raise ValueError(
                "batch must be a factor called on its data, such as cr.factors.PnP(points, observations), "
                f"got {type(batch).__name__}"
            )
        if not states:
            raise ValueError("add requires the factor's states after the batch")
        if loss is not None and not isinstance(loss, Loss):
            raise ValueError(f"loss must be a loss such as cr.Huber(1.0), got {loss!r}")
        if jacobian not in (None, *METHODS):
            raise ValueError(f"jacobian must be one of {', '.join(METHODS)}, got {jacobian!r}")
        self.source, self.loss, self.jacobian = batch, loss, jacobian
        self.batch = (
            batch.specialize(_as_selection(states[0]).states.manifold) if isinstance(batch, GenericBatch) else batch
        )
        self.factor = self.batch.factor
        self.trace = trace_factor(self.factor, tuple(self.batch.shapes))
        self.residual_count = len(self.trace.outputs)
        self.revision = 0  # incremented by changes that need a new layout
        self.selections = self._validate_states(states)
        self.whitening: tuple[bool, Shape] | None = None  # whether it is shared, and the shape of one row's
        self.weights: list[Any] = []
        self._set_whitening(*self._parse_whitening(**whitening))
        self._role: AlwaysOn | Sampled = AlwaysOn()
        self.role = role

    @property
    def role(self) -> AlwaysOn | Sampled:
        return self._role

    @role.setter
    def role(self, role: AlwaysOn | Sampled) -> None:
        if not isinstance(role, AlwaysOn | Sampled):
            raise ValueError(f"role must be cr.Sampled(threshold) or cr.AlwaysOn(), got {role!r}")
        self.threshold_sq = role.get_squared_threshold(self.residual_count) if isinstance(role, Sampled) else np.inf
        self.revision += type(role) is not type(self._role)
        self._role, self.quality = role, getattr(role, "quality", None)

    @property
    def has_known_noise(self) -> bool:
        """Whether the residual is in standard deviations."""
        return bool(self.whitening or self.factor.whitened or getattr(self._role, "quantile", None))

    def update(self, *arrays: Any, states: Any = None, sigma: Any = None, sqrt_information: Any = None) -> None:
        """Replaces any of the data, the rows' states and their noise. The row count may change."""
        if states is None and sigma is None and sqrt_information is None:
            self.batch.update(*arrays)
            return
        selections = (
            None if states is None else self._validate_states(states if isinstance(states, tuple | list) else [states])
        )
        previous_arrays = self.batch.arrays
        self.batch.update(*arrays)
        try:
            whitening = self._parse_whitening(sigma, sqrt_information, selections)
        except ValueError:
            self.batch.update(*previous_arrays)
            raise
        self._set_whitening(*whitening)
        if selections:
            self.selections, self.revision = selections, self.revision + 1

    def _validate_states(self, states: Any) -> list[Selection]:
        selections, expected = [_as_selection(each) for each in states], list(self.factor.manifolds)
        if (actual := [selection.states.manifold for selection in selections]) != expected:
            raise ValueError(f"{self.factor.name} takes states on {expected}, got {actual}")
        return selections

    def _set_whitening(self, form: tuple[bool, Shape] | None, array: Any) -> None:
        if form:
            self.revision += form != self.whitening
            self.whitening, self.weights = form, [array]

    def _parse_whitening(self, sigma: Any, sqrt_information: Any, selections: Any = None) -> tuple[Any, Any]:
        m = self.residual_count
        if sqrt_information is not None:
            if sigma is not None:
                raise ValueError("sigma and sqrt_information are mutually exclusive")
            array = as_floats(sqrt_information, "sqrt_information")
            if array.shape[-2:] != (m, m) or array.ndim > 3:
                raise ValueError(f"sqrt_information must be ({m}, {m}) or (rows, {m}, {m}), got {array.shape}")
            return (array.ndim == 2, (m, m)), array
        if sigma is None:
            return None, None
        array = as_floats(sigma, "sigma")
        if not is_on_device(array) and (array <= 0).any():
            raise ValueError(f"sigma must be positive, got {np.nanmin(array)}")
        if array.shape == (m,) and m > 1:
            if self.whitening:  # an update keeps the interpretation of the first call
                return ((False, ()) if self.whitening == (False, ()) else (True, (m,))), array
            if self._get_row_count(selections or self.selections) == m:
                raise ValueError(
                    f"sigma is ambiguous for {m} rows of {m} residuals: use ({m}, 1) by row or (1, {m}) by residual"
                )
            return (True, (m,)), array
        if array.ndim > 2 or array.shape[1:] not in ((), (1,), (m,)):
            raise ValueError(f"sigma must be a number, ({m},), (rows,) or (rows, {m}), got {array.shape}")
        shape = (m,) if m > 1 and array.shape[1:] == (m,) else ()
        was_by_row = self.whitening == (False, shape)
        return (not array.ndim or (len(array) == 1 and not was_by_row), shape), array

    def _get_row_count(self, selections: list[Selection]) -> int | None:
        lengths = [len(each.states) if each.index is None else np.size(each.index) for each in selections]
        return max(lengths) if self.batch.rows is None else self.batch.rows
