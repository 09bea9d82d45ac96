"""The odometry's rows of the speed table: a whole frame, the command, startup and the node."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from timing import ResultTable, get_devices
from tracker import track_sequence
from tracker_peer import OpenCvTracker

import cunls_ros as cr
from cunls_ros.datasets import Sequence, open_sequence
from cunls_ros.evaluation.metrics import compute_position_errors, interpolate_trajectory
from cunls_ros.simulation.simulator import simulate_sequence

_MAX_ERROR_M = 0.02
_BYTECODE_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
_STARTUP_PROGRAM = """
import re, sys, time
start_time = time.perf_counter()
import cunls_ros as cr, numpy as np
import_time = time.perf_counter()
camera, right = cr.Camera(400, 400, 376, 240, 752, 480), np.eye(4)
right[0, 3] = 0.1
rig = cr.Rig(camera, np.eye(4), camera, right)
engines = cr.Tracker(rig, device=sys.argv[1]), cr.Odometry(rig, device=sys.argv[1])
buffers = sys.modules["cupy"].get_default_memory_pool().total_bytes() if "cupy" in sys.modules else 0
peak_kb = int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
print(import_time - start_time, time.perf_counter() - start_time, peak_kb / 1e3, buffers / 1e6)
"""


def _run_python(*arguments: Any, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, text=True, stdout=subprocess.PIPE, check=True).stdout


def _time_frames(sequence: Sequence, frames: list[Any], device: str) -> tuple[Any, bool]:
    """Microseconds from host images to a pose, and whether the trajectory is correct."""
    tracker, odometry = cr.Tracker(sequence.rig, device=device), cr.Odometry(sequence.rig, device=device)
    for each in tracker, odometry:
        each.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
    durations, poses = [], []
    for frame in frames:
        left, right, start_time = frame.left.copy(), frame.right.copy(), time.perf_counter()
        poses.append(odometry.process(tracker.track(frame.stamp_ns, left, right)).world_T_body)
        durations.append(1e6 * (time.perf_counter() - start_time))
    stamps_ns = np.array([frame.stamp_ns for frame in frames])
    is_covered, true_poses = interpolate_trajectory(sequence.ground_truth, stamps_ns)
    return durations[1:], compute_position_errors(np.array(poses)[is_covered], true_poses).max() < _MAX_ERROR_M


def benchmark_frames(table: ResultTable, _: Path | None) -> None:
    table.start_section("A simulated stereo-inertial frame, 752 x 480, host images to pose")
    with tempfile.TemporaryDirectory() as directory:
        source = simulate_sequence(Path(directory, "flight"), 5, 31, width=752, height=480, frame_rate_hz=20)
        sequence, start_time = open_sequence(source), time.perf_counter()
        frames = list(sequence.frames())
        decoding_us = 1e6 * (time.perf_counter() - start_time) / len(frames)
        opencv_us = np.median(track_sequence(OpenCvTracker(sequence.rig), sequence, frames)[1])
        for device in get_devices():
            durations, is_correct = _time_frames(sequence, frames, device)
            table.add_row(
                f"{device}, median", np.median(durations), is_correct, peers={"OpenCV, tracking alone": opencv_us}
            )
            table.add_row(f"{device}, 99th percentile", np.percentile(durations, 99), is_correct)
            start_time = time.perf_counter()
            _run_python("-m", "cunls_ros", "run", source, "--out", Path(directory, device), "--device", device)
            us = 1e6 * (time.perf_counter() - start_time) / len(frames)
            ate_m = json.loads(Path(directory, device, "report.json").read_text())["accuracy"]["ate_m"]
            name = f"{device}, `cunls-ros run` on {len(frames)} frames, with startup and report (floor: decoding)"
            table.add_row(name, us, ate_m < _MAX_ERROR_M, decoding_us)


def benchmark_startup(_: ResultTable, __: Path | None) -> None:
    print("\n| tracker and odometry | import, s | first start, s | later starts, s | memory, MB | GPU buffers, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for device in get_devices():
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm_runs = (
                np.array(
                    _run_python("-c", _STARTUP_PROGRAM, device, CUNLS_ROS_CACHE=cache, **_BYTECODE_ENVIRONMENT).split(),
                    float,
                )
                for _ in range(4)
            )
        warm = np.median(warm_runs, axis=0)
        print(
            f"| {device} | {warm[0]:.2f} | {cold[1]:.1f} | {warm[1]:.2f} | {warm[2]:.0f} | {warm[3]:.1f} |", flush=True
        )


def benchmark_node(_: ResultTable, __: Path | None) -> None:
    """Needs ROS and the built package: `source scripts/setup.bash`."""
    for device in get_devices():
        print(f"\n{device}, 400 Hz IMU and 30 Hz matches:")
        print(_run_python(Path(__file__).parents[1] / "test/nodes/ros_load.py", "speed", device), end="", flush=True)
