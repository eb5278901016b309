"""Notice when a program edits quantized state.

Codes mean something only beside their own scales, so we remember which tensors belong together. All
references are weak: a framework that moves the state away must get the memory back.
"""

import itertools
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._compat.torch_private import write_count
from leanstep.state.schema import SHAPE_ATTRIBUTE
from leanstep.state.tensors import is_capturing
from leanstep.state.watchlists import Slots, Watched, Watchlist, first_scales, watchlist_of


class Watch(NamedTuple):
    """What has become of one state tensor since we left it."""

    tensor: Tensor | None
    """None if it was freed."""
    kept: Tensor | None
    """Its values, if it was freed before its scales."""
    was_written: bool

    def is_lost(self) -> bool:
        return self.tensor is None and self.kept is None

    def replaced_by(self, value: Any) -> Tensor | None:
        """The tensor whose place `value` has taken. None if it is the same one, or if that is lost."""
        if self.tensor is None:
            return self.kept
        return None if self.tensor is value else self.tensor


class _Table(NamedTuple):
    """A row for each watched tensor of the states that were remembered together."""

    storages: list[weakref.ref[torch.UntypedStorage]]
    addresses: list[int]
    writes: list[int]


@dataclass(slots=True)
class _Record:
    """One parameter's state as we left it."""

    watchlist: Watchlist
    tensors: list[weakref.ref[Tensor]]
    """One for each of the watchlist's views."""
    table: _Table
    first_row: int
    step: weakref.ref[Tensor] | None
    kept: dict[int, Tensor]

    def keep_values(self, k: int) -> None:
        """This runs just before the storage goes. The copy is on the CPU, and lasts until the next step."""
        # The step count goes first when all is moved or freed. A GPU's codes are then not worth a copy.
        if self.tensors[0]() is None or (self.step and self.step() is None) or is_capturing():
            return
        view = list(self.watchlist.views.values())[k]
        storage = self.table.storages[self.first_row + k]()
        if storage is not None and storage.nbytes() == view.storage_bytes:
            tensor = torch.empty(0, dtype=view.dtype, device=storage.device)
            self.kept[k] = tensor.set_(storage, view.offset, view.shape, view.strides).cpu()

    def is_intact(self, state: Mapping[str, Any]) -> bool:
        for k, (key, view) in enumerate(self.watchlist.views.items()):
            if (tensor := self.tensors[k]()) is not state.get(key) or tensor is None:
                return False
            place = self.table.addresses[self.first_row + k], view.shape
            if self._was_written(k, tensor) or (tensor.data_ptr(), tensor.shape) != place:
                return False
        return True

    def watch(self, k: int) -> Watch:
        tensor = self.tensors[k]()
        return Watch(tensor, self.kept.get(k), tensor is not None and self._was_written(k, tensor))

    def _was_written(self, k: int, tensor: Tensor) -> bool:
        return write_count(tensor) != self.table.writes[self.first_row + k]


_records: dict[int, _Record] = {}
"""By the id of a state's first scales. Freeing those, as moving all of the state does, ends the record."""


def _on_free(key: int, reference: weakref.ref, is_finalizing: Any = sys.is_finalizing) -> None:
    if is_finalizing() or (record := _records.get(key)) is None:
        return
    if reference is record.tensors[0]:
        del _records[key]
    elif reference in record.tensors:
        record.keep_values(record.tensors.index(reference))


def _record_of(state: Mapping[str, Any], slots: Slots) -> _Record | None:
    return _records.get(id(first_scales(state, slots)))


def watches(state: Mapping[str, Any], slots: Slots) -> dict[str, Watch]:
    """For the tensors that were last seen beside this state's scales, by key."""
    record = _record_of(state, slots)
    return {key: record.watch(k) for k, key in enumerate(record.watchlist.views)} if record else {}


def is_edited(state: Mapping[str, Any], slots: Slots) -> bool:
    """Whether codes and scales may no longer belong together."""
    scales = first_scales(state, slots)
    if scales is None:
        return False
    if (record := _records.get(id(scales))) is None:
        is_other = hasattr(scales, SHAPE_ATTRIBUTE)  # moved scales have lost it, and copied ones have kept it
    else:
        is_other = not record.is_intact(state)
    return is_other and not (scales.is_cpu and scales.is_shared())  # other processes may be writing to it


def is_known(state: Mapping[str, Any], slots: Slots) -> bool:
    """Whether there is nothing to remember that is not remembered already."""
    scales = first_scales(state, slots)
    return scales is None or id(scales) in _records


def remember(watched: Watched) -> None:
    """A trainer may move all state at every step, so each fact is read for all tensors in one `map`."""
    keys = [id(state[watchlist.scale_keys[0]]) for state, watchlist in watched]
    lengths = [len(watchlist.views) for _, watchlist in watched]
    tensors = [state[key] for state, watchlist in watched for key in watchlist.views]
    callbacks = map(MethodType, itertools.repeat(_on_free), keys)  # a partial would be three objects
    each_callback = itertools.chain.from_iterable(map(itertools.repeat, callbacks, lengths))
    references = list(map(weakref.ref, tensors, each_callback))
    storages = list(map(weakref.ref, map(Tensor.untyped_storage, tensors)))
    table = _Table(storages, list(map(Tensor.data_ptr, tensors)), list(map(write_count, tensors)))
    spans = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    for key, (state, watchlist), (first, stop) in zip(keys, watched, spans, strict=True):
        for scale in watchlist.scale_keys:
            state[scale].__dict__.setdefault(SHAPE_ATTRIBUTE, watchlist.shape)
        step = None if watchlist.is_on_cpu else weakref.ref(state["step"])
        _records[key] = _Record(watchlist, references[first:stop], table, first, step, {})


def trust(state: Mapping[str, Any], slots: Slots, param: Tensor) -> None:
    """Remember state that has been checked, or that we have just made."""
    if watchlist := watchlist_of(state, slots, param):
        remember([(state, watchlist)])


def remembered(states: Sequence[Mapping[str, Any]], slots: Slots) -> Watched:
    """Those of these states that are being watched."""
    return [(state, record.watchlist) for state in states if (record := _record_of(state, slots))]


def find_moved(watched: Watched, slots: Slots) -> Watched | None:
    """Those that must be remembered anew. None if any was edited."""
    moved = []
    for pair in watched:
        state, watchlist = pair
        scales = state[watchlist.scale_keys[0]]
        is_new = id(scales) not in _records
        if (not is_new or hasattr(scales, SHAPE_ATTRIBUTE)) and is_edited(state, slots):
            return None
        if is_new:
            moved.append(pair)
    return moved


class Versions:
    """A quick test, at each step, that no codes were freed, and no second moments written to.

    Of a write to a momentum's codes there would be nothing to learn: any codes are possible there.
    """

    __slots__ = "_momenta", "_squares", "_total", "freed"

    def __init__(self, watched: Watched) -> None:
        self.freed: list[Any] = []
        on_free = self.freed.append
        self._momenta = [weakref.ref(state[key], on_free) for state, x in watched for key in x.momenta]
        self._squares = [weakref.ref(state[key], on_free) for state, x in watched for key in x.squares]
        self._total = self._count_writes()

    def _count_writes(self) -> int:
        return sum(map(write_count, map(weakref.ref.__call__, self._squares)))

    def are_unchanged(self) -> bool:
        return not self.freed and self._count_writes() == self._total
