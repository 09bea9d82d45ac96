"""A problem compiled for one minimizer on one target. Each solve costs one launch and one wait."""

import ctypes
import math
from dataclasses import replace
from typing import Any

import numpy as np

from cunls_ros.backend import CPU, Target
from cunls_ros.backend.cuda import import_cupy
from cunls_ros.solver.inputs import Inputs, rank_by_quality
from cunls_ros.solver.interface import MAX_RECORDED_COSTS, TILE, Header
from cunls_ros.solver.layout import Binding, Layout
from cunls_ros.solver.memory import Memory, align_size
from cunls_ros.solver.noise import Noise
from cunls_ros.solver.program import Variant, plan_program
from cunls_ros.solver.program_codegen import generate_kernel_source
from cunls_ros.solver.schedule import Request, Scheduler
from cunls_ros.solver.state_map import StateMap

_MAX_ARGUMENT_BYTES = 32764  # CUDA's limit on a kernel's parameters
# Row capacity is a multiple of this, so that the changing counts of small problems rarely need a reconfiguration.
_ROW_CAPACITY_STEP = 512


class Plan:
    """Each solve updates the addresses, and updates the row counts and the configuration only if they changed."""

    def __init__(self, layout: Layout, variant: Variant, target: Target, memory: Memory) -> None:
        self.layout, self.target, self._memory = layout, target, memory
        self.program, ordered, free_counts = plan_program(layout, variant)
        if target is CPU:  # `has_copies` only sets CUDA's launch bounds, so one CPU kernel serves both cases
            self.program = replace(self.program, has_copies=False)
        self.bindings, self.batch_types = [binding for binding, _ in ordered], [batch_type for _, batch_type in ordered]
        self._sampled_bindings = [binding for binding, batch_type in ordered if batch_type.is_sampled]
        self.is_centered, self.copies = bool(self.batch_types[0].frames), layout.problem.copies or 1
        self.states, self._row_step = StateMap(layout), _ROW_CAPACITY_STEP if self.copies == 1 else 1
        self.arguments = arguments = self.program.arguments_type()
        if ctypes.sizeof(arguments) > _MAX_ARGUMENT_BYTES:
            raise ValueError(f"too many batches ({len(ordered)}): merge those of one factor, using states[indices]")
        arguments.problem_count = self.copies
        arguments.dimension = layout.dimension
        arguments.ambient_size = layout.ambient_size
        arguments.free_counts[:] = free_counts
        factor_size = math.comb(layout.dimension + 2, 2) + layout.dimension
        solution_count = 2 if self.program.ambiguity else 1
        arguments.result_stride = len(Header) + solution_count * (layout.ambient_size + factor_size)
        arguments.result_stride += math.comb(self.program.checked_dimension + 1, 2) + MAX_RECORDED_COSTS
        self._address, self._options = ctypes.addressof(arguments), arguments.options
        self._terms = list(arguments.terms)
        self._sampled_terms = [
            (b, term) for (b, batch_type), term in zip(ordered, self._terms, strict=True) if batch_type.is_sampled
        ]
        self._inputs = Inputs(layout, ordered, arguments, memory)
        self._kernel = target.load_kernel(generate_kernel_source(self.program))
        self._scheduler = Scheduler(layout, self.program, arguments, target is CPU, self._kernel.resident_blocks)
        self._configuration: Any = None
        self._counts: Any = None
        self.device_reason: str | None = None  # why "auto" uses this CPU plan instead of one for the GPU
        self.was_budget_exceeded = False  # in the last search that had a budget
        self.device_masks: dict[Binding, Any] = {}

    def _configure(self, request: Request, counts: list[int]) -> None:
        """Sets the arguments that depend on the options, the thresholds and the row capacities."""
        for binding, batch_type, term in zip(self.bindings, self.batch_types, self._terms, strict=True):
            term.threshold_sq = binding.term.threshold_sq if batch_type.is_sampled else math.inf
            term.loss_scale = binding.term.loss.scale if binding.term.loss else 1.0
        self.noise, step = Noise.from_layout(self.layout), self._row_step
        self._blocks, self._min_sampled_count = self._scheduler.configure(request, -(-sum(counts) // step) * step)
        self._allocate(request, [-(-rows // step) * step for rows in counts])

    def _allocate(self, request: Request, capacities: list[int]) -> None:
        arguments, memory, copies, ambient_size = self.arguments, self._memory, self.copies, self.layout.ambient_size
        teams, (max_dimension, max_ambient_size) = self._blocks if copies == 1 else 1, self.program.capacity
        # Upper bounds on the sizes of System in kernels/solver/context.h and of HypothesisSlot. The grid's barrier
        # counter comes first.
        system_bytes = 8 * (16 + max_dimension + math.comb(max_dimension + 2, 2))
        arguments.start_offset = align_size(4)
        arguments.partial_offset = used = align_size(4) + align_size(8 * ambient_size)
        arguments.slots_offset = used = used + (align_size(2 * teams * system_bytes) if teams > 1 else 0)
        used += align_size(
            (teams + request.options.scoring_finalists) * 8 * (32 + max_ambient_size) + request.workspace_bytes
        )
        for term, batch_type, rows in zip(self._terms, self.batch_types, capacities, strict=True):
            term.packed_offset = used
            shared_width, row_width = batch_type.get_width(is_shared=True), batch_type.get_width(is_shared=False)
            tiles = -(-shared_width // TILE) + -(-rows // TILE) * row_width
            used += align_size(tiles * TILE * (8 if batch_type.is_precise else self.layout.problem.dtype.itemsize))
        self._masks_offset = 8 * copies * (ambient_size + arguments.result_stride)
        memory.workspace.reserve(copies * used)
        memory.exchange.reserve(self._masks_offset + copies * sum(capacities))
        exchange, base = memory.exchange.array, memory.exchange.address
        arguments.workspace, arguments.workspace_stride = memory.workspace.address, used
        arguments.start, arguments.result = base, base + 8 * copies * ambient_size
        self._start = np.ndarray((copies, ambient_size), np.float64, exchange)
        self._records = np.ndarray((copies, arguments.result_stride), np.float64, exchange, self._start.nbytes)

    def _set_row_counts(self, counts: list[int]) -> None:
        for term, rows in zip(self._terms, counts, strict=True):
            term.count = rows
        exchange, copies, sampled, all_outlier_score = self._memory.exchange, self.copies, 0, 0.0
        self.masks: dict[Binding, slice] = {}
        for binding, term in self._sampled_terms:
            begin, rows = self._masks_offset + copies * sampled, term.count
            term.first, term.mask = sampled, exchange.address + begin
            self.masks[binding] = slice(begin, begin + copies * rows)
            sampled, all_outlier_score = sampled + rows, all_outlier_score + rows * term.threshold_sq
        if sampled < self._min_sampled_count:
            raise ValueError(f"fewer sampled factors ({sampled}) than the sample size ({self._min_sampled_count})")
        self.arguments.sampled_count, self.arguments.all_outlier_score = sampled, all_outlier_score
        self._output = exchange.array[: self._masks_offset + copies * sampled]

    def _divide_among_copies(self, counts: list[int]) -> None:
        for index, (binding, sources) in enumerate(zip(self.bindings, self._inputs.row_sources, strict=True)):
            if sources and counts[index] % self.copies:
                raise ValueError(
                    f"the {counts[index]} rows of {binding.term.factor.name} are not divisible by copies={self.copies}"
                )
            counts[index] //= self.copies if sources else 1
            for source in sources:
                source.problem_stride = counts[index] * source.stride

    def prepare(self, request: Request, seed: int) -> None:
        """Updates the kernel's arguments for the problem's current data."""
        memory, step = self._memory, self._row_step
        arrays: list[Any] = []
        counts, configuration, is_ranked = [], [memory.workspace.size, memory.exchange.size, request], False
        for binding in self.bindings:
            term, rows = binding.term, binding.count_rows()
            counts.append(rows)
            arrays += binding.get_arrays()
            configuration += (term.threshold_sq, term.loss, -rows // step)
            is_ranked |= term.quality is not None
        configuration.append(-sum(counts) // step)
        if self.copies > 1:
            self._divide_among_copies(counts)
        if configuration != self._configuration:
            self._configuration = self._counts = None
            self._configure(request, counts)
            self._configuration = [memory.workspace.size, memory.exchange.size, *configuration[2:]]
        if counts != self._counts or self.device_masks:
            self._counts, self.device_masks = None, {}
            self._set_row_counts(counts)
            self._counts = counts
        self._inputs.set_addresses(
            arrays,
            rank_by_quality(self._sampled_bindings, self.copies) if is_ranked and self._sampled_bindings else None,
        )
        if self.target is not CPU and memory.has_device_arrays:
            for binding, term in self._sampled_terms:
                if binding.is_on_device():
                    mask = self.device_masks[binding] = import_cupy().ndarray(term.count * self.copies, bool)
                    term.mask = mask.data.ptr
        self.arguments.origin_row, self.arguments.hypothesis_budget, self._options.seed = -1, 0, seed
        self.states.read(self._start)

    def launch(self, stream: int) -> None:
        self._records.fill(0)
        self._kernel.launch(self._address, self._blocks, self._blocks > 1 and self.copies == 1, stream)

    def collect(self, stream: int) -> tuple[Any, Any]:
        """Waits, and returns a copy of the exchange buffer (with the masks) and a view of its result records."""
        self.target.wait(stream)
        output, records = self._output.copy(), self._records
        return output, np.ndarray(records.shape, records.dtype, output, self._start.nbytes)

    def find_median_inlier(self) -> int:
        """The index of the last solve's median inlier among all sampled rows; -1 if there was none."""
        masks = [
            self.device_masks[binding].get() if binding in self.device_masks else self._output[span]
            for binding, span in self.masks.items()
        ]
        inliers = np.flatnonzero(np.concatenate(masks))
        return int(inliers[len(inliers) // 2]) if len(inliers) else -1
