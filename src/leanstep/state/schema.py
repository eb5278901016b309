"""What the state of one parameter consists of."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.rules import Slot
from leanstep.state import sharding
from leanstep.state.layout import Layout

WIDTH_KEY = "state_bits"
"""State that holds this key keeps that width, whatever its group says."""

SHAPE_ATTRIBUTE = "leanstep_shape"
"""A tensor of scales remembers the shape that it was made for in this attribute, which torch.save keeps.

A new key would keep older distributed checkpoints from loading, since they must hold every key.
"""

NORM_HISTORY_KEY = "gnorm_vec"
"""The squared norms of a tensor's last 100 gradients, for percentile clipping."""

NORMS = 100

Descriptions = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of a tensor, by its key."""


def accumulator_key(axis: int) -> str:
    return f"accumulator_{axis}"


def is_accumulator(key: str) -> bool:
    return key.startswith("accumulator_")


def accumulator_shape(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return tuple(length if k == axis else 1 for k, length in enumerate(shape))


def local_real_view(tensor: Tensor) -> Tensor:
    """What a tensor's state is shaped like: its local shard, with complex numbers as pairs of reals."""
    tensor = sharding.local(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class AuxTensor(NamedTuple):
    """State that is not one value for each weight: non-negative, never quantized, and zero at first."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    optional: bool = False


class Schema(NamedTuple):
    slots: tuple[Slot, ...]
    layout: Layout
    arrays: tuple[AuxTensor, ...] = ()

    def surplus(self, state: Container[str]) -> str | None:
        """The key of an accumulator that a kernel would find in `state`, but that should not be there."""
        axes = sum(map(is_accumulator, (array.name for array in self.arrays)))
        return accumulator_key(axes) if axes and accumulator_key(axes) in state else None

    def tensors(self, param: Tensor) -> Descriptions:
        """The shape and dtype of each tensor in the state of `param`."""
        return _tensors(self.layout, self.arrays, local_real_view(param).shape)


@functools.lru_cache(1024)
def _tensors(layout: Layout, arrays: tuple[AuxTensor, ...], shape: torch.Size) -> Descriptions:
    small = {array.name: (array.shape, array.dtype) for array in arrays}
    return {"step": ((), torch.int64), **layout.tensors(shape), **small}
