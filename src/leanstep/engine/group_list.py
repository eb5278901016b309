"""The groups of a step, in the form that is quickest with hundreds of them."""

import functools
import itertools
from array import array
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import max_norm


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
        self._agree_on_max_norm = False

    def check_max_norm(self) -> None:
        if not self._agree_on_max_norm:
            max_norm(self.sources)
            self._agree_on_max_norm = True

    @functools.cached_property
    def _fit_table(self) -> bool:
        """Whether each group has equally many hyperparameters, and only floats after its lr."""
        kinds = {type(value) for own in self._hyperparams for value in own[1:]}
        return kinds <= {float} and len(set(map(len, self._hyperparams))) == 1

    def set_lrs(self, lrs: Sequence[float]) -> None:
        for hyperparams, lr in zip(self._hyperparams, lrs, strict=True):
            hyperparams[0] = lr
        if self._table:
            self._table[:: len(self._hyperparams[0])] = array("d", lrs)
        elif len(self) > 1 and self._fit_table:
            self._table = array("d", itertools.chain.from_iterable(self._hyperparams))  # type: ignore[arg-type]

    def hyperparams(self, numbers: Collection[int]) -> Sequence[float | Tensor]:
        """A copy of those of the groups with these numbers, end to end."""
        if self._table and list(numbers) == self._numbers:
            return self._table[:]
        values: list[float | Tensor] = []
        for k in numbers:
            values += self._hyperparams[k]
        return values
