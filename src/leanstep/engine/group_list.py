"""The groups of a step. With many groups, reading them is much of a step, so the last reading is reused."""

import functools
import itertools
import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from operator import eq, is_, itemgetter
from typing import Any

from torch import Tensor

from leanstep.checkpoint import CODE_KEY
from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import HyperparamSpec, Options, is_immutable


class Groups(list[Group]):
    """Groups, with their fields as columns."""

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        super().__init__(groups)
        self.sources = [group.source for group in self]
        self.members = [group.params for group in self]
        self.configs = [group.config for group in self]
        self._hyperparams = [group.hyperparams for group in self]
        self._numbers = list(range(len(self)))
        self._table: array[float] | None = None
        """All hyperparameters, end to end. It is kept once the groups have been reused."""

    @functools.cached_property
    def _fit_table(self) -> bool:
        """Whether each group has equally many hyperparameters, and only floats after its lr."""
        kinds = {type(value) for own in self._hyperparams for value in own[1:]}
        return kinds <= {float} and len(set(map(len, self._hyperparams))) == 1

    def set_lrs(self, lrs: list[float]) -> None:
        for hyperparams, lr in zip(self._hyperparams, lrs, strict=True):
            hyperparams[0] = lr
        if self._table:
            self._table[:: len(self._hyperparams[0])] = array("d", lrs)
        elif self._fit_table:
            self._table = array("d", itertools.chain.from_iterable(self._hyperparams))  # type: ignore[arg-type]

    def hyperparams(self, numbers: Collection[int]) -> Sequence[float | Tensor]:
        """A copy of those of the groups with these numbers, end to end."""
        if self._table and list(numbers) == self._numbers:
            return self._table[:]
        values: list[float | Tensor] = []
        for k in numbers:
            values += self._hyperparams[k]
        return values


class GroupReader:
    def __init__(self) -> None:
        self._groups = Groups()
        self._options: list[tuple[Any, ...]] = []
        """Of each group, all but its lr and the options that it may lack."""
        self._facts: Any = None

    def read(self, sources: list[dict[str, Any]], spec: HyperparamSpec, defaults: Options) -> Groups:
        """The groups as they stand. If only learning rates have changed, the last result is updated."""
        try:
            rare = [list(map(dict.get, sources, itertools.repeat(key))) for key in (CODE_KEY, *spec.if_on)]
            facts = len(sources), rare, defaults["backend"], spec.rule
            lrs = list(map(itemgetter("lr"), sources))
            are_numbers = set(map(type, lrs)) == {float} and math.isfinite(sum(lrs))
            if are_numbers and facts == self._facts and self._are_as_before(sources, spec):
                self._groups.set_lrs(lrs)
                return self._groups
            options = list(map(spec.all_but_lr, sources))
        except (KeyError, TypeError, ValueError, RuntimeError):  # a key is gone, or an array cannot compare
            facts = None
            options = []
        self._groups = Groups(
            Group(source, number, source["params"], *spec.configure(source, defaults))
            for number, source in enumerate(sources)
        )
        self._options = options
        self._facts = facts if is_immutable(tuple(options)) else None
        return self._groups

    def _are_as_before(self, sources: list[dict[str, Any]], spec: HyperparamSpec) -> bool:
        return (
            all(map(is_, sources, self._groups.sources))
            and all(map(is_, map(itemgetter("params"), sources), self._groups.members))
            and all(map(eq, map(spec.all_but_lr, sources), self._options))
        )
