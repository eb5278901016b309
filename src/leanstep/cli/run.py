"""`leanstep run`: run a command so that its memory-saving optimizers are ours."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from leanstep.cli.errors import UsageError
from leanstep.integrations import choice
from leanstep.launcher import process
from leanstep.launcher.settings import Settings

SUMMARY = "Run a training command with leanstep in place of bitsandbytes' and Trainer's low-bit optimizers."

_NOTHING_REPLACED = (
    "leanstep run: warning: no optimizer was replaced. Name a low-bit one in the trainer's settings, such as "
    "optim=adamw_8bit, or add --optimizer AdamW. The command must pass PYTHONPATH on to Python, and not start "
    "it with -E, -I or -S."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--optimizer NAME] [--set KEY=VALUE] ... -- COMMAND ..."
    parser.add_argument(
        "--optimizer", metavar="NAME", help="a class of leanstep to use whatever Trainer's optim is, such as AdamW"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option for the optimizer, such as state_bits=4; may be repeated",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command and its arguments")


def run(arguments: argparse.Namespace) -> None:
    environment = dict(os.environ)  # torch adds variables of its own when an optimizer is built
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command:
        raise UsageError("give a command, as in: leanstep run -- python train.py")
    try:
        options = choice.parse_options(arguments.set)
        choice.check_choice(arguments.optimizer, options)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    with tempfile.TemporaryDirectory(prefix="leanstep-run-") as folder:
        marker = Path(folder, "replaced")
        settings = Settings(arguments.optimizer, options, str(marker))
        try:
            status = process.run_to_end(command, settings.added_to(environment))
        except OSError as error:
            print(
                f"leanstep run: cannot start {command[0]!r}: {error.strerror}. Give a program and then each "
                "argument as its own word, as in: leanstep run -- python train.py",
                file=sys.stderr,
            )
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as shells do
        if not marker.exists():
            print(_NOTHING_REPLACED, file=sys.stderr)
    process.exit_with(status)
