"""The files that the analysis writes and reads."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import distributed

DRIFT = "drift.pt"
DRIFT_FORMAT = 1
PAGE = "report.html"
PAGE_TITLE = "<title>leanstep report</title>"
TABLES = {"abserrors": "abserr", "relerrors": "relerr", "counts": "counts"}
"""Each table's key in the state, and the last word of its file's name."""


def is_writer() -> bool:
    """Only rank 0 writes."""
    return not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank())


def replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Write a file atomically: a reader, or a killed process, never finds or leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            write(file)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol of a file that then fails anyway
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails with any type of exception
        raise damaged(path, type(error).__name__) from None


def damaged(path: Path, why: str) -> ValueError:
    return ValueError(f"{path} is missing or damaged ({why}). Restore it, or run the analysis again.")
