"""Options that are set after construction, in places where a step does not look.

Those are the attributes of `optimizer.args`, and a group's keys under another name, such as the "momentum"
that a scheduler writes beside "betas". A step reads only the groups' own keys, so each change is copied
there, and the latest write wins.
"""

from collections.abc import Callable, Sequence
from typing import Any

from leanstep.bnb.optim.algorithms import Algorithm
from leanstep.engine.hyperparams import Options

ARGS = "optim_bits", "min_8bit_size", "percentile_clipping", "block_wise", "max_unorm", "skip_zeros"


def read_args(args: Any) -> dict[str, Any]:
    """The options that `args` has as attributes."""
    return {name: getattr(args, name) for name in ARGS if hasattr(args, name)}


class Changes:
    """Remembers the values that it last saw, to tell which have been written since."""

    def __init__(self, args: Any) -> None:
        self._args = read_args(args)
        self._synonyms: dict[tuple[int, str], Any] = {}

    def args_differ(self, args: Any) -> bool:
        return read_args(args) != self._args

    def forget_groups(self) -> None:
        """Call this when the groups are replaced."""
        self._synonyms = {}

    def apply(
        self,
        algorithm: Algorithm,
        args: Any,
        groups: Sequence[dict[str, Any]],
        defaults: dict[str, Any],
        check: Callable[[Options], Any],
    ) -> None:
        """Bring `groups` and `defaults` up to date, unless `check` refuses one of the new groups."""
        present = read_args(args)
        changed = {name: x for name, x in present.items() if name not in self._args or x != self._args[name]}
        shared = algorithm.translate(defaults, changed)
        updates = [{**shared, **self._written(algorithm, *pair)} for pair in enumerate(groups)]
        for group, update in zip(groups, updates, strict=True):
            if update:
                check({**group, **update})
        self._args = present
        self._synonyms = {}
        defaults.update(shared)
        for number, (group, update) in enumerate(zip(groups, updates, strict=True)):
            group.update(update)
            for name in filter(group.__contains__, algorithm.synonyms):
                group[name] = algorithm.value_of(group, name)
                self._synonyms[number, name] = group[name]

    def _written(self, algorithm: Algorithm, number: int, group: Options) -> Options:
        """What has been written to this group under other names, under its own."""
        written = {
            name: group[name]
            for name in filter(group.__contains__, algorithm.synonyms)
            if (number, name) not in self._synonyms or group[name] != self._synonyms[number, name]
        }
        return algorithm.translate(group, written)
