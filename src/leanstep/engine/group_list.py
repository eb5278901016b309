"""The groups of a step, in the form that is quickest with hundreds of them."""

import itertools
from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import max_norm


class Groups(list[Group]):
    """Groups, with their fields as columns."""

    __slots__ = "_agree_on_max_norm", "_hyperparams", "_numbers", "_table", "configs", "members", "sources"

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        super().__init__(groups)
        self.sources = [group.source for group in self]
        self.members = [group.params for group in self]
        self.configs = [group.config for group in self]
        self._hyperparams = [group.hyperparams for group in self]
        self._numbers = list(range(len(self)))
        self._table: array[float] | None = None
        """All hyperparameters end to end, once several groups have been reused. Empty if they do not fit."""
        self._agree_on_max_norm = False

    def check_max_norm(self) -> None:
        if not self._agree_on_max_norm:
            max_norm(self.sources)
            self._agree_on_max_norm = True

    def _fit_table(self) -> bool:
        """Whether each group has equally many hyperparameters, and only floats after its lr."""
        kinds = {type(value) for own in self._hyperparams for value in own[1:]}
        return kinds <= {float} and len(set(map(len, self._hyperparams))) == 1

    def set_lrs(self, lrs: Sequence[float]) -> None:
        for k, hyperparams in enumerate(self._hyperparams):
            hyperparams[0] = lrs[k]
        if self._table:
            self._table[:: len(self._hyperparams[0])] = array("d", lrs)
        elif self._table is None and len(self) > 1:
            values: Iterable[Any] = itertools.chain.from_iterable(self._hyperparams)
            self._table = array("d", values if self._fit_table() else ())

    def hyperparams(self, numbers: Collection[int]) -> Sequence[float | Tensor]:
        """A copy of those of the groups with these numbers, end to end."""
        if self._table and list(numbers) == self._numbers:
            return self._table[:]
        values: list[float | Tensor] = []
        for k in numbers:
            values += self._hyperparams[k]
        return values
