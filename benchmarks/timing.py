"""Shared by the speed benchmarks: timing, the result table, and the floors (single-purpose lower bounds)."""

import contextlib
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cunls_ros.backend.cuda import get_cuda_error, import_cupy


def measure_median_us(call: Callable[[], Any], seconds: float = 0.15) -> float:
    """Measures at least three calls, after one warm-up call."""
    call()
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < 3 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return 1e6 * statistics.median(durations)


def get_devices() -> list[str]:
    return ["cpu"] + ["cuda"] * (not get_cuda_error())


def describe_hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = "no GPU" if get_cuda_error() else import_cupy().cuda.runtime.getDeviceProperties(0)["name"].decode()
    return f"{model[1] if model else platform.machine()}; {gpu}; Python {platform.python_version()}"


class ResultTable:
    """Prints each row in Markdown, and stores it."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def start_section(self, title: str) -> None:
        self._title = title
        print(f"\n| {title} | cunls_ros, us | floor, us | fastest peer, us | correct |\n|---|--:|--:|---|---|")

    def add_row(self, name: str, us: float, is_correct: bool, floor: float | None = None, peers: Any = None) -> None:
        fastest = min(peers.items(), key=lambda peer: peer[1]) if peers else None
        peer = f"{fastest[1]:,.0f} {fastest[0]} ({fastest[1] / us:.2f}x)" if fastest else ""
        print(
            f"| {name} | {us:,.0f} | {f'{floor:,.0f}' if floor else ''} | {peer} | {'yes' if is_correct else 'NO'} |",
            flush=True,
        )
        self.rows.append(
            {
                "section": self._title,
                "name": name,
                "us": us,
                "is_correct": bool(is_correct),
                "floor": floor,
                "peers": peers,
            }
        )


def run_floor_benchmark(directory: Path | None, program: str, pattern: str) -> dict[tuple[str, ...], float]:
    """Runs `program` in `directory`. For each match of `pattern`, maps the other groups to the last one."""
    if not directory:
        return {}
    with contextlib.chdir(directory):
        output = subprocess.run([sys.executable, "-Bc", program], text=True, stdout=subprocess.PIPE, check=True).stdout
    return {groups[:-1]: float(groups[-1]) for groups in re.findall(pattern, output)}
