"""A batch in the sparse solver: its traced residual and Jacobian, in float64, on the CPU."""

import ctypes
import functools
import itertools
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from cunls_ros.backend import CPU, Kernel, codegen
from cunls_ros.backend.arrays import to_host
from cunls_ros.solver.batch_codegen import generate_batch_members
from cunls_ros.solver.batch_type import BatchType
from cunls_ros.solver.layout import Binding, Layout


class Task(IntEnum):
    """See kernels/sparse/rows.h."""

    EVALUATE = 0
    MULTIPLY = 1
    ASSEMBLE = 2
    RESIDUAL_COVARIANCE = 3


_BATCH_ARRAYS = ("table", "shared", "offsets", "tangent_offsets", "columns")
_TASK_ARRAYS = ("input", "output", "weights", "squares", "losses", "loss_derivatives")
_MATRIX_ARRAYS = ("positions", "starts", "entries", "lower", "inverse_pivots")


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_BATCH_ARRAYS, *_TASK_ARRAYS, *_MATRIX_ARRAYS)),
        ("loss_scale", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("rows", "task", "requires_jacobian")),
    )


@functools.cache
def _load_kernel(batch_type: BatchType) -> Kernel:
    def generate_offsets(name: str, sizes: list[int]) -> str:
        return f"constexpr int {name}[] = {{{', '.join(map(str, itertools.accumulate(sizes, initial=0)))}}};\n"

    return CPU.load_kernel(
        '#include "solver/description.h"\n'
        + f"struct BatchType {{\n{generate_batch_members(batch_type, True)}}};\n"
        + generate_offsets("FIRST_ENTRY", [manifold.ambient_size for manifold in batch_type.free_manifolds])
        + generate_offsets("FIRST_COLUMN", [manifold.dimension for manifold in batch_type.free_manifolds])
        + codegen.generate_structures(Arguments)
        + codegen.generate_constants(**{task.name: task.value for task in Task})
        + '#include "sparse/rows.h"\n'
    )


class Rows:
    """`span` is the batch's range among the rows of the whole problem."""

    def __init__(
        self, layout: Layout, binding: Binding, batch_type: BatchType, first: int, requires_jacobian: bool
    ) -> None:
        term, count = binding.term, binding.count_rows()
        self.binding, self.span = binding, slice(first, first + count)
        offsets, tangent_offsets = (
            np.column_stack([np.broadcast_to(slot, count) for slot in slots]).astype(np.int64)
            for slots in layout.get_slot_offsets(binding)
        )
        self.tangent_offsets = tangent_offsets - 1
        self._sizes = [manifold.dimension for manifold in batch_type.free_manifolds]
        self.columns = np.zeros((count, 1 + sum(self._sizes), term.residual_count))
        arrays = [to_host(array, term.factor.name) for array in term.batch.arrays + term.weights]
        for states, index in binding.constants:
            values = to_host(states.array, "States' values").reshape(len(states), -1)
            arrays.append(values[index, : states.manifold.ambient_size])
        arrays += [np.column_stack([np.zeros(count), offsets, tangent_offsets])] * batch_type.is_linked
        table = np.empty((count, batch_type.get_width(is_shared=False)))
        shared = np.empty(batch_type.get_width(is_shared=True))
        for array, (width, is_shared), start in zip(arrays, batch_type.columns, batch_type.get_offsets(), strict=True):
            destination = (shared if is_shared else table)[..., start : start + width]
            destination[...] = array.reshape(destination.shape)
        self._arrays = table, shared, offsets, self.tangent_offsets, self.columns
        self._arguments = Arguments(
            *(array.ctypes.data for array in self._arrays), rows=count, requires_jacobian=requires_jacobian
        )
        self._arguments.loss_scale = term.loss.scale if term.loss else 1.0
        self._kernel = _load_kernel(replace(batch_type, is_sampled=False, is_precise=True, frames=(), lane_slots=()))

    def get_column_indices(self) -> Any:
        """The unknown of each Jacobian column of each row, or -1."""
        firsts = np.repeat(self.tangent_offsets, self._sizes, axis=1)
        return np.where(firsts < 0, -1, firsts + np.concatenate([np.arange(size) for size in self._sizes]))

    def get_jacobians(self) -> list[Any]:
        """For each slot, a view of the transposed Jacobians: (rows, unknowns, residuals)."""
        return np.split(self.columns[:, 1:], np.cumsum(self._sizes)[:-1], axis=1)

    def run(self, task: Task, **arrays: Any) -> None:
        """The arrays are contiguous, and of float64 or int64."""
        arguments = self._arguments
        arguments.task, arguments.input = task, None
        for name, array in arrays.items():
            setattr(arguments, name, array.ctypes.data)
        self._kernel.launch(ctypes.addressof(arguments))
