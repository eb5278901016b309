"""Options for single parameters, which every `leanstep.bnb` optimizer in the process follows."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from leanstep.bnb.optim.algorithms import parse_override

_by_tensor = WeakIdKeyDictionary()
_by_module: weakref.WeakKeyDictionary[nn.Module, dict[str, dict[str, Any]]] = weakref.WeakKeyDictionary()


def overrides() -> dict[int, Mapping[str, Any]]:
    """The overridden options of each living parameter, by its id."""
    found: dict[int, Mapping[str, Any]] = {}
    for module, configs in list(_by_module.items()):
        for name, config in configs.items():
            key = id(getattr(module, name, None))
            found[key] = {**found.get(key, {}), **config}
    for param, config in list(_by_tensor.items()):
        found[id(param)] = {**found.get(id(param), {}), **config}
    return found


class GlobalOptimManager:
    """Get it with `get_instance()`. An override beats the group's value, and so a scheduler's.

    Overrides follow the parameter itself, act from the next step, and end with its life.
    """

    def __init__(self) -> None:
        raise RuntimeError("There is only one GlobalOptimManager. Call GlobalOptimManager.get_instance().")

    @classmethod
    def get_instance(cls) -> GlobalOptimManager:
        return _INSTANCE

    def initialize(self) -> None:
        """Forget every override."""
        _by_tensor.clear()
        _by_module.clear()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Harmless: overrides need no registration, so this does nothing."""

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
        config = parse_override(key_value_dict or {} if key is None else {key: value})
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not all(isinstance(param, Tensor) for param in params):
            raise TypeError("override_config takes a parameter or a list of them. Pass module.parameters().")
        for param in params:
            _by_tensor[param] = {**_by_tensor.get(param, {}), **config}

    def register_module_override(self, module: nn.Module, param_name: str, config: Mapping[str, Any]) -> None:
        """Override options for whichever parameter `module` holds under this name at each step."""
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}. Check the name.")
        parsed, configs = parse_override(config), _by_module.setdefault(module, {})
        configs[param_name] = {**configs.get(param_name, {}), **parsed}


_INSTANCE = object.__new__(GlobalOptimManager)
