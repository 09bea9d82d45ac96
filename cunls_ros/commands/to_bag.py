"""Write a recording as a ROS 2 bag, with CameraInfo, static TF and ground truth."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from cunls_ros.commands.options import SOURCE_HELP, add_source_options, open_source
from cunls_ros.commands.terminal import Progress, print_message


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("bag", type=Path, metavar="BAG", help="the rosbag2 directory to create")
    add_source_options(parser, has_device=False)


def main(arguments: Namespace) -> None:
    from cunls_ros.io.bag_writer import write_bag
    from cunls_ros.io.messages import generate_messages

    sequence, _ = open_source(arguments, arguments.source)
    drop_counts: list[int] = []
    with Progress() as progress:
        messages = generate_messages(sequence, lambda _, count: drop_counts.append(count))
        stream = progress.iterate(messages, sequence.frame_count, get_size=lambda item: int(item[0] == "/left/image"))
        write_bag(arguments.bag, sequence, stream)
        if drop_counts:
            print_message(
                "fault", f"{sum(drop_counts)} frames were dropped: their stamps are zero, repeated or out of order"
            )
        print(f"bag in {arguments.bag}")
