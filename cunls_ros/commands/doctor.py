"""Check this machine, or a recording's sensors, and print the fix for each fault."""

import os
import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cunls_ros import __version__
from cunls_ros.commands.options import SOURCE_HELP, add_source_options, add_tracks_option, open_source
from cunls_ros.commands.terminal import Progress

if TYPE_CHECKING:
    from cunls_ros.sensors.recording import RecordingSource


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, nargs="?", metavar="SOURCE", help=SOURCE_HELP)
    add_tracks_option(parser)
    add_source_options(parser)


def _get_gpu_name() -> str:
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    return f"{name}, CuPy {cupy.__version__}"


def _get_ros_error() -> str | None:
    if not find_spec("rclpy"):
        return "only the nodes need it; source a ROS 2 setup file, or let scripts/demo install one"
    if not (messages := find_spec("cunls_ros.msg")) or not messages.origin:
        return "rclpy is installed, but cunls_ros.msg is not; run `colcon build` and source install/setup.bash"
    return None


def _get_cache_error(directory: Path) -> str | None:
    ancestor = next(filter(os.path.exists, (directory, *directory.absolute().parents)))
    if ancestor.is_dir() and os.access(ancestor, os.W_OK):
        return None
    return f"{directory} is not writable, so kernels compile at every start; set CUNLS_ROS_CACHE to another directory"


def _get_gpu_error() -> str | None:
    """Why the odometry cannot use CUDA. Only building its kernels shows whether the GPU can run them."""
    from cunls_ros.backend import UnsupportedKernelError
    from cunls_ros.odometry import Odometry
    from cunls_ros.pipeline import make_nominal_rig

    try:
        Odometry(make_nominal_rig(), device="cuda")
    except UnsupportedKernelError as error:
        return error.reason
    return None


def _check_machine() -> int:
    from cunls_ros.backend import get_cache_directory, get_cpu_error, get_cuda_error
    from cunls_ros.io.socket_buffer import get_socket_buffer_error

    cpu_error, cache_directory = get_cpu_error(), get_cache_directory()
    # Building the odometry also needs the C++ compiler.
    gpu_error = get_cuda_error() or (None if cpu_error else _get_gpu_error())
    print(f"cunls-ros {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    for name, error, description in (
        ("GPU", gpu_error, "" if gpu_error else _get_gpu_name()),
        ("compiler", cpu_error, "the CPU target can be built"),
        ("ROS", _get_ros_error(), os.environ.get("ROS_DISTRO", "")),
        ("sockets", get_socket_buffer_error(), "their buffers hold large images"),
        ("cache", _get_cache_error(cache_directory), cache_directory),
    ):
        print(f"{name:9}{'missing' if error else 'ok':8} {error or description}")
    if gpu_error and cpu_error:
        print("Neither target works.")
        return 1
    print(f"device=auto uses {'the CPU' if gpu_error else 'CUDA'}.")
    return 0


def _collect_statistics(source: "RecordingSource") -> Iterator[tuple[str, str]]:
    monitor = source.monitor
    for name, stream in (("camera", monitor.camera), ("IMU", monitor.imu)):
        if stream.count:
            errors = f"{stream.gap_count} gaps, {stream.invalid_count} invalid stamps"
            yield name, f"{stream.count} at {stream.rate_hz:.1f} Hz, {errors}"
    check = monitor.matches
    if check.depth_fraction > 0:
        description = f"{check.depth_fraction:.0%} of the features have a depth, median {1 / check.inverse_depth:.1f} m"
        if source.rig.right and check.epipolar_error_px >= 0:
            description += f"; epipolar error {check.epipolar_error_px:.2f} px"
        yield "matches", description
    if monitor.imu.count:
        yield "gravity", f"the accelerometer's median norm is {monitor.accel_norm:.2f}"
        if "gyro" in monitor.history:
            yield "rotation", "gyro and camera disagree"
        elif fit := monitor.rotation.confirming_fit:
            yield "rotation", f"gyro and camera agree within {fit.residual:.3f} rad/s"
        else:
            yield "rotation", "not checked: it needs a few seconds of rotation, with features that have a depth"


def _check_recording(arguments: Namespace) -> int:
    from dataclasses import replace

    from cunls_ros.commands.recording import create_source, run_with_progress
    from cunls_ros.pipeline import RecordingPipeline
    from cunls_ros.sensors.texture_check import get_texture_fault

    sequence, settings = open_source(arguments, arguments.source, read_images=not arguments.tracks)
    # The tracker does not use the gyro here: a wrong gyro would corrupt the matches that it is checked against.
    tracker_config = None if arguments.tracks else replace(settings, use_imu=False)
    source = create_source(sequence, settings)
    pipeline = RecordingPipeline(source, settings.device, tracker_config, odometry_config=None)
    with Progress() as progress:
        frames = run_with_progress(pipeline, sequence, arguments.tracks, progress)
        texture_fault = get_texture_fault(frames, settings.min_inliers)
        faults = [*pipeline.faults.values(), *filter(None, [texture_fault])]
        for name, description in (*_collect_statistics(source), *(("FAULT", fault) for fault in faults)):
            print(f"{name:9}{description}")
        print(f"{len(faults)} fault(s) found." if faults else "No faults found.")
    return int(bool(faults))


def main(arguments: Namespace) -> int:
    return _check_recording(arguments) if arguments.source else _check_machine()
