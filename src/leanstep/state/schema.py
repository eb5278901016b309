"""What the state of one parameter consists of."""

import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import Codec, dither
from leanstep.codecs.core_window import CORE_WINDOW
from leanstep.codecs.relative import QUICK, RELATIVE, Rounding
from leanstep.rule.kinds import Array, AxisMaxima, Slot, Statistic
from leanstep.state import sharding
from leanstep.state.layout import Descriptions, Layout, StoredSlot

WIDTH_KEY = "state_bits"
"""State that holds this key keeps that width, whatever its group says."""

SHAPE_ATTRIBUTE = "leanstep_shape"
"""A tensor of scales remembers the shape that it was made for in this attribute, which torch.save keeps.

A new key would keep older distributed checkpoints from loading, since they must hold every key.
"""


def accumulator_key(name: str, axis: int) -> str:
    return f"{name}_{axis}"


def accumulators(state: Mapping[str, Tensor], name: str) -> list[Tensor]:
    """The tensors of an `AxisMaxima`, from the first axis on."""
    keys = (accumulator_key(name, axis) for axis in itertools.count())
    return [state[key] for key in itertools.takewhile(state.__contains__, keys)]


def reduced_shape(shape: Sequence[int], kept_axes: Container[int]) -> tuple[int, ...]:
    return tuple(length if axis in kept_axes else 1 for axis, length in enumerate(shape))


def local_real_view(tensor: Tensor) -> Tensor:
    """What a tensor's state is shaped like: its local shard, with complex numbers as pairs of reals."""
    tensor = sharding.local(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class SlotInfo(NamedTuple):
    """A slot that a parameter has: a rule's, or the residual of compensated weights."""

    name: str
    kind: Slot
    stream: dither.Stream
    optional: bool
    """An option may switch it on in mid-run, so it may be missing."""
    idle: bool = False
    """The options do not use it now. It is kept for when they do."""
    row: int = 0
    """If it is not 0, blocks of Adam's 8-bit codes end with each row of this length."""
    rounding: Rounding = QUICK
    """If it is stored in the relative codec."""

    def stored_in(self, codec: Codec) -> StoredSlot:
        reference = self.kind.relative_to if codec.is_relative else None
        row = self.row if codec in (RELATIVE, CORE_WINDOW) else 0
        rounding = self.rounding if codec is RELATIVE else QUICK
        return StoredSlot(self.name, codec, reference, self.stream, self.kind.every, row, rounding)


class AuxTensor(NamedTuple):
    """State that is not one value for each weight. It is never quantized, and starts at zero."""

    name: str
    kind: AxisMaxima | Statistic | Array
    shape: tuple[int, ...]
    dtype: torch.dtype
    optional: bool
    axes: tuple[int, ...] | None = None
    """The parameter's axes along which it varies, if it has as many axes as the parameter."""


class Schema(NamedTuple):
    slots: tuple[SlotInfo, ...]
    layout: Layout
    arrays: tuple[AuxTensor, ...]
    keys: frozenset[str]
    """The keys of the arrays, and of every slot that is declared, with its scales."""
    surplus_key: str | None
    """The accumulator after the last. A kernel would find it, so the state must not have it."""
    count_starts_with: str | None
    """A slot with `starts_count`, whether the parameter has it or not."""

    def layout_in(self, codecs: Mapping[str, Codec]) -> Layout:
        """The slots that `codecs` names, in those codecs."""
        return Layout(slot.stored_in(codecs[slot.name]) for slot in self.slots if slot.name in codecs)

    def tensors(self, param: Tensor) -> Descriptions:
        """The shape and dtype of each tensor in the state of `param`."""
        return _tensors(self.layout, self.arrays, local_real_view(param).shape)


@functools.lru_cache(1024)
def _tensors(layout: Layout, arrays: tuple[AuxTensor, ...], shape: torch.Size) -> Descriptions:
    small = {array.name: (array.shape, array.dtype) for array in arrays}
    return {"step": ((), torch.int64), **layout.tensors(shape), **small}
