"""The block sparsity pattern of the normal equations, and an estimate of what factoring it costs."""

import ctypes
import functools
from typing import Any

import numpy as np

from cunls_ros.backend import CPU, Kernel, codegen

MAX_FACTOR_ENTRIES = 200_000_000  # 3.2 GB


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("starts", "entries", "output")),
        *((name, ctypes.c_int64) for name in ("size", "max_total")),
    )


@functools.cache
def _get_count_kernel() -> Kernel:
    return CPU.load_kernel(codegen.generate_structures(Arguments) + '#include "sparse/column_counts.h"\n')


def _compute_starts(lengths: Any) -> Any:
    return np.concatenate([[0], np.cumsum(lengths)])


def _concatenate_ranges(firsts: Any, lengths: Any) -> Any:
    """The concatenation of range(first, first + length)."""
    starts = _compute_starts(lengths)
    return np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)


def _compress_upper_triangle(size: int, pairs: Any) -> tuple[Any, Any]:
    """The compressed columns of a symmetric pattern, with its whole diagonal."""
    keys = np.sort(np.concatenate([np.maximum(*pairs) * size + np.minimum(*pairs), np.arange(size) * (size + 1)]))
    columns, entries = np.divmod(keys[np.diff(keys, prepend=-1) > 0], size)
    return _compute_starts(np.bincount(columns)), entries


class BlockPattern:
    """Of states with `sizes` unknowns each, of which `pairs` (2, n) are coupled.

    `fill` and `work` estimate the factor's entries and multiplications before the factorization is attempted.
    """

    def __init__(self, sizes: Any, pairs: Any) -> None:
        self._sizes = sizes
        self._starts, self._entries = _compress_upper_triangle(len(sizes), pairs)
        rank = self._compute_elimination_rank()
        starts, entries = _compress_upper_triangle(len(sizes), rank[pairs])
        output, max_total = np.zeros((3, len(sizes)), np.int64), int(MAX_FACTOR_ENTRIES / sizes.min() / sizes.mean())
        arguments = Arguments(starts.ctypes.data, entries.ctypes.data, output.ctypes.data, len(sizes), max_total)
        _get_count_kernel().launch(ctypes.addressof(arguments))
        heights = (output[0, rank] + 0.5) * sizes.mean()
        self.fill, self.work = float(sizes @ heights), float(sizes @ heights**2) / 2

    def _compute_elimination_rank(self) -> Any:
        """Each state's index in a minimum-degree order, from an incomplete factorization that drops all fill."""
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import spilu

        values = np.zeros(len(self._entries))
        values[self._starts[1:] - 1] = 1
        matrix = csc_array((values, self._entries.astype(np.int32), self._starts.astype(np.int32)))
        options: dict[str, Any] = {"drop_tol": 1, "panel_size": 1, "relax": 1, "options": {"SymmetricMode": True}}
        return spilu(matrix, permc_spec="MMD_AT_PLUS_A", **options).perm_c.astype(np.int64)

    def expand_blocks(self) -> tuple[Any, Any]:
        """The column starts and row indices of the upper triangle over all unknowns."""
        sizes, entries = self._sizes, self._entries
        # All columns of a state have the same rows, each down to its own diagonal entry.
        rows = _concatenate_ranges(_compute_starts(sizes)[entries], sizes[entries])
        bounds = _compute_starts(sizes[entries])[self._starts]
        lengths = _concatenate_ranges(np.diff(bounds) - sizes + 1, sizes)
        return _compute_starts(lengths), rows[_concatenate_ranges(np.repeat(bounds[:-1], sizes), lengths)]
