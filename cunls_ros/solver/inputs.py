"""Fills in the kernel arguments that locate a problem's arrays and link its batches to their states."""

import math
from typing import Any

import numpy as np

from cunls_ros.backend.arrays import to_host
from cunls_ros.solver.batch_type import BatchType
from cunls_ros.solver.layout import Binding, Layout
from cunls_ros.solver.memory import Memory


class Inputs:
    def __init__(
        self, layout: Layout, ordered: list[tuple[Binding, BatchType]], arguments: Any, memory: Memory
    ) -> None:
        self._arguments, self._sources, self._get_addresses = arguments, list(arguments.sources), memory.get_addresses
        self._indices: list[tuple[Any, str, Any]] = []  # integer arrays, and the fields that take their addresses
        self.row_sources: list[list[Any]] = []  # for each batch, the sources with one value per row
        self._precisions: list[int] = []
        self._last_addresses: list[int] = []
        first = 0
        for (binding, batch_type), term in zip(ordered, arguments.terms, strict=True):
            term.first_source, sources = first, self._sources[first : first + len(batch_type.columns)]
            first += len(sources)
            for source, column in zip(sources, batch_type.columns, strict=True):
                source.stride = column.width
            self.row_sources.append([s for s, c in zip(sources, batch_type.columns, strict=True) if not c.is_shared])
            constants = sources[len(batch_type.shared) + bool(batch_type.whitening) :]
            for source, (states, index) in zip(constants, binding.constants, strict=False):
                source.stride = math.prod(states.manifold.shape)
                if index.ndim:
                    self._indices.append((source, "index", index))
            if binding.is_linked:
                layout.link_rows(binding)
                self._indices.append((term, "order", binding.order))
            else:
                offsets, tangent_offsets = layout.get_slot_offsets(binding)
                term.offsets[: len(offsets)], term.tangent_offsets[: len(offsets)] = offsets, tangent_offsets

    def set_addresses(self, arrays: list[Any], ranking: Any) -> None:
        """`arrays` are those of all batches, in order."""
        indices = self._indices if ranking is None else [*self._indices, (self._arguments, "ranking", ranking)]
        self._arguments.ranking = None
        self._referenced_arrays = all_arrays = arrays + [index for _, _, index in indices] if indices else arrays
        addresses = self._get_addresses(all_arrays)
        precisions = [array.itemsize for array in arrays]
        if precisions != self._precisions:
            for source, size in zip(self._sources, precisions, strict=False):
                source.is_double = size == 8
            self._precisions = precisions
        if addresses != self._last_addresses:
            for source, address in zip(self._sources, addresses[: len(arrays)], strict=False):
                source.data = address
            self._last_addresses = addresses
        if indices:
            for (owner, name, _), address in zip(indices, addresses[len(arrays) :], strict=True):
                setattr(owner, name, address)


def rank_by_quality(sampled: list[Binding], copies: int) -> Any:
    """Sorts the sampled rows from best to worst by their rank within their batch, so that quality scales may differ."""
    ranks = []
    for binding in sampled:
        count, quality = binding.count_rows() // copies, binding.term.quality
        rank = np.full((copies, count), 0.5)
        if quality is not None:
            quality = to_host(quality, "quality")
            if quality.size != rank.size:
                raise ValueError(f"shapes disagree: {rank.size} sampled rows have {quality.size} qualities")
            rank = np.argsort(np.argsort(-quality.reshape(rank.shape), kind="stable")) / max(count, 1)
        ranks.append(rank if binding.order is None else rank[:, binding.order])
    return np.argsort(np.concatenate(ranks, axis=1), kind="stable").astype(np.int32)
