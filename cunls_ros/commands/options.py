"""The options that several commands share."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cunls_ros.commands.terminal import print_message

if TYPE_CHECKING:
    from cunls_ros.datasets import Sequence
    from cunls_ros.settings import Settings

SOURCE_HELP = "a TartanAir or EuRoC directory, or a ROS 2 or ROS 1 bag"
_TOPIC_ROLES = ("left", "right", "depth", "imu", "gyro", "accel", "truth")


def add_source_options(parser: ArgumentParser, *, has_device: bool = True) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a ROS parameter file, flat YAML, or a name such as realsense_d455"
    )
    if has_device:
        parser.add_argument("--device", choices=("auto", "cuda", "cpu"), help="auto selects CUDA if it is usable")
    group = parser.add_argument_group("reading the source")
    group.add_argument("--mode", choices=("auto", "stereo", "rgbd"), help="auto prefers stereo to depth")
    group.add_argument("--calibration", metavar="PATH", help="a Kalibr or camera_info file, or an EuRoC directory")
    group.add_argument("--make-imu", action="store_true", help="TartanAir: synthesize the IMU from the poses")
    group.add_argument("--imu-seed", type=int, default=0, metavar="N", help="the seed of the synthetic IMU's noise")
    for role in _TOPIC_ROLES:
        group.add_argument(f"--{role}-topic", metavar="TOPIC", help=f"bags: the {role} topic, if there are several")


def add_tracks_option(parser: ArgumentParser) -> None:
    parser.add_argument("--tracks", type=Path, metavar="FILE", help="read the matches from a tracks file")


def open_source(arguments: Namespace, source: Path, *, read_images: bool = True) -> tuple["Sequence", "Settings"]:
    """The commands read the same configuration files as the nodes. An option overrides the file."""
    from cunls_ros.backend import check_device
    from cunls_ros.io.configuration import load_config
    from cunls_ros.settings import Settings, open_recording

    settings = load_config(arguments.config, Settings) if arguments.config else Settings()
    overrides = {name: getattr(arguments, name, None) for name in ("device", "mode", "calibration")}
    settings = replace(settings, **{name: value for name, value in overrides.items() if value})
    if "device" in arguments:
        check_device(settings.device)
    names = "make_imu", "imu_seed", *(f"{role}_topic" for role in _TOPIC_ROLES)
    options = {name: getattr(arguments, name) for name in names}
    sequence, settings = open_recording(source, settings, images=read_images, **options)
    for note in sequence.notes:
        print_message("note", note)
    return sequence, settings
