"""The `cunls-ros` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from cunls_ros import __version__

# Each is a module in cunls_ros/commands with a docstring for its help, `add_arguments(parser)` and `main(arguments)`.
COMMANDS = ("run", "track", "to-bag", "simulate", "benchmark", "pose-graph", "doctor")
_INTERRUPTED_STATUS = 130


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cunls-ros", description="Visual-inertial odometry and its tools.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"cunls_ros.commands.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 after an error, or 130 after Ctrl-C."""
    if sys.stderr.isatty():  # shows the progress of the first run's compilation
        logging.basicConfig(format="%(message)s")
        logging.getLogger("cunls_ros").setLevel(logging.INFO)
    try:
        arguments = _create_parser().parse_args(argv)
        return int(arguments.main(arguments) or 0)
    except KeyboardInterrupt:
        print("cunls-ros: interrupted", file=sys.stderr)
        return _INTERRUPTED_STATUS
    except (ValueError, OSError, RuntimeError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"cunls-ros: error: {cause}", file=sys.stderr)
        return 1
