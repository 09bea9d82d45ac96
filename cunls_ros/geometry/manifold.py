"""The manifold interface. Every method accepts both NumPy values and traced values."""

import math
import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

type Array = Any  # NumPy, of floats or of traced values


class Manifold(ABC):
    """Subclass it with `shape`, `dimension` and `retract`; `Prior` and `Between` also need `local`."""

    shape: tuple[int, ...]
    dimension: int

    @abstractmethod
    def retract(self, value: Array, step: Array) -> Array:
        """Applies the tangent vector `step` to `value`. It must be differentiable at a zero step."""

    def local(self, origin: Array, value: Array) -> Array:
        """The step that `retract` needs to get from `origin` to `value`."""
        raise ValueError(f"{self!r} needs a method local(origin, value) for this factor")

    def between(self, first: Array, second: Array) -> Array:
        """`second` relative to `first`."""
        raise ValueError(f"{self!r} needs a method between(first, second) for this factor")

    def advance(self, value: Array, step: Array) -> Array:
        """The retraction that the solver uses: equal to `retract` to first order, and cheaper where possible."""
        return self.retract(value, step)

    def normalize(self, value: Array) -> Array:
        """Projects `value` back onto the manifold, to remove rounding errors."""
        return value

    @property
    def ambient_size(self) -> int:
        """The number of leading entries of the flattened value that vary. The rest are those of an identity matrix."""
        return math.prod(self.shape)

    def get_error(self, values: Array) -> str | None:
        """Why a batch of finite numbers does not lie on the manifold, or None if it does."""
        return None

    def __repr__(self) -> str:
        return type(self).__name__


class Group(Manifold):
    """A Lie group of square matrices, retracted on the right."""

    def __init__(self, name: str, size: int, dimension: int) -> None:
        self._name, self.shape, self.dimension = name, (size, size), dimension

    @abstractmethod
    def exp(self, tangent: Array) -> Array: ...

    @abstractmethod
    def log(self, value: Array) -> Array: ...

    @abstractmethod
    def inverse(self, value: Array) -> Array: ...

    def identity(self) -> Array:
        return np.eye(self.shape[0])

    def retract(self, value: Array, step: Array) -> Array:
        return value @ self.exp(step)

    def between(self, first: Array, second: Array) -> Array:
        return self.inverse(first) @ second

    def local(self, origin: Array, value: Array) -> Array:
        return self.log(self.between(origin, value))

    def __repr__(self) -> str:
        return self._name


class Vector(Manifold):
    def __init__(self, dimension: int) -> None:
        if operator.index(dimension) < 1:
            raise ValueError(f"the dimension of a Vector must be positive, got {dimension}")
        self.dimension, self.shape = int(dimension), (int(dimension),)

    def identity(self) -> Array:
        return np.zeros(self.shape)

    def retract(self, value: Array, step: Array) -> Array:
        return value + step

    def local(self, origin: Array, value: Array) -> Array:
        return value - origin

    def between(self, first: Array, second: Array) -> Array:
        return second - first

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.shape == self.shape

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"Vector({self.dimension})"
