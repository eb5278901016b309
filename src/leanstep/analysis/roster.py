"""Which parameters the observer follows, and what they are called."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep.analysis import names
from leanstep.engine.config import HALVES
from leanstep.state import sharding
from leanstep.state.schema import local_real_view


class Followed(NamedTuple):
    """A parameter as it is now. The `number` is its own for as long as it keeps its shape."""

    number: int
    shape: tuple[int, ...]
    size: int
    """How many real numbers this rank holds of it."""
    device: torch.device
    dtype: torch.dtype


class Roster:
    def __init__(self, model: nn.Module | None, known: Mapping[Tensor, str]) -> None:
        self.followed: dict[Tensor, Followed] = {}
        self._model = model
        self._numbers = itertools.count()
        self._in_model = {param: [name] for param, name in known.items()}
        self._last_names: dict[Tensor, str] = {}

    def update(self, params: Iterable[Tensor], read_names: bool) -> bool:
        """Follow those of the optimizer's `params` that may step. Return whether anything has changed."""
        params = list(params)
        if not read_names and self._current(params) == self.followed:
            return False
        self._read_names()
        current = self._current(params)
        taken = {names.unwrapped(self._in_model[param][0]) for param in current if param in self._in_model}
        for param in [param for param in current if param not in self._in_model]:
            if names.unwrapped(self._last_names.get(param, "")) in taken:  # another has replaced it
                del current[param]
        for param, entry in current.items():
            if entry.number < 0:
                current[param] = entry._replace(number=next(self._numbers))
        self._last_names = {param: self._name(param, entry) for param, entry in current.items()}
        changed = current != self.followed
        if changed:
            self.followed = current
        return changed

    def _read_names(self) -> None:
        if self._model is not None:
            self._in_model = names.by_parameter(self._model.named_parameters(remove_duplicate=False))

    def _name(self, param: Tensor, entry: Followed) -> str:
        if param in self._in_model:
            return self._in_model[param][0]
        return self._last_names.get(param, f"unnamed {entry.number}")

    def _current(self, params: list[Tensor]) -> dict[Tensor, Followed]:
        """What should be followed now. A newcomer, or a parameter of a new shape, has the number −1."""
        wanted = (
            param
            for param in params
            if param in self.followed
            or param.grad is not None
            or (param.requires_grad and param in self._in_model)
        )
        current = {}
        for param in dict.fromkeys([*wanted, *self.followed]):
            if nn.parameter.is_lazy(param) or not (size := local_real_view(param).numel()):
                continue
            before = self.followed.get(param)
            number = before.number if before and (before.shape, before.size) == (param.shape, size) else -1
            current[param] = Followed(number, tuple(param.shape), size, param.device, param.dtype)
        return current

    def describe(self, params: list[Tensor]) -> dict[str, Any]:
        """What drift.pt says of these followed parameters, and of the model."""
        entries = [self.followed[param] for param in params]
        return {
            "names": [self._last_names[param] for param in params],
            "sizes": [
                torch.Size(entry.shape).numel() * (2 if entry.dtype.is_complex else 1) for entry in entries
            ],
            "halves": [entry.dtype in HALVES for entry in entries],
            "shapes": [
                None if sharding.is_flat_shard(param) else list(entry.shape)
                for param, entry in zip(params, entries, strict=True)
            ],
            "aliases": [self._in_model.get(param, []) for param in params],
            "model": [name for own in self._in_model.values() for name in own],
        }
