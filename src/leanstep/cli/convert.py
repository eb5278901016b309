"""`leanstep convert`: rewrite an optimizer's checkpoint for another library, or at another width."""

import argparse
from pathlib import Path
from typing import Any

from leanstep.checkpoint import files, survey
from leanstep.cli import conversion, output
from leanstep.cli.errors import UsageError
from leanstep.cli.saved import Saved, as_usage_errors, find_reader
from leanstep.integrations.choice import find_class

SUMMARY = "Rewrite an optimizer's checkpoint for torch, bitsandbytes or leanstep. It needs no model."

_WIDTHS = {"torch": [32], "bitsandbytes": [8, 32], "leanstep": [4, 8, 16, 32]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a file, or a Trainer checkpoint's folder")
    parser.add_argument(
        "out", type=Path, metavar="OUT", help="a file or, for a folder, a new folder to resume from"
    )
    parser.add_argument(
        "--to", required=True, type=str.lower, choices=_WIDTHS, help="the library that is to load it"
    )
    parser.add_argument(
        "--state-bits", type=int, metavar="N", help="default: the present width if it is quantized, else 8"
    )
    parser.add_argument(
        "--optimizer", metavar="NAME", help="the algorithm, such as Lion, if `leanstep inspect` misjudges it"
    )


def run(arguments: argparse.Namespace) -> None:
    widths = _WIDTHS[arguments.to]
    if arguments.state_bits not in (None, *widths):
        raise UsageError(
            f"{arguments.to} has no state of {arguments.state_bits} bits. Leave --state-bits out, or give "
            f"{' or '.join(map(str, widths))}."
        )
    with as_usage_errors():
        cls = None if arguments.optimizer is None else find_class(arguments.optimizer)
        file = files.locate(arguments.file)
        output.check_destination(arguments.file, file, arguments.out)
        content = files.load(file)
        found = files.state_dicts(content, file)
        lines = [_convert(Saved(x, file, place), cls, arguments) for place, x in found.items()]
        output.write(content, arguments.file, file, arguments.out)
    print(*lines, f"Wrote {arguments.out}", sep="\n")


def _convert(saved: Saved, cls: Any, arguments: argparse.Namespace) -> str:
    """Replace the state dict's contents, and say what was done."""
    before = survey.count_bytes(saved.state_dict)
    with saved.naming():
        cls = cls or find_reader(saved)
        if cls is None:
            raise ValueError(
                "No optimizer of leanstep has this state and these options. See them with `leanstep "
                "inspect`, or name the algorithm with --optimizer."
            )
        saved.state_dict.update(conversion.convert(saved, cls, arguments.to, arguments.state_bits))
    after = survey.count_bytes(saved.state_dict)
    return f"{cls.__name__}: {before:,} bytes of state from {saved.library}, {after:,} for {arguments.to}"
