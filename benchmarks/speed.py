"""Times each feature as a whole Python call, against its floor and its fastest peer, and checks every result."""

import argparse
import importlib.util
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import benchmark_kernels
import benchmark_odometry
import benchmark_scaling
import benchmark_solver
import cv2
import matplotlib.pyplot as plt
from timing import ResultTable, describe_hardware, get_devices

from cunls_ros.backend import get_cuda_error, get_nvrtc_error

PARTS = {
    "gpu": benchmark_solver.benchmark_gpu,
    "cpu": benchmark_solver.benchmark_cpu,
    "auto": benchmark_scaling.benchmark_device_selection,
    "frame": benchmark_odometry.benchmark_frames,
    "scaling": benchmark_scaling.benchmark_scaling,
    "float64": benchmark_kernels.count_float64_instructions,
    "start": benchmark_odometry.benchmark_startup,
    "node": benchmark_odometry.benchmark_node,
}


def plot_estimate_pose(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """`estimate_pose` at 30% outliers against the number of matches."""
    lines = defaultdict(dict)
    for row in rows:
        if match := re.fullmatch(r"`estimate_pose`, host arrays, ([\d,]+) at 30%", row["name"]):
            count, target = int(match[1].replace(",", "")), row["section"].partition(":")[0]
            lines[f"cunls_ros, {target[0].lower() + target[1:] if target[1].islower() else target}"][count] = row["us"]
            for peer, us in (row["peers"] or {}).items():
                lines[f"{peer}, one CPU core"][count] = us
    figure, panel = plt.subplots(figsize=(7, 4), layout="constrained")
    for label, line in lines.items():
        if len(line) > 1:
            panel.loglog(line.keys(), line.values(), "o-" if label.startswith("cunls") else ".--", label=label)
    panel.set(xlabel="matches, 30% outliers", ylabel="microseconds, host arrays to host results")
    panel.set_title(f"Pose from simulated matches, no initial estimate\n{title}", fontsize=10)
    panel.grid(alpha=0.3)
    panel.legend(fontsize=9)
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all that can run on this machine"
    )
    parser.add_argument(
        "--floors", type=Path, help="a directory of floor programs (default: ../shared/floors, if it exists)"
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--plot", type=Path, help="plot estimate_pose's rows to this file")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown_parts)}")
    default_floors = Path(__file__).resolve().parents[2] / "shared/floors"
    floors = arguments.floors or (default_floors if default_floors.is_dir() else None)
    cv2.setNumThreads(1)
    print(describe_hardware())
    table = ResultTable()
    skip_reasons = {"gpu": get_cuda_error(), "auto": get_cuda_error(), "float64": get_nvrtc_error()}
    skip_reasons["node"] = not importlib.util.find_spec("cunls_ros.msg")
    parts = arguments.parts or [part for part in PARTS if not skip_reasons.get(part)]
    if {"gpu", "cpu"} & set(parts):
        benchmark_kernels.compile_solvers(get_devices())
    for part in parts:
        PARTS[part](table, floors)
    if arguments.json:
        arguments.json.write_text(json.dumps({"hardware": describe_hardware(), "rows": table.rows}, indent=1))
    if arguments.plot:
        plot_estimate_pose(table.rows, describe_hardware(), arguments.plot)
    return int(not all(row["is_correct"] for row in table.rows))


if __name__ == "__main__":
    sys.exit(main())
