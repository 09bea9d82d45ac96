"""Converts user arrays to a layout that kernels can read, without a copy where possible."""

from ctypes import addressof, c_char
from typing import Any

import numpy as np

from cunls_ros.backend.cuda import import_cupy

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
ON_HOST = frozenset({np.ndarray})  # the types that `as_floats` returns for host arrays
_first_byte = c_char.from_buffer
_DLPACK_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_on_device(array: Any) -> bool:
    """Whether a result of `as_floats` is in GPU memory."""
    return type(array) is not np.ndarray


def get_address(array: Any) -> int:
    """The address of a C-ordered NumPy array."""
    try:
        return addressof(_first_byte(array))  # three times as fast as array.ctypes.data
    except (TypeError, ValueError, BufferError):  # read-only or empty
        return int(array.ctypes.data)


def as_floats(values: Any, name: str) -> Any:
    """A C-ordered float32 or float64 array: CuPy for anything that is on the GPU, NumPy for the rest."""
    if type(values) is np.ndarray:
        if (values.dtype is FLOAT64 or values.dtype is FLOAT32) and values.flags.carray:
            return values
        values = values if values.flags.aligned else values.copy()
    else:
        if type(values).__module__ != "cupy":
            values = values.detach() if hasattr(values, "detach") else values  # PyTorch exports no gradients
            if hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] in _DLPACK_ON_GPU:
                values = import_cupy().from_dlpack(values)
            else:
                values = np.asarray(values)
    dtype = values.dtype
    if dtype in (FLOAT32, FLOAT64):
        return values if values.flags.c_contiguous else values.copy(order="C")
    if dtype.kind not in "fiub":
        raise ValueError(f"{name} must contain real numbers, got dtype {dtype}")
    return values.astype(FLOAT64, order="C")


def to_host(values: Any, name: str) -> Any:
    array = as_floats(values, name)
    return array if type(array) is np.ndarray else array.get()
