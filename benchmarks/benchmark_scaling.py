"""How time and memory scale with the problem size, and how well `device="auto"` selects."""

import functools
import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from timing import ResultTable, get_devices, measure_median_us

import cunls_ros as cr
from cunls_ros.datasets import open_sequence
from cunls_ros.simulation import scenes
from cunls_ros.simulation.graph_scenes import corrupt_loops, simulate_graph
from cunls_ros.simulation.simulator import simulate_sequence

_PEAK_MEMORY_PROGRAM = """
import re, sys, numpy as np, cunls_ros as cr
from cunls_ros.datasets import open_sequence
from cunls_ros.simulation import graph_scenes
{}
print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1e3)
"""
_MEMORY_WORKLOADS = {
    "`estimate_pose`, 1,000,000 matches, with its 20 MB of input": """
points = np.random.default_rng(0).random((1_000_000, 3), "f4") + np.float32([0, 0, 2])
assert cr.estimate_pose(points, points[:, :2] / points[:, 2:], 5e-3, device="cpu").success""",
    "a pose graph of 10,000 poses": "assert cr.optimize_pose_graph(graph_scenes.simulate_graph(10_000)[0]).success",
    "a tracker and an odometry, 600 frames": """
sequence = open_sequence(sys.argv[1])
tracker, odometry = cr.Tracker(sequence.rig, device="cpu"), cr.Odometry(sequence.rig, device="cpu")
for each in tracker, odometry:
    each.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
for frame in sequence.frames():
    odometry.process(tracker.track(frame.stamp_ns, frame.left, frame.right))""",
}


def _make_pose_timer(count: int, outlier_ratio: float) -> Any:
    """The returned function gives the median microseconds over several seeds, and whether the pose is correct."""
    scene, seeds = scenes.draw_pnp_scene(np.random.default_rng(count), count, outlier_ratio), itertools.count()
    solve = functools.partial(cr.estimate_pose, *map(np.float32, scene[:2]), scenes.THRESHOLD)

    def time_device(device: str, seconds: float) -> tuple[float, bool]:
        us = measure_median_us(lambda: solve(device=device, seed=next(seeds)), seconds)
        return us, scenes.is_pose_correct(solve(device=device).pose, scene.truth)

    return time_device


def _time_graph(count: int) -> tuple[float, bool]:
    graph, is_true = corrupt_loops(simulate_graph(count)[0], 0.3, 0)
    results: list[Any] = []
    us = measure_median_us(lambda: results.append(cr.optimize_pose_graph(graph)))
    return us, results[-1].success and (results[-1].inliers == is_true).mean() > 0.99


def _time_frames(sequence: Any, frames: list[Any], device: str) -> tuple[float, bool]:
    tracker, odometry = cr.Tracker(sequence.rig, device=device), cr.Odometry(sequence.rig, device=device)
    for each in tracker, odometry:
        each.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
    start_time = time.perf_counter()
    for frame in frames:
        estimate = odometry.process(tracker.track(frame.stamp_ns, frame.left, frame.right))
    return 1e6 * (time.perf_counter() - start_time), estimate.status == cr.Status.TRACKING


def _add_scaling_rows(table: ResultTable, name: str, time_call: Any, counts: list[int]) -> None:
    timings = list(map(time_call, counts))
    for count, (previous_us, was_correct), (us, is_correct) in zip(counts[1:], timings, timings[1:], strict=False):
        table.add_row(f"{count:,} {name}: {us / previous_us:.1f}x the time of a tenth", us, was_correct and is_correct)


def benchmark_scaling(table: ResultTable, _: Path | None) -> None:
    table.start_section("Ten times the problem size")
    with tempfile.TemporaryDirectory() as directory:
        path = simulate_sequence(Path(directory, "room"), 30, 31, width=256, height=160, frame_rate_hz=20)
        sequence = open_sequence(path)
        frames = list(sequence.frames())
        for device in get_devices():
            _add_scaling_rows(
                table,
                f"matches, {device}",
                lambda count, device=device: _make_pose_timer(count, 0.3)(device, 0.1),
                [1000, 10_000, 100_000, 1_000_000],
            )
            _add_scaling_rows(
                table,
                f"frames of 256 x 160, {device}",
                lambda count, device=device: _time_frames(sequence, frames[:count], device),
                [60, 600],
            )
        _add_scaling_rows(table, "poses of a graph, 30% of its loops false", _time_graph, [1000, 10_000])
        print("\n| peak memory of a process, on the CPU | MB |\n|---|--:|")
        commands = (
            [sys.executable, "-c", _PEAK_MEMORY_PROGRAM.format(workload), path]
            for workload in _MEMORY_WORKLOADS.values()
        )
        with ThreadPoolExecutor() as pool:
            for name, peak in zip(_MEMORY_WORKLOADS, pool.map(subprocess.check_output, commands), strict=True):
                print(f"| {name} | {float(peak):.0f} |", flush=True)


def benchmark_device_selection(table: ResultTable, _: Path | None) -> None:
    table.start_section('`estimate_pose` with device="auto", against the faster of "cpu" and "cuda"')
    for count, outlier_ratio in itertools.product((100, 1000, 2500, 4000), (0.3, 0.6, 0.7, 0.8)):
        time_call, choices = _make_pose_timer(count, outlier_ratio), ["auto", *get_devices()]
        # The devices are interleaved, so that a drift in clock speed affects all equally.
        rounds = np.array([[time_call(device, 0.004) for device in choices] for _ in range(11)])
        auto_us, *device_times_us = np.median(rounds[..., 0], axis=0).tolist()
        table.add_row(
            f"{count:,} at {outlier_ratio:.0%}",
            auto_us,
            rounds[..., 1].all(),
            peers=dict(zip(get_devices(), device_times_us, strict=True)),
        )
