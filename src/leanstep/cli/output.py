"""Write a converted checkpoint: whole or not at all, and never over its input."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from tqdm import tqdm

from leanstep.analysis.files import replace

_FILE_SUFFIXES = ".pt", ".pth", ".bin", ".ckpt"


def copies_folder(source: Path, out: Path) -> bool:
    """Whether the output is a checkpoint's whole folder, and not only the optimizer's file."""
    return source.is_dir() and out.suffix.lower() not in _FILE_SUFFIXES


def check_destination(source: Path, file: Path, out: Path) -> None:
    """`source` is what the user gave, and `file` is the optimizer's file."""
    is_inside = out.resolve().is_relative_to(source.resolve())
    if is_inside or (out.exists() and out.samefile(file)):
        raise ValueError(f"{out} would change the input, {source}. Choose a path outside it.")
    if not out.parent.is_dir():
        raise ValueError(f"There is no folder {out.parent}. Create it, or choose another path.")
    if copies_folder(source, out):
        if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
            raise ValueError(f"{out} exists already. Name a new folder for the converted checkpoint.")
    elif out.exists() and not out.is_file():
        raise ValueError(f"{out} is not a regular file. Name a file, such as converted.pt.")


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Python's default would end the process at once, and leave a hidden, partial output on the disk."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@_exiting_on_sigterm()
def write(content: Any, source: Path, file: Path, out: Path) -> None:
    if not copies_folder(source, out):
        _save(content, out)
        return
    out = out.resolve()
    partial = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        partial.mkdir()
        _save(content, partial / file.name)
        for entry in tqdm([x for x in source.iterdir() if x != file], "Copying", unit=" files"):
            (shutil.copytree if entry.is_dir() else shutil.copyfile)(entry, partial / entry.name)
        os.replace(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _save(content: Any, path: Path) -> None:
    def save(stream: IO[bytes]) -> None:
        with tqdm.wrapattr(stream, "write", desc="Writing") as counted:
            try:
                torch.save(content, counted)
            except RuntimeError as error:  # torch hides a failed write behind its failure to end the archive
                cause = error.__context__
                raise (
                    cause if isinstance(cause, OSError | SystemExit | KeyboardInterrupt) else error
                ) from None
        stream.flush()
        os.fsync(stream.fileno())

    replace(path, save)
