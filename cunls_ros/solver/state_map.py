"""Copies values between `States` and the kernels' flat state vector."""

from typing import Any

import numpy as np

from cunls_ros.solver.layout import Layout
from cunls_ros.solver.states import Selection, States


class StateMap:
    """Flat states have one row for each copy of the problem."""

    def __init__(self, layout: Layout) -> None:
        self.dimension = layout.dimension
        self.ambient_size = layout.ambient_size
        self._state_blocks = layout.state_blocks
        self._copies, self._bindings = layout.problem.copies or 1, layout.bindings
        self._index_maps: list[tuple[States, Any, Any]] = []
        self.sampled_dimension = layout.sampled_dimension
        self.manifolds = [states.manifold for states, block in layout.state_blocks.items() if block.is_free.any()]
        for states, block in layout.state_blocks.items():
            free, ambient_size = np.flatnonzero(block.is_free), block.manifold.ambient_size
            if len(block.is_free) == len(free) == 1:  # slices are much faster
                offset = int(block.offsets[0])
                self._index_maps.append((states, slice(ambient_size), slice(offset, offset + ambient_size)))
            elif len(free):
                size, entries = states.array.size // len(states), np.arange(ambient_size)
                state_indices, flat = free[:, None] * size + entries, block.offsets[free, None] + entries
                self._index_maps.append((states, state_indices.ravel(), flat.ravel()))

    def read(self, flat: Any) -> None:
        if self._copies == 1:  # 1-D indexing is twice as fast
            row = flat[0]
            for states, state_indices, flat_indices in self._index_maps:
                row[flat_indices] = states.array.ravel()[state_indices]
            return
        for states, state_indices, flat_indices in self._index_maps:
            flat[:, flat_indices] = states.array.reshape(self._copies, -1)[:, state_indices]

    def allocate_outputs(self) -> list[tuple[States, Any, Any, Any, Any]]:
        """Allocates the new arrays for `write`. This can overlap with a GPU solve."""
        return [
            (states, (new_array := states.array.copy()), new_array.ravel(), state_indices, flat_indices)
            for states, state_indices, flat_indices in self._index_maps
        ]

    @staticmethod
    def write(row: Any, outputs: list[tuple[States, Any, Any, Any, Any]]) -> None:
        """Replaces the states' arrays, so that references to earlier values stay unchanged."""
        for states, new_array, entries, state_indices, flat_indices in outputs:
            entries[state_indices] = row[flat_indices]
            states.array = new_array

    def write_copies(self, flat: Any, mask: Any) -> None:
        """Like `write`, for the copies of the problem that `mask` selects."""
        for states, state_indices, flat_indices in self._index_maps:
            states.array = states.array.copy()
            rows = states.array.reshape(self._copies, -1)
            rows[:, state_indices] = np.where(mask[:, None], flat[:, flat_indices], rows[:, state_indices])

    def get_tangent_indices(self, selected: tuple[States | Selection, ...]) -> Any:
        """The indices of these states' tangent coordinates, or of all free states' in the order they were added."""
        indices = []
        for each in selected or self._state_blocks:
            states, index = (each, None) if isinstance(each, States) else (each.states, each.index)
            if states not in self._state_blocks:
                raise ValueError(f"{states} is not part of this problem")
            block = self._state_blocks[states]
            firsts = (
                block.tangent_offsets[block.is_free] if index is None else np.atleast_1d(block.tangent_offsets[index])
            )
            if selected and (firsts.min(initial=1) < 0 or not len(firsts)):
                raise ValueError("a constant state has no covariance")
            indices.append((firsts[:, None] - 1 + np.arange(block.manifold.dimension)).ravel())
        return np.concatenate(indices)

    def find_states(self, mask: Any) -> list[tuple[States, int]]:
        """(States, index) of each free state that has an unknown in `mask` and that some factor refers to."""
        is_used = {states: np.zeros(len(block.is_free), bool) for states, block in self._state_blocks.items()}
        for binding in self._bindings:
            for selection, index in zip(binding.term.selections, binding.indices, strict=True):
                is_used[selection.states][index] = True
        result: list[tuple[States, int]] = []
        for states, block in self._state_blocks.items():
            indices = np.flatnonzero(block.is_free & is_used[states])
            tangent_offsets = block.tangent_offsets[indices, None] - 1 + np.arange(block.manifold.dimension)
            result += [(states, index) for index in indices[mask[tangent_offsets].any(axis=1)].tolist()]
        return result
