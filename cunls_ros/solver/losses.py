"""Robust losses. Each maps a squared residual to a cost, and is the identity for residuals well below `scale`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from cunls_ros import math


@dataclass(frozen=True)
class Loss(ABC):
    scale: float

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"the scale of {type(self).__name__} must be positive and finite, got {self.scale}")

    @staticmethod
    @abstractmethod
    def shape(x: Any) -> Any:
        """The loss at a scale of 1. The solver differentiates it for the weights."""

    def __call__(self, square: Any) -> Any:
        return self.scale**2 * self.shape(square / self.scale**2)


class Huber(Loss):
    @staticmethod
    def shape(x: Any) -> Any:
        return math.where(x <= 1, x, 2 * math.sqrt(x) - 1)


class Cauchy(Loss):
    @staticmethod
    def shape(x: Any) -> Any:
        # The series avoids the rounding of 1 + x in float32.
        return math.where(x < 1e-2, x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5)))), math.log(1 + x))


class Tukey(Loss):
    @staticmethod
    def shape(x: Any) -> Any:
        return math.where(x < 1, x * (1 - x + x * x / 3), 1 / 3)


class SoftL1(Loss):
    @staticmethod
    def shape(x: Any) -> Any:
        return 2 * x / (math.sqrt(1 + x) + 1)


class Arctan(Loss):
    @staticmethod
    def shape(x: Any) -> Any:
        return math.atan(x)


class GemanMcClure(Loss):
    @staticmethod
    def shape(x: Any) -> Any:
        return math.where(x < 1, x / (1 + x), 1 - 1 / (1 + x))  # the second form has an accurate derivative at large x
