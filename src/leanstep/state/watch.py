"""Notice when a program edits quantized state.

Codes mean something only beside their own scales, so we remember which tensors belong together. All
references are weak: a framework that moves the state away must get the memory back.
"""

import functools
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import write_count
from leanstep.rule.kinds import Slot
from leanstep.state.layout import scale_key
from leanstep.state.schema import SHAPE_ATTRIBUTE, local_real_view
from leanstep.state.tensors import is_capturing, is_plain

_records: dict[int, "Record"] = {}
"""By the id of a state's first scales. Freeing those, as moving all of the state does, ends the record."""


class Watch(weakref.ref):
    """One state tensor as we left it. If it is freed before its `companions`, its values are kept."""

    __slots__ = (
        "_address",
        "_bytes",
        "_companions",
        "_dtype",
        "_kept",
        "_shape",
        "_storage",
        "_view",
        "_writes",
    )

    def __new__(cls, tensor: Tensor, companions: Sequence[weakref.ref]) -> "Watch":
        return super().__new__(cls, tensor, cls._keep_values)

    def __init__(self, tensor: Tensor, companions: Sequence[weakref.ref]) -> None:
        self._companions = companions
        storage = tensor.untyped_storage()
        self._storage = weakref.ref(storage)
        self._dtype = tensor.dtype
        self._shape = tensor.shape
        self._view = tensor.storage_offset(), self._shape, tensor.stride()
        self._bytes = storage.nbytes()
        self._address = tensor.data_ptr()
        self._writes = write_count(tensor)
        self._kept: Tensor | None = None

    def _keep_values(self, is_finalizing: Any = sys.is_finalizing) -> None:
        """This runs just before the storage goes. The copy is on the CPU, and lasts until the next step."""
        if is_finalizing() or any(other() is None for other in self._companions) or is_capturing():
            return
        storage = self._storage()
        if storage is not None and storage.nbytes() == self._bytes:
            tensor = torch.empty(0, dtype=self._dtype, device=storage.device)
            self._kept = tensor.set_(storage, *self._view).cpu()

    def is_intact(self, value: Any) -> bool:
        if (tensor := self()) is None or tensor is not value:
            return False
        return not self.was_written() and tensor.data_ptr() == self._address and tensor.shape == self._shape

    def was_written(self) -> bool:
        return (tensor := self()) is not None and write_count(tensor) != self._writes

    def is_lost(self) -> bool:
        return self() is None and self._kept is None

    def replaced_by(self, value: Any) -> Tensor | None:
        """The tensor whose place `value` has taken. None if it is the same one, or if that is lost."""
        if (tensor := self()) is None:
            return self._kept
        return None if tensor is value else tensor


Record = dict[str, Watch]
Slots = Mapping[str, Slot]


def _first_scales(state: Mapping[str, Any], slots: Slots) -> Tensor | None:
    for name in slots:
        if isinstance(scales := state.get(scale_key(name)), Tensor):
            return scales
    return None


def record_of(state: Mapping[str, Any], slots: Slots) -> Record:
    """The tensors that were last seen beside this state's scales, by key."""
    scales = _first_scales(state, slots)
    return {} if scales is None else _records.get(id(scales), {})


def is_edited(state: Mapping[str, Any], slots: Slots) -> bool:
    """Whether codes and scales may no longer belong together."""
    scales = _first_scales(state, slots)
    if scales is None:
        return False
    if (record := _records.get(id(scales))) is None:
        is_other = hasattr(scales, SHAPE_ATTRIBUTE)  # moved scales have lost it, and copied ones have kept it
    else:
        is_other = not all(watch.is_intact(state.get(key)) for key, watch in record.items())
    return is_other and not (scales.is_cpu and scales.is_shared())  # other processes may be writing to it


def is_known(state: Mapping[str, Any], slots: Slots) -> bool:
    """Whether there is nothing to remember that is not remembered already."""
    scales = _first_scales(state, slots)
    return scales is None or id(scales) in _records


def trust(state: Mapping[str, Any], slots: Slots, param: Tensor) -> None:
    """Remember state that has been checked, or that we have just made."""
    scales = _first_scales(state, slots)
    if scales is None or scales.is_inference():
        return
    shape = tuple(local_real_view(param).shape)
    watched: dict[str, Any] = {}
    for name, slot in slots.items():
        if is_plain(own_scales := state.get(key := scale_key(name))):
            vars(own_scales).setdefault(SHAPE_ATTRIBUTE, shape)
            watched[key] = own_scales
            watched[name] = state[name]
            if slot.relative_to and is_plain(squares := state.get(slot.relative_to)):  # perhaps not quantized
                watched[slot.relative_to] = squares
    companions = [weakref.ref(scales, functools.partial(_records.pop, id(scales)))]
    # The step count is the first to go when all is moved or freed. A GPU's codes are then not worth a copy.
    if not all(tensor.is_cpu for tensor in watched.values()):
        companions.append(weakref.ref(state["step"]))
    _records[id(scales)] = {key: Watch(tensor, companions) for key, tensor in watched.items()}


class Versions:
    """A quick test, at each step, that no codes were freed, and no second moments written to.

    Of a write to a momentum's codes there would be nothing to learn: any codes are possible there.
    """

    def __init__(self, states: Iterable[Mapping[str, Any]], slots: Slots) -> None:
        self.freed: list[Any] = []
        self._momenta: list[Any] = []
        self._squares: list[Any] = []
        on_free = self.freed.append
        for state in states:
            record = record_of(state, slots)
            for name, slot in slots.items():
                if name in record:
                    references = self._momenta if slot.signed else self._squares
                    references.append(weakref.ref(state[name], on_free))
        self._total = self._count_writes()

    def _count_writes(self) -> int:
        return sum(map(write_count, map(weakref.ref.__call__, self._squares)))

    def are_unchanged(self) -> bool:
        return not self.freed and self._count_writes() == self._total
