"""A problem's buffers on one target, and the staging of host arrays for a kernel."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from cunls_ros.backend import CPU, Target
from cunls_ros.backend.arrays import ON_HOST, get_address

_ALIGNMENT = 256
# At least this many arrays of at most this total size are staged in one copy, which saves per-call overhead.
_MIN_JOINED_ARRAYS, _MAX_JOINED_BYTES = 5, 1 << 16


def align_size(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class GrowableBuffer:
    """Grows geometrically and never shrinks, so that changing row counts rarely allocate."""

    def __init__(self, allocate: Any) -> None:
        self._allocate, self.size = allocate, 0

    def reserve(self, size: int) -> None:
        if size > self.size:
            self.size = align_size(max(size + size // 2, 1 << 16))
            self.array, self.address = self._allocate(self.size)


class Memory:
    def __init__(self, target: Target) -> None:
        self.workspace = GrowableBuffer(target.allocate)
        self.exchange = GrowableBuffer(target.allocate_mapped)  # the start, the results and the masks
        self._staging = GrowableBuffer(target.allocate_mapped)
        self._bytes = memoryview(b"")
        self.has_device_arrays = False
        self.get_addresses = self._get_host_addresses if target is CPU else self._stage_arrays

    @staticmethod
    def _get_host_addresses(arrays: list[Any]) -> list[int]:
        try:
            return list(map(get_address, arrays))
        except AttributeError:
            raise ValueError('device="cpu" cannot read arrays on the GPU: pass NumPy arrays, or "cuda"') from None

    def _stage_arrays(self, arrays: list[Any]) -> list[int]:
        """Copies host arrays to pinned memory that the kernel reads directly, which is faster than a device copy."""
        addresses, used, self.has_device_arrays = [], 0, False
        staging, capacity = self._bytes, len(self._bytes)
        if len(arrays) >= _MIN_JOINED_ARRAYS and ON_HOST.issuperset(map(type, arrays)):
            sizes = [array.nbytes for array in arrays]
            if (total := sum(sizes)) <= min(capacity, _MAX_JOINED_BYTES) and math.gcd(*sizes) % 8 == 0:
                staging[:total] = b"".join(arrays)
                return list(accumulate(sizes[:-1], initial=self._staging.address))
        for array in arrays:
            if type(array) is not np.ndarray:
                addresses.append(array.data.ptr)
                self.has_device_arrays = True
            elif size := array.nbytes:
                if used + size > capacity:
                    self._staging.reserve(sum(align_size(each.nbytes) for each in arrays if type(each) is np.ndarray))
                    self._bytes = memoryview(self._staging.array)
                    return self._stage_arrays(arrays)
                staging[used : used + size] = array.data.cast("B")
                addresses.append(self._staging.address + used)
                used += -(-size // _ALIGNMENT) * _ALIGNMENT
            else:
                addresses.append(0)
        return addresses
