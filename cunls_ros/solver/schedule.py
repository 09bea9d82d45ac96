"""Chooses the number of teams, the RANSAC round sizes and the sample size of a solve."""

from dataclasses import dataclass
from typing import Any

from cunls_ros.solver.interface import Options
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.program import MAX_TEAM_SAMPLE, Program

# Up to this many rows, one team refines faster than a grid can reduce its sums.
_MAX_SINGLE_TEAM_ROWS = 4096
_ROWS_PER_TEAM, _CELLS_PER_PACKER = 1024, 256
# Always-on batches shrink the samples, so few hypotheses suffice, and each team must reduce those batches first.
_MAX_TEAMS_WITH_PRIOR = 32
# A CPU grid's size depends only on the row count, so that the result is independent of the number of cores.
_ROWS_PER_THREAD, _MAX_THREADS = 32768, 16


@dataclass(frozen=True, eq=False)
class Request:
    """The options of a minimizer that are independent of the problem. `Scheduler` replaces zeros by defaults."""

    options: Options
    gauge_freedom: int = 0
    hypotheses_per_round: int = 0
    workspace_bytes: int = 0  # extra workspace for the skeleton, at `slots_offset`


class Scheduler:
    """Writes the schedule into a kernel's `arguments`."""

    def __init__(self, layout: Layout, program: Program, arguments: Any, is_cpu: bool, resident_blocks: int) -> None:
        self._layout, self._program, self._arguments = layout, program, arguments
        self._is_cpu, self._resident_blocks = is_cpu, resident_blocks
        self._terms = [binding.term for binding in layout.bindings]
        self._sampled_terms = list(filter(layout.is_sampled, self._terms))
        self._has_always_on = len(self._sampled_terms) < len(self._terms)
        self._copies, self._is_ransac = layout.problem.copies or 1, program.variant.skeleton == "ransac"

    def configure(self, request: Request, row_count: int) -> tuple[int, int]:
        """Returns the number of blocks to launch, and the minimum number of sampled rows."""
        arguments = self._arguments
        arguments.options = request.options
        gauge_freedom = request.gauge_freedom or max(term.factor.gauge_freedom for term in self._terms)
        arguments.gauge_freedom = gauge_freedom + self._layout.unreferenced_dimension
        arguments.refines_on_one_team = row_count <= _MAX_SINGLE_TEAM_ROWS
        team_count = self._choose_team_count(request, row_count)
        width = max(batch_type.get_width(is_shared=False) for batch_type, _ in self._program.batch_types)
        arguments.packer_count = min(team_count, len(arguments.sources) + row_count * width // _CELLS_PER_PACKER)
        if self._is_ransac:
            self._configure_rounds(request, team_count)
        return max(team_count, self._copies), self._configure_samples() if self._sampled_terms else 0

    def _choose_team_count(self, request: Request, row_count: int) -> int:
        if self._copies > 1:
            return 1
        if self._is_cpu:
            return min(max(row_count // _ROWS_PER_THREAD, 1), _MAX_THREADS)
        count = 1 if self._arguments.refines_on_one_team else -(-row_count // _ROWS_PER_TEAM)
        if self._is_ransac:
            # One multiprocessor stays free, so that a long kernel on another stream does not delay the whole grid.
            available = max(self._resident_blocks - 1, 1)
            if self._program.lane_states and self._has_always_on:
                available = min(available, _MAX_TEAMS_WITH_PRIOR)
            count = max(count, -(-request.hypotheses_per_round // 2) or available)
        return min(count, self._resident_blocks)

    def _configure_rounds(self, request: Request, team_count: int) -> None:
        arguments, uses_lanes = self._arguments, bool(self._program.lane_states)
        options = arguments.options
        if size := request.hypotheses_per_round:
            arguments.first_round_size = arguments.max_round_size = size
        elif uses_lanes:
            gpu_size = max((4 if self._program.closed_form else 8) * team_count, 32)
            arguments.first_round_size = 16 * -(-team_count // 2) if self._is_cpu else gpu_size
            arguments.max_round_size = 64 * team_count
        else:
            arguments.first_round_size, arguments.max_round_size = max(team_count, 8), 8 * team_count
        if not options.max_hypotheses:
            options.max_hypotheses = min(size * options.max_rounds, 2**30) or (32768 if uses_lanes else 4096)

    def _configure_samples(self) -> int:
        """Returns the minimum sample size."""
        arguments, terms, dimension = self._arguments, self._sampled_terms, self._layout.sampled_dimension
        options = arguments.options
        arguments.sampled_dimension = dimension
        arguments.min_residual_count = residual_count = min(term.residual_count for term in terms)
        gauge_freedom = max(term.factor.gauge_freedom for term in terms)
        arguments.full_sample_size = max(1, -(-(dimension - gauge_freedom) // residual_count))
        if self._program.closed_form and terms[0].factor.closed_form:
            options.sample_size = arguments.full_sample_size = terms[0].factor.closed_form.size
        if options.sample_size > MAX_TEAM_SAMPLE:
            raise ValueError(f"sample_size must be at most {MAX_TEAM_SAMPLE}, got {options.sample_size}")
        # Only the kernel knows by how much the always-on batches shrink a sample.
        return int(options.sample_size or (1 if self._has_always_on else arguments.full_sample_size))
