"""Track features in a recording and write a tracks file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from cunls_ros.commands.options import SOURCE_HELP, add_source_options, open_source
from cunls_ros.commands.terminal import Progress


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the tracks file to write")
    add_source_options(parser)


def main(arguments: Namespace) -> None:
    from cunls_ros.commands.recording import FaultPrinter, create_source, run_with_progress
    from cunls_ros.io.tracks import write_tracks
    from cunls_ros.pipeline import RecordingPipeline

    sequence, settings = open_source(arguments, arguments.source)
    # The odometry runs too, since its inlier masks decide which tracks are dropped.
    pipeline = RecordingPipeline(create_source(sequence, settings), settings.device, settings, settings)
    with Progress() as progress:
        frames = run_with_progress(pipeline, sequence, None, progress)
        write_tracks(arguments.out, FaultPrinter().monitor_pipeline(pipeline, frames))
        print(f"tracks in {arguments.out}")
