"""Render a stereo, depth and IMU sequence in TartanAir's layout."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from cunls_ros.commands.terminal import Progress


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")
    for name, value_type, default, description in (
        ("seconds", float, 10.0, "the duration"),
        ("seed", int, 0, "selects the room, the path and the IMU's noise"),
        ("width", int, 640, "the image width"),
        ("height", int, 480, "the image height"),
        ("frame-rate", float, 10.0, "the frame rate in Hz"),
        ("imu-rate", float, 100.0, "the IMU rate in Hz"),
    ):
        parser.add_argument(
            f"--{name}", type=value_type, default=default, metavar="N", help=f"{description} (default {default:g})"
        )


def main(arguments: Namespace) -> None:
    from cunls_ros.simulation.simulator import simulate_sequence

    with Progress() as progress:
        simulate_sequence(
            arguments.directory,
            arguments.seconds,
            arguments.seed,
            width=arguments.width,
            height=arguments.height,
            frame_rate_hz=arguments.frame_rate,
            imu_rate_hz=arguments.imu_rate,
            progress=progress.iterate,
        )
        print(f"sequence in {arguments.directory}")
