"""Copy options that are set after construction to the group keys that a step reads. The latest write wins.

Such options are the attributes of `optimizer.args`, and synonyms: other names for a group's keys, such as the
"momentum" that a scheduler writes beside "betas".
"""

from collections.abc import Sequence
from typing import Any

from leanstep.bnb.optim.algorithms import Algorithm
from leanstep.engine.hyperparams import Options

ARGS = "optim_bits", "min_8bit_size", "percentile_clipping", "block_wise", "max_unorm", "skip_zeros"


def read_args(args: Any) -> dict[str, Any]:
    """The options that `args` has as attributes."""
    return {name: getattr(args, name) for name in ARGS if hasattr(args, name)}


class Changes:
    """The last seen values of `args` and of the synonyms, which show what has been written since."""

    def __init__(self, args: Any) -> None:
        self._args = read_args(args)
        self._synonyms: dict[tuple[int, str], Any] = {}

    def args_differ(self, args: Any) -> bool:
        return read_args(args) != self._args

    def forget_groups(self) -> None:
        """Call this when the groups are replaced."""
        self._synonyms = {}

    def apply(
        self, algorithm: Algorithm, args: Any, groups: Sequence[dict[str, Any]], defaults: dict[str, Any]
    ) -> None:
        """Bring `groups` and `defaults` up to date, unless one of the new groups is refused."""
        present = read_args(args)
        changed = {name: x for name, x in present.items() if name not in self._args or x != self._args[name]}
        shared = algorithm.translate(defaults, changed)
        updates = [shared | self._changed_synonyms(algorithm, *pair) for pair in enumerate(groups)]
        for group, update in zip(groups, updates, strict=True):
            if update:
                algorithm.spec.configure({**group, **update}, defaults)
        self._args = present
        self._synonyms = {}
        defaults.update(shared)
        for number, (group, update) in enumerate(zip(groups, updates, strict=True)):
            group.update(update)
            for name in filter(group.__contains__, algorithm.synonyms):
                group[name] = algorithm.value_of(group, name)
                self._synonyms[number, name] = group[name]

    def _changed_synonyms(self, algorithm: Algorithm, number: int, group: Options) -> dict[str, Any]:
        """The values that were written to this group's synonyms, under the keys that a step reads."""
        written = {
            name: group[name]
            for name in filter(group.__contains__, algorithm.synonyms)
            if (number, name) not in self._synonyms or group[name] != self._synonyms[number, name]
        }
        return algorithm.translate(group, written)
