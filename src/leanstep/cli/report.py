"""`leanstep report`: report on the measurements that the observer or AnalysisAdam saved."""

import argparse
import importlib.util
from pathlib import Path

from leanstep import analysis
from leanstep.analysis import files
from leanstep.cli.errors import UsageError

SUMMARY = "Say which layers can keep low-bit state and gradients, from what observe() or AnalysisAdam saved."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--html", type=Path, metavar="FILE", help="the page (default: DIR/report.html)")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument(
        "--max-error", metavar="E", help="each tensor's update error, as 0.05 or 5%% (default: 10%%)"
    )
    goal.add_argument("--max-bytes", metavar="N", help="a budget for all the state, such as 2e9")


def run(arguments: argparse.Namespace) -> None:
    page = arguments.html or arguments.folder / files.PAGE
    try:
        report = analysis.report(
            arguments.folder, max_error=arguments.max_error, max_bytes=arguments.max_bytes
        )
        print(report)
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("the page needs matplotlib. Run: pip install matplotlib")
        report.write_html(page)
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(
            f"cannot use {error.filename}: {error.strerror}. Check DIR, or choose --html."
        ) from None
    print(f"\nPage: {page}")
