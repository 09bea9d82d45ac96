"""ctypes structures that the tracker's kernels share with Python."""

import math
from ctypes import Structure, c_float, c_uint
from typing import Any

from cunls_ros.backend.records import Record

TILE_SIDE_PX = 16  # the detector reports at most one corner per tile


def declare_fields(c_type: Any, names: str) -> list[tuple[str, Any]]:
    """Entries of `_fields_` for the space-separated `names`."""
    return [(name, c_type) for name in names.split()]


class Vec2(Structure):
    _fields_ = declare_fields(c_float, "x y")


class Vec3(Structure):
    _fields_ = declare_fields(c_float, "x y z")


class Mat2(Structure):
    _fields_ = declare_fields(c_float, "xx xy yx yy")


class Corner(Structure):
    _fields_ = (("score", c_float), ("pixel", Vec2))


_C_TYPES: dict[tuple[int, ...], Any] = {(): c_float, (2,): Vec2, (3,): Vec3, (2, 2): Mat2}


def make_structure(record_type: type[Record], integer_count: int = 0) -> Any:
    """A structure with the record's name and fields. The first `integer_count` are uint32, and the others float32."""
    fields = [
        (name, c_uint if index < integer_count else _C_TYPES.get(field.shape, c_float * math.prod(field.shape)))
        for index, (name, field) in enumerate(record_type.fields.items())
    ]
    return type(record_type.__name__, (Structure,), {"_fields_": fields})
