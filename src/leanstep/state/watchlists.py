"""Which of a state's tensors are watched for edits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.rule.kinds import Slot
from leanstep.state.layout import scale_key
from leanstep.state.schema import local_real_view
from leanstep.state.tensors import is_plain

Slots = Mapping[str, Slot]


class View(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    storage_bytes: int


class Watchlist(NamedTuple):
    """What is watched in one parameter's state. It stays the same when the state only moves."""

    views: dict[str, View]
    """By key, beginning with the first scales."""
    scale_keys: list[str]
    momenta: list[str]
    squares: list[str]
    """The keys of the signed slots, and of the others."""
    shape: tuple[int, ...]
    """Of the parameter."""
    is_on_cpu: bool


Watched = Sequence[tuple[Mapping[str, Any], Watchlist]]
"""States, each with its watchlist."""


def first_scales(state: Mapping[str, Any], slots: Slots) -> Tensor | None:
    for name in slots:
        if isinstance(scales := state.get(scale_key(name)), Tensor):
            return scales
    return None


def _view(tensor: Tensor) -> View:
    size = tensor.untyped_storage().nbytes()
    return View(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride(), size)


def watchlist_of(state: Mapping[str, Any], slots: Slots, param: Tensor) -> Watchlist | None:
    """None if there is nothing to watch."""
    scales: Any = first_scales(state, slots)
    if not is_plain(scales) or scales.is_inference():
        return None
    keys = []
    scale_keys = []
    for name, slot in slots.items():
        if is_plain(state.get(key := scale_key(name))):
            scale_keys.append(key)
            keys += [key, name]
            if slot.relative_to and is_plain(state.get(slot.relative_to)):  # perhaps not quantized
                keys.append(slot.relative_to)
    views = {key: _view(state[key]) for key in dict.fromkeys(keys)}
    momenta = [name for name, slot in slots.items() if name in views and slot.signed]
    squares = [name for name, slot in slots.items() if name in views and not slot.signed]
    shape = tuple(local_real_view(param).shape)
    return Watchlist(views, scale_keys, momenta, squares, shape, all(state[key].is_cpu for key in views))
