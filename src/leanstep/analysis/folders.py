"""A folder holds the latest run's results. Those of earlier runs move to subfolders, and are never lost."""

import contextlib
import gc
import hashlib
import itertools
import os
import re
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from leanstep.analysis import files

DRIFT = re.compile(re.escape(files.DRIFT))
TABLES = re.compile(rf"(group\d+_)?\d+(_\d+)+_({'|'.join(files.TABLES.values())})\.pkl")
"""The two kinds of results, by the names of their files: the observer's and AnalysisAdam's."""

_EARLIER = re.compile(r"earlier-(\d+)")


def earlier_runs(path: Path) -> list[Path]:
    """The subfolders that hold earlier runs, the latest last."""
    numbers = {child: int(match[1]) for child in _children(path) if (match := _EARLIER.fullmatch(child.name))}
    return sorted(numbers, key=numbers.__getitem__)


def _children(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else []


def _results(path: Path, kind: re.Pattern[str]) -> list[Path]:
    return [child for child in _children(path) if kind.fullmatch(child.name)]


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _digest(path: Path) -> bytes:
    return hashlib.sha256(_contents(path)).digest()


def _set_aside(path: Path, results: Iterable[Path]) -> Path:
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

    Taking a folder sets aside the results in it, and their run, if it is still alive, goes on in the
    subfolder. Only runs of different kinds that start together share one. Other ranks than 0 do nothing.
    """

    def __init__(self, argument: str, given: str | os.PathLike[str], kind: re.Pattern[str]) -> None:
        self.given = given
        self._path = files.check_folder(argument, given).resolve()
        self._kind = kind
        self._written: set[str] = set()
        self._last: tuple[str, bytes] | None = None  # the name and digest of the file written last
        if files.is_writer():
            self._take()

    def _others(self) -> list["Folder"]:
        """The live runs of this process in the same folder."""
        return [other for other in _LIVE if other._path.is_dir() and other._path.samefile(self._path)]

    def _take(self) -> None:
        if self._others():
            gc.collect()  # an optimizer and its observer refer to each other
        rivals = [other for other in self._others() if other._kind == self._kind or other._written]
        old = [*_results(self._path, DRIFT), *_results(self._path, TABLES)]
        if rivals:
            _warn_of_sharing(self._path, "the first moves to a subfolder named earlier-N")
        if old or rivals:
            subfolder = _set_aside(self._path, old)
            for rival in rivals:
                rival._path = subfolder
        _LIVE.add(self)

    def _avoid_other_processes(self) -> None:
        """Follow our files if another process has set them aside, or else set aside what it has written."""
        if self._last and _digest(self._path / self._last[0]) != self._last[1]:
            name, digest = self._last
            for subfolder in reversed(earlier_runs(self._path)):
                if _digest(subfolder / name) == digest:
                    _warn_of_sharing(self._path, f"this one goes on in {subfolder}")
                    self._path = subfolder
                    return
            self._written.discard(name)
        if foreign := [file for file in _results(self._path, self._kind) if file.name not in self._written]:
            subfolder = _set_aside(self._path, foreign)
            _warn_of_sharing(self._path, f"the other's results were moved to {subfolder}")

    def save(self, values: Mapping[str, Any]) -> None:
        """Write each value to the file of its name."""
        if not (values and files.is_writer()):
            return
        self._avoid_other_processes()
        for name, value in values.items():
            files.save(value, self._path / name)
            self._written.add(name)
            self._last = name, _digest(self._path / name)

    def release(self) -> None:
        _LIVE.discard(self)


_LIVE: weakref.WeakSet[Folder] = weakref.WeakSet()
