"""Named float64 fields in one block of memory, which Python and compiled functions both access in place."""

import math
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from cunls_ros.backend.arrays import get_address

_LANES = 8  # float64 values in the widest SIMD register


class Field:
    """Assignment copies into the block. A field without a shape reads as a scalar, and any other as a view."""

    def __init__(self, shape: tuple[int, ...], default: ArrayLike, is_flag: bool = False) -> None:
        self.shape, self.default, self.is_flag = shape, np.broadcast_to(default, shape).ravel(), is_flag
        self.constant: slice = slice(0)  # the entries that always keep their default value

    def __set_name__(self, owner: type["Record"], name: str) -> None:
        self.first = len(owner.default)
        self.span = slice(self.first, self.first + math.prod(self.shape))
        owner.default, owner.fields = np.append(owner.default, self.default), owner.fields | {name: self}

    def __get__(self, record: "Record | None", owner: type) -> Any:
        if record is None:
            return self
        if not self.shape:
            return record.numbers[self.first]
        view = record.views.get(self)
        if view is None:
            view = record.values[self.span]
            view = record.views[self] = view.reshape(self.shape + view.shape[1:]) if len(self.shape) > 1 else view
        return view

    def __set__(self, record: "Record", value: Any) -> None:
        if self.shape:
            self.__get__(record, Record)[...] = value
        else:
            record.values[self.first] = value


def field(*shape: int, default: ArrayLike = 0.0) -> Any:
    return Field(shape, default)


def flag() -> Any:
    """Stored as 1 or 0. A compiled function sees it as a condition."""
    return Field((), 0.0, is_flag=True)


def pose_field() -> Any:
    """A 4x4 rigid transform. Compiled functions neither read nor write its last row."""
    pose = Field((4, 4), np.eye(4))
    pose.constant = slice(12, 16)
    return pose


class Record:
    """One value of each field. A subclass's fields come after those of its base."""

    default: ClassVar[Any] = np.empty(0)
    fields: ClassVar[dict[str, Field]] = {}
    values: Any
    numbers: Any
    views: dict[Field, Any]
    rows = used = 0

    def __init__(self, values: Any = None, **field_values: Any) -> None:
        """`values` is the memory to use. By default, a new block with the default values is allocated."""
        self.values = values = self.default.copy() if values is None else values
        self.numbers, self.views, self.address = memoryview(values), {}, get_address(values)
        for name in field_values:
            self.fields[name].__set__(self, field_values[name])

    def replace(self, **field_values: Any) -> Self:
        """A copy with these fields replaced."""
        return type(self)(self.values.copy(), **field_values)


class Table(Record):
    """A structure of arrays: a field's last axis indexes the rows. Compiled functions run on the first `used` rows."""

    def __init__(self, rows: int = 0) -> None:
        self.values = np.empty((len(self.default), 0))
        self.resize(rows)

    def resize(self, rows: int) -> None:
        """Preserves the existing rows, and may add padding rows."""
        # An odd number of registers per field avoids cache-set conflicts between the fields.
        self.rows, width = (-(-rows // _LANES) | 1) * _LANES, len(self.default)
        memory = np.empty(width * self.rows + _LANES)
        values = memory[-memory.ctypes.data // 8 % _LANES :][: width * self.rows].reshape(width, self.rows)
        existing = self.values[:, : self.rows]
        values[:], values[:, : existing.shape[1]] = self.default[:, None], existing
        self.values, self.numbers, self.views, self.address = values, list(values), {}, values.ctypes.data
        self.used = rows
