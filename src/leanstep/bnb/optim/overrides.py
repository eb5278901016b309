"""Find the options of single parameters, in our GlobalOptimManager and in that of bitsandbytes."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from leanstep.bnb.optim.algorithms import ALIASES
from leanstep.bnb.optim.manager import GlobalOptimManager
from leanstep.engine.hyperparams import Options


def _managers() -> list[Any]:
    """bitsandbytes' manager if it has been imported, and then our manager, whose overrides win."""
    theirs = getattr(sys.modules.get("bitsandbytes.optim.optimizer"), "GlobalOptimManager", None)
    classes: list[Any] = [theirs] if isinstance(theirs, type) and theirs is not GlobalOptimManager else []
    return [cls.get_instance() for cls in (*classes, GlobalOptimManager)]


def _renamed(config: Options) -> dict[str, Any]:
    return {ALIASES.get(name, name): value for name, value in config.items()}


def _by_module(manager: Any) -> dict[int, Options]:
    found: dict[int, Options] = {}
    for module, name, config in manager.module_weight_config_triple:
        key = id(getattr(module, name, None))
        found[key] = {**found.get(key, {}), **_renamed(config)}
    return found


class Overrides:
    """A view of the managers' current overrides."""

    def __init__(self) -> None:
        tables = (table for manager in _managers() for table in (_by_module(manager), manager.pid2config))
        self._by_id = [table for table in tables if table]
        # bitsandbytes' own index2config is ignored: it repeats pid2config for the last optimizer to step.
        self._by_position = GlobalOptimManager.get_instance().index2config

    def split(self, params: Sequence[Tensor], number: int) -> list[tuple[Options, Sequence[Tensor]]]:
        """Each distinct override in this group, unchecked and under our names, with its parameters."""
        ids = set(map(id, params)) if self._by_id else set()
        overridden = set().union(*(table.keys() & ids for table in self._by_id))
        if not (overridden or self._by_position):
            return [({}, params)]
        parts: dict[Hashable, tuple[Options, list[Tensor]]] = {}
        for position, param in enumerate(params):
            key: Hashable = ()
            config = {}
            if self._by_position or id(param) in overridden:
                found = self._by_position.get((number, position)), *(x.get(id(param)) for x in self._by_id)
                config = {name: x for each in found if each for name, x in _renamed(each).items()}
                key = tuple((name, x if isinstance(x, Hashable) else repr(x)) for name, x in config.items())
            parts.setdefault(key, (config, []))[1].append(param)
        return list(parts.values()) or [({}, params)]
