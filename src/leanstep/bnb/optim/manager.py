"""Options for single parameters, which `Optimizer1State`, `Optimizer2State` and their subclasses follow."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

from torch import Tensor, nn

from leanstep.bnb.optim.algorithms import ALIASES, parse_override

_Triple = tuple[nn.Module, str, Mapping[str, Any]]
_THEIR_NAMES = {ours: theirs for theirs, ours in ALIASES.items()}


def _checked(config: Mapping[str, Any]) -> dict[str, Any]:
    """A validated copy of the options, under bitsandbytes' names."""
    return {_THEIR_NAMES.get(name, name): value for name, value in parse_override(config).items()}


class _ModuleOverrides(MutableSequence[_Triple]):
    """A list with one (module, parameter's name, options) for each parameter. It keeps no module alive."""

    def __init__(self) -> None:
        self._configs: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()

    def copy(self) -> list[_Triple]:
        return [
            (module, *pair) for module, configs in list(self._configs.items()) for pair in configs.items()
        ]

    def __iter__(self) -> Iterator[_Triple]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __getitem__(self, index: Any) -> Any:
        return self.copy()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        triples = self.copy()
        triples[index] = value
        checked = _ModuleOverrides()
        checked.extend(triples)
        self._configs = checked._configs

    def __delitem__(self, index: Any) -> None:
        for module, name, _ in self[index] if isinstance(index, slice) else [self[index]]:
            del self._configs[module][name]

    def insert(self, index: int, value: _Triple) -> None:
        self.append(value)

    def append(self, value: _Triple) -> None:
        module, name, config = value
        if not isinstance(getattr(module, name, None), Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {name!r}. Check the name.")
        checked = _checked(config)
        configs = self._configs.setdefault(module, {})
        configs[name] = {**configs.get(name, {}), **checked}


class GlobalOptimManager:
    """Get it with `get_instance()`. An override takes precedence over the group and any scheduler.

    An override belongs to the parameter object, applies from the next step, and ends when the parameter is
    freed. An optimizer warns of an override that its algorithm does not use.

    Attributes:
        pid2config: Options by the id of a parameter, from `override_config`.
        module_weight_config_triple: What `register_module_override` was given. `pid2config` overrides it.
        index2config: Options by (number of the group, position in it), for every optimizer. It holds only
            what is written to it directly, and the other two override it.
        uses_config_override: Whether `override_config` has been called. As in bitsandbytes, nothing reads it.
    """

    def __init__(self) -> None:
        raise RuntimeError("There is only one GlobalOptimManager. Call GlobalOptimManager.get_instance().")

    @classmethod
    def get_instance(cls) -> GlobalOptimManager:
        return _INSTANCE

    def initialize(self) -> None:
        """Forget every override."""
        self.pid2config: dict[int, dict[str, Any]] = {}
        self.index2config: dict[tuple[int, int], dict[str, Any]] = {}
        self.uses_config_override = False
        self._by_module = _ModuleOverrides()
        self._references: dict[int, weakref.ref[Tensor]] = {}

    @property
    def module_weight_config_triple(self) -> MutableSequence[_Triple]:
        return self._by_module

    @module_weight_config_triple.setter
    def module_weight_config_triple(self, triples: Iterable[_Triple]) -> None:
        self._by_module[:] = triples

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Do nothing: overrides need no registration."""

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Override one option, or a dict of them, for one parameter or several."""
        if (key is None) == (key_value_dict is None):
            raise ValueError("Give override_config either a key and a value, or key_value_dict.")
        config = _checked(key_value_dict or {} if key is None else {key: value})
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not all(isinstance(param, Tensor) for param in params):
            raise TypeError("override_config takes a parameter or a list of them. Pass module.parameters().")
        self.uses_config_override = True
        for param in params:
            self.pid2config[id(param)] = {**self.pid2config.get(id(param), {}), **config}
            self._forget_when_freed(param)

    def _forget_when_freed(self, param: Tensor) -> None:
        """Python gives the id of a freed tensor to a new one, which must not inherit the override."""
        key = id(param)

        def forget(_: object) -> None:
            self.pid2config.pop(key, None)
            self._references.pop(key, None)

        self._references[key] = weakref.ref(param, forget)

    def register_module_override(self, module: nn.Module, param_name: str, config: Mapping[str, Any]) -> None:
        """Override options for whichever parameter `module` holds under this name at each step."""
        self._by_module.append((module, param_name, config))


_INSTANCE = object.__new__(GlobalOptimManager)
_INSTANCE.initialize()
