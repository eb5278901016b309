"""The groups of a step. With many groups, reading them is much of a step, so the last reading is reused."""

import itertools
import math
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from leanstep.checkpoint import CODE_KEY
from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import HyperparamSpec, Options, is_immutable


class Groups(list[Group]):
    """Groups, with their fields as columns."""

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        super().__init__(groups)
        self.members = [group.params for group in self]
        self.configs = [group.config for group in self]
        self.hyperparams = [group.hyperparams for group in self]


class GroupReader:
    def __init__(self) -> None:
        self._groups = Groups()
        self._facts: Any = None

    def read(self, sources: list[dict[str, Any]], spec: HyperparamSpec, defaults: Options) -> Groups:
        """The groups as they stand. If only learning rates have changed, the last result is updated."""
        try:
            identities = [*map(id, sources), *map(id, map(itemgetter("params"), sources))]
            rare = [list(map(dict.get, sources, itertools.repeat(key))) for key in (CODE_KEY, *spec.if_on)]
            facts = list(map(spec.all_but_lr, sources)), rare, identities, defaults["backend"], spec.rule
            lrs = list(map(itemgetter("lr"), sources))
            if facts == self._facts and set(map(type, lrs)) == {float} and math.isfinite(sum(lrs)):
                for hyperparams, lr in zip(self._groups.hyperparams, lrs, strict=True):
                    hyperparams[0] = lr
                return self._groups
        except (KeyError, TypeError, ValueError, RuntimeError):  # a key is gone, or an array cannot compare
            facts = None
        self._groups = Groups(
            Group(source, number, source["params"], *spec.configure(source, defaults))
            for number, source in enumerate(sources)
        )
        self._facts = facts if facts and is_immutable(tuple(facts[0])) else None
        return self._groups
