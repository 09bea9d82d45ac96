"""The unknowns of a problem."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cunls_ros.backend.arrays import as_floats, is_on_device, to_host
from cunls_ros.geometry import Manifold


class States:
    """One value or a batch of values on a manifold. `constant` fixes all (True), or some by index or mask."""

    def __init__(self, manifold: Manifold, values: Any, constant: Any = False) -> None:
        if not isinstance(manifold, Manifold):
            raise ValueError(f"manifold must be a manifold such as cr.SE3 or cr.Vector(3), got {manifold!r}")
        self.manifold = manifold
        self.revision = 0  # incremented by changes that need a new layout
        self._count, self._is_all_constant = -1, constant is True
        self._constant_indices: Any = np.zeros(0, int)
        self.values = values
        self.constant = constant
        if not is_on_device(self.array):
            batch = self.array.reshape(-1, *manifold.shape)
            if error := manifold.get_error(batch[np.isfinite(batch).all(axis=tuple(range(1, batch.ndim)))]):
                raise ValueError(f"a value is not on {manifold!r}: {error}")

    @property
    def values(self) -> Any:
        """In the shape given. Free states are float64 NumPy arrays; a solve replaces the array."""
        return self.array

    @values.setter
    def values(self, values: Any) -> None:
        shape = self.manifold.shape
        if self._is_all_constant:
            array = as_floats(values, "States' values")
        else:
            array = to_host(values, "States' values").astype(np.float64)
            flat = array.ravel()
            if not math.isfinite(flat.dot(flat)):
                raise ValueError(f"the values of {self.manifold!r} states must be finite")
        if array.shape != shape and array.shape[1:] != shape:
            raise ValueError(
                f"{self.manifold!r} values must have the shape {shape} or (count, *{shape}), got {array.shape}"
            )
        count = 1 if array.shape == shape else len(array)
        if count != self._count:
            if len(self._constant_indices) and self._constant_indices[-1] >= count:
                raise ValueError(f"state {self._constant_indices[-1]} is constant, but there are only {count} values")
            self._count, self.revision = count, self.revision + 1
        self.array = array

    @property
    def constant(self) -> Any:
        """A mask with one entry per state."""
        mask = np.full(self._count, self._is_all_constant)
        mask[self._constant_indices] = True
        return mask

    @constant.setter
    def constant(self, constant: Any) -> None:
        is_flag = isinstance(constant, bool | np.bool_)
        self._constant_indices = np.unique(self._resolve_indices([] if is_flag else constant))
        self._is_all_constant = is_flag and bool(constant)
        self.values = self.array
        self.revision += 1

    def _resolve_indices(self, key: Any) -> Any:
        key = key if isinstance(key, slice) else np.asarray(key.get() if hasattr(key, "get") else key)
        try:
            result = np.arange(self._count, dtype=np.int32)[key if isinstance(key, slice) or key.size else slice(0)]
        except IndexError as error:
            raise ValueError(f"the index is not among these {self._count} {self.manifold!r} states: {error}") from None
        if result.ndim > 1:
            raise ValueError(f"the index of states must be a scalar or one-dimensional, got the shape {result.shape}")
        return result

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> Selection:
        """One state for all rows of a batch, or a state for each row."""
        return Selection(self, self._resolve_indices(key))

    def __iter__(self) -> Any:
        return (self[index] for index in range(self._count))

    def __repr__(self) -> str:
        return f"States({self.manifold!r}, {self._count} values)"


@dataclass(frozen=True, eq=False)
class Selection:
    states: States
    index: Any = None  # a scalar, one per row, or None for all the states: a single one, or one per row
