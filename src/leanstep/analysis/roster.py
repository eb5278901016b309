"""Which parameters the observer follows, and what they are called."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep.analysis import names
from leanstep.state import sharding
from leanstep.state.config import HALVES
from leanstep.state.schema import local_real_view


class Followed(NamedTuple):
    """A parameter's current properties. `number` identifies it for as long as it keeps its shape."""

    number: int
    shape: tuple[int, ...]
    size: int
    """How many of its real numbers this rank holds."""
    device: torch.device
    dtype: torch.dtype


class Roster:
    def __init__(self, model: nn.Module | None, known: Mapping[Tensor, str]) -> None:
        self.followed: dict[Tensor, Followed] = {}
        self._model = model
        self._numbers = itertools.count()
        self._model_names = {param: [name] for param, name in known.items()}
        self._last_names: dict[Tensor, str] = {}

    def update(self, params: Iterable[Tensor], read_names: bool) -> bool:
        """Follow those of the optimizer's `params` that may step. Return whether anything has changed."""
        params = list(params)
        if not read_names and self._current(params) == self.followed:
            return False
        if self._model is not None:
            self._model_names = {}
            for name, weight in self._model.named_parameters(remove_duplicate=False):
                self._model_names.setdefault(weight, []).append(name)  # a tied parameter has several names
        current = self._current(params)
        taken = {names.unwrapped(self._model_names[p][0]) for p in current if p in self._model_names}
        for param in current.keys() - self._model_names.keys():
            if names.unwrapped(self._last_names.get(param, "")) in taken:  # another parameter has replaced it
                del current[param]
        for param, entry in current.items():
            if entry.number < 0:
                current[param] = entry._replace(number=next(self._numbers))
        self._last_names = {param: self._name(param, entry) for param, entry in current.items()}
        changed = current != self.followed
        if changed:
            self.followed = current
        return changed

    def _name(self, param: Tensor, entry: Followed) -> str:
        if param in self._model_names:
            return self._model_names[param][0]
        return self._last_names.get(param, f"unnamed {entry.number}")

    def _current(self, params: list[Tensor]) -> dict[Tensor, Followed]:
        """The parameters to follow now. A new or reshaped parameter has the number −1."""
        wanted = (
            param
            for param in params
            if param in self.followed
            or param.grad is not None
            or (param.requires_grad and param in self._model_names)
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
        """The entries of drift.pt that describe the model and these followed parameters."""
        entries = [self.followed[param] for param in params]
        return {
            "names": [self._last_names[param] for param in params],
            "sizes": [math.prod(entry.shape) * (2 if entry.dtype.is_complex else 1) for entry in entries],
            "halves": [entry.dtype in HALVES for entry in entries],
            "shapes": [None if sharding.is_flat_shard(p) else list(self.followed[p].shape) for p in params],
            "aliases": [self._model_names.get(param, []) for param in params],
            "model": [name for own in self._model_names.values() for name in own],
        }
