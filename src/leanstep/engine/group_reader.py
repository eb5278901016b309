"""Read the groups of a step. With many groups that is much of a step, so the last reading is reused."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from operator import eq, is_, itemgetter
from typing import TYPE_CHECKING, Any

from leanstep.checkpoint import CODE_KEY
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import HyperparamSpec, Options, is_immutable

if TYPE_CHECKING:
    from leanstep._compat.group_snapshot import GroupSnapshot

_MANY = 32
"""With fewer groups, a native comparison does not repay loading Numba."""

Sources = list[dict[str, Any]]


def _take_snapshot(sources: Sources) -> "GroupSnapshot | None":
    try:
        from leanstep._compat.group_snapshot import GroupSnapshot

        return GroupSnapshot(sources)
    except Exception:  # imports and compilers fail with any type of exception
        return None


def _rare_options(sources: Sources, spec: HyperparamSpec) -> list[list[Any]]:
    """Those that a group may lack, each for every group."""
    return [list(map(dict.get, sources, itertools.repeat(key))) for key in (CODE_KEY, *spec.if_on)]


class _Reading:
    """Groups as they were parsed, and the options that they had. It raises KeyError if one is missing."""

    def __init__(self, groups: Groups, spec: HyperparamSpec, backend: str) -> None:
        self.groups = groups
        self.shared = len(groups), backend, spec.rule
        self.options = tuple(map(spec.all_but_lr, groups.sources))
        self._rare_options = _rare_options(groups.sources, spec)
        self._snapshot: GroupSnapshot | None = None
        self._comparisons = 0
        """Those that were made in Python."""

    def lrs_if_unchanged(self, sources: Sources, spec: HyperparamSpec) -> Sequence[float] | None:
        if self._snapshot and (found := self._snapshot.lrs_if_unchanged(sources)):
            return found
        self._snapshot = None
        try:
            lrs = list(map(itemgetter("lr"), sources))
            if set(map(type, lrs)) != {float} or not self._is_equal(sources, spec):
                return None
        except (KeyError, TypeError, ValueError, RuntimeError):  # a key is gone, or an array cannot compare
            return None
        # A program that writes a key of its own at every step spoils each snapshot, so they get ever rarer.
        self._comparisons += 1
        if len(sources) >= _MANY and self._comparisons.bit_count() == 1:
            self._snapshot = _take_snapshot(sources)
        return lrs

    def _is_equal(self, sources: Sources, spec: HyperparamSpec) -> bool:
        return (
            all(map(is_, sources, self.groups.sources))
            and all(map(is_, map(itemgetter("params"), sources), self.groups.members))
            and all(map(eq, map(spec.all_but_lr, sources), self.options))
            and _rare_options(sources, spec) == self._rare_options
        )


class GroupReader:
    def __init__(self) -> None:
        self._last: _Reading | None = None

    def read(self, sources: Sources, spec: HyperparamSpec, defaults: Options) -> Groups:
        """The groups as they stand. If only learning rates have changed, the last result is updated."""
        last = self._last
        if last and last.shared == (len(sources), defaults["backend"], spec.rule):
            lrs = last.lrs_if_unchanged(sources, spec)
            if lrs and math.isfinite(sum(lrs)):
                last.groups.set_lrs(lrs)
                return last.groups
        groups = Groups(
            Group(source, number, source["params"], *spec.configure(source, defaults))
            for number, source in enumerate(sources)
        )
        self._last = None
        with contextlib.suppress(KeyError):
            reading = _Reading(groups, spec, defaults["backend"])
            self._last = reading if is_immutable(reading.options) else None
        return groups
