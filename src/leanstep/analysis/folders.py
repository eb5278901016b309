"""A folder holds the latest run's results. Earlier results move to subfolders, and are never lost."""

import contextlib
import functools
import gc
import hashlib
import itertools
import os
import re
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from leanstep.analysis import files

DRIFT = re.compile(re.escape(files.DRIFT))
TABLES = re.compile(rf"(group\d+_)?\d+(_\d+)+_({'|'.join(files.TABLES.values())})\.pkl")
"""The two kinds of results, by the names of their files: the observer's and AnalysisAdam's."""

_EARLIER = re.compile(r"earlier-\d+")


def _matching(path: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [child for child in path.iterdir() if pattern.fullmatch(child.name)] if path.is_dir() else []


def earlier_runs(path: Path) -> list[Path]:
    """The subfolders that hold earlier runs, the latest last."""
    return sorted(_matching(path, _EARLIER), key=lambda child: int(child.name.removeprefix("earlier-")))


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _digest(path: Path) -> bytes:
    return hashlib.sha256(_contents(path)).digest()


def _move_to_subfolder(path: Path, results: Iterable[Path]) -> Path:
    """Move these files of the folder, and the page that shows them, to a new subfolder."""
    for number in itertools.count(1):
        subfolder = path / f"earlier-{number}"
        with contextlib.suppress(FileExistsError):
            subfolder.mkdir()
            break
    page = path / files.PAGE
    pages = [page] if files.PAGE_TITLE.encode() in _contents(page) else []
    for file in [*results, *pages]:
        with contextlib.suppress(FileNotFoundError):  # another process that starts now was quicker
            file.rename(subfolder / file.name)
    return subfolder


def _warn_of_sharing(path: Path, outcome: str) -> None:
    warnings.warn(
        f"Two runs share the folder {path}, so {outcome}. Give each observer or AnalysisAdam a folder of "
        "its own, or end the first before you start the second.",
        stacklevel=2,
    )


class Folder:
    """Where one run writes its `kind` of results, until it is released or garbage-collected.

    A new run moves the folder's old results to a subfolder. If the old run is still alive, it continues
    there. Only runs of different kinds that start together share a folder. Only rank 0 touches the files.
    """

    def __init__(self, argument: str, given: str | os.PathLike[str], kind: re.Pattern[str]) -> None:
        self.given = given
        self._path = Path(given).expanduser()
        self._kind = kind
        self._written: set[str] = set()
        self._last_file: tuple[str, bytes] | None = None  # its name and digest
        try:  # now, so that a bad folder does not end a run hours later
            if files.is_writer():
                self._path.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            cure = f"Give {argument} a writable folder."
            raise ValueError(f"Cannot write to {self._path} ({error.strerror}). {cure}") from None
        self._path = self._path.resolve()
        if files.is_writer():
            self._take()

    def _runs_in_folder(self) -> list["Folder"]:
        """The live runs of this process in the same folder."""
        return [other for other in _LIVE if other._path.is_dir() and other._path.samefile(self._path)]

    def _take(self) -> None:
        if self._runs_in_folder():
            gc.collect()  # an optimizer and its observer refer to each other
        displaced = [run for run in self._runs_in_folder() if run._kind == self._kind or run._written]
        old = [*_matching(self._path, DRIFT), *_matching(self._path, TABLES)]
        if displaced:
            _warn_of_sharing(self._path, "the first moves to a subfolder named earlier-N")
        if old or displaced:
            subfolder = _move_to_subfolder(self._path, old)
            for run in displaced:
                run._path = subfolder
        _LIVE.add(self)

    def _avoid_other_processes(self) -> None:
        """If another process has moved our files, follow them. Otherwise move its files to a subfolder."""
        if self._last_file and _digest(self._path / self._last_file[0]) != self._last_file[1]:
            name, digest = self._last_file
            for subfolder in reversed(earlier_runs(self._path)):
                if _digest(subfolder / name) == digest:
                    _warn_of_sharing(self._path, f"this one goes on in {subfolder}")
                    self._path = subfolder
                    return
            self._written.discard(name)
        if foreign := [file for file in _matching(self._path, self._kind) if file.name not in self._written]:
            subfolder = _move_to_subfolder(self._path, foreign)
            _warn_of_sharing(self._path, f"the other's results were moved to {subfolder}")

    def save(self, values: Mapping[str, Any]) -> None:
        """Write each value to the file of its name."""
        if not (values and files.is_writer()):
            return
        self._avoid_other_processes()
        for name, value in values.items():
            files.replace(self._path / name, functools.partial(torch.save, value))
            self._written.add(name)
            self._last_file = name, _digest(self._path / name)

    def release(self) -> None:
        _LIVE.discard(self)


_LIVE: weakref.WeakSet[Folder] = weakref.WeakSet()
