"""The `leanstep` command."""

import argparse
from collections.abc import Sequence

from leanstep import __version__
from leanstep.cli import check, compare, convert, estimate, inspect, report, run
from leanstep.cli.errors import UsageError

_COMMANDS = {
    "check": check,
    "compare": compare,
    "convert": convert,
    "estimate": estimate,
    "inspect": inspect,
    "report": report,
    "run": run,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="leanstep", description="Memory-efficient PyTorch optimizers.")
    parser.add_argument("--version", action="version", version=f"leanstep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    arguments = parser.parse_args(argv)
    try:
        _COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        parser.exit(2, f"leanstep {arguments.command}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\nInterrupted.\n")
