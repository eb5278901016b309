"""`leanstep run`: run a command so that its memory-saving optimizers are ours."""

import argparse
import contextlib
import getpass
import os
import tempfile

from leanstep.cli.errors import UsageError
from leanstep.integrations.choice import check_choice
from leanstep.launcher import supervisor
from leanstep.launcher.settings import Settings

SUMMARY = "Run a training command with leanstep in place of bitsandbytes' and Trainer's low-bit optimizers."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--optimizer NAME] [--set KEY=VALUE]... -- COMMAND..."
    parser.add_argument(
        "--optimizer", metavar="NAME", help="a class of leanstep, such as AdamW, in place of Trainer's choice"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a keyword argument for the optimizer, such as state_bits=4; may be repeated",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")


def run(arguments: argparse.Namespace) -> None:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command:
        raise UsageError("give a command, as in: leanstep run -- python train.py")
    settings = Settings(arguments.optimizer, arguments.set)
    try:
        check_choice(settings.optimizer, settings.options)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    supervisor.take_over(command, settings.added_to(_users_environment()))


def _users_environment() -> dict[str, str]:
    """The environment without the default cache folder that torch writes there when it is imported."""
    environment = dict(os.environ)
    with contextlib.suppress(KeyError, OSError):  # the variable is not set, or the user has no name
        default = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        if environment["TORCHINDUCTOR_CACHE_DIR"] == default:
            del environment["TORCHINDUCTOR_CACHE_DIR"]
    return environment
