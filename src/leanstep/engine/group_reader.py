"""Read the groups of a step. With many groups that is much of a step, so the last reading is reused."""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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


class _Reading:
    """Groups as they were parsed, with the key that each had."""

    __slots__ = "_comparisons", "_snapshot", "groups", "keys", "spec"

    def __init__(self, groups: Groups, spec: HyperparamSpec, defaults: Options) -> None:
        self.groups = groups
        self.spec = spec
        self.keys = tuple(spec.key(source, defaults) for source in groups.sources)
        self._snapshot: GroupSnapshot | None = None
        self._comparisons = 0
        """Those that were made in Python."""

    def lrs_if_unchanged(self, sources: Sources, defaults: Options) -> Sequence[float] | None:
        if self._snapshot and (lrs := self._snapshot.lrs_if_unchanged(sources)):
            # The defaults are in every key, and in no snapshot.
            return lrs if self.spec.key(sources[0], defaults) == self.keys[0] else None
        self._snapshot = None
        lrs = self._compare(sources, defaults)
        # A program that writes a key of its own at every step spoils each snapshot, so they get ever rarer.
        self._comparisons += 1
        if lrs and len(lrs) >= _MANY and self._comparisons.bit_count() == 1:
            self._snapshot = _take_snapshot(sources)
        return lrs

    def _compare(self, sources: Sources, defaults: Options) -> list[float] | None:
        if len(sources) != len(self.keys):
            return None
        lrs = []
        try:
            for k, source in enumerate(sources):
                group = self.groups[k]
                lr = source["lr"]
                is_same = source is group.source and source["params"] is group.params and type(lr) is float
                if not (is_same and self.spec.key(source, defaults) == self.keys[k]):
                    return None
                lrs.append(lr)
        except (KeyError, TypeError, ValueError, RuntimeError):  # one is gone, or an array cannot compare
            return None
        return lrs


class GroupReader:
    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: _Reading | None = None

    def read(self, sources: Sources, spec: HyperparamSpec, defaults: Options) -> Groups:
        """The groups as they stand. If only learning rates have changed, the last result is updated."""
        if (last := self._last) and last.spec is spec:
            lrs = last.lrs_if_unchanged(sources, defaults)
            if lrs and math.isfinite(sum(lrs)):
                last.groups.set_lrs(lrs)
                return last.groups
        groups = Groups(
            Group(source, number, source["params"], *spec.configure(source, defaults))
            for number, source in enumerate(sources)
        )
        self._last = None
        with contextlib.suppress(KeyError):
            reading = _Reading(groups, spec, defaults)
            self._last = reading if is_immutable(reading.keys) else None
        return groups
