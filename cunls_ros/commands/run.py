"""Run the odometry on a recording, without ROS."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from cunls_ros.commands.options import SOURCE_HELP, add_source_options, add_tracks_option, open_source
from cunls_ros.commands.terminal import Progress


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    add_tracks_option(parser)
    add_source_options(parser)


def main(arguments: Namespace) -> None:
    from cunls_ros.commands.recording import run_odometry
    from cunls_ros.evaluation.run_report import format_summary

    sequence, settings = open_source(arguments, arguments.source, read_images=not arguments.tracks)
    with Progress() as progress:
        report = run_odometry(sequence, settings, arguments.tracks, arguments.out, progress).report
        print(f"{format_summary(report)}\nresults in {arguments.out}")
    if report["dropped_frames"] > report["frames"]:
        raise ValueError(f"most frames were dropped ({report['dropped_frames']}), so the results cover only the rest")
    # A short recording may end during initialization, which is not a failure.
    if not report["status"]["TRACKING"] and (report["faults"] or not report["inlier_ratio"]):
        raise ValueError("the odometry never tracked, so its poses are unreliable; run `cunls-ros doctor SOURCE`")
