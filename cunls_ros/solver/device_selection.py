"""Implements `device="auto"`. The choice depends only on the data and the seed, never on timing."""

from collections.abc import Callable
from typing import Any

from cunls_ros.backend import CPU
from cunls_ros.backend.cuda import get_cuda_error, has_driver
from cunls_ros.solver.batch_type import MAX_ROW_PARALLEL_DIMENSION
from cunls_ros.solver.interface import Header
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.plan import Plan
from cunls_ros.solver.schedule import Request

# Below this many rows of host data, one CPU core solves an easy problem within the GPU's launch latency.
_MIN_GPU_ROWS = 2000
# The CPU's hypothesis budget is the base plus an extra that decreases linearly to zero at _MIN_GPU_ROWS.
_BASE_BUDGET, _EXTRA_BUDGET = 64, 90
_BUDGET_EXCEEDED = int(Header.BUDGET_EXCEEDED)


def should_use_cpu(layout: Layout) -> bool:
    rows = 0
    for binding in layout.bindings:
        rows += _MIN_GPU_ROWS if binding.is_on_device() else binding.count_rows()
    return rows < _MIN_GPU_ROWS and layout.sampled_dimension <= MAX_ROW_PARALLEL_DIMENSION


def can_switch_to_gpu(plan: Plan) -> bool:
    """Avoids the slow import of CuPy until a search has exceeded its budget."""
    if plan.target is not CPU or plan.copies != 1 or plan.device_reason:
        return False
    return has_driver() and not (plan.was_budget_exceeded and get_cuda_error())


def _launch_plan(plan: Plan, request: Request, seed: int) -> Plan:
    plan.prepare(request, seed)
    plan.launch(plan.target.get_current_stream())
    return plan


def run_with_gpu_switch(
    cpu_plan: Plan, get_gpu_plan: Callable[[Layout], Plan], request: Request, seed: int
) -> tuple[Plan, Any, Any]:
    """Starts the search on the CPU, and restarts it on the GPU if the predicted hypothesis count exceeds the budget.

    If the previous search exceeded the budget, the GPU starts speculatively, in parallel. That changes only the
    latency.
    """
    gpu_plan = _launch_plan(get_gpu_plan(cpu_plan.layout), request, seed) if cpu_plan.was_budget_exceeded else None
    cpu_plan.prepare(request, seed)
    arguments = cpu_plan.arguments
    arguments.hypothesis_budget = _BASE_BUDGET + int(_EXTRA_BUDGET * (1 - arguments.sampled_count / _MIN_GPU_ROWS))
    cpu_plan.launch(0)
    output, records = cpu_plan.collect(0)
    cpu_plan.was_budget_exceeded, arguments.hypothesis_budget = records.item(_BUDGET_EXCEEDED) != 0, 0
    if cpu_plan.was_budget_exceeded:
        gpu_plan = gpu_plan or _launch_plan(get_gpu_plan(cpu_plan.layout), request, seed)
        return gpu_plan, *gpu_plan.collect(gpu_plan.target.get_current_stream())
    if gpu_plan:
        gpu_plan.target.wait(gpu_plan.target.get_current_stream())
    return cpu_plan, output, records
