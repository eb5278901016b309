"""What the state of one parameter consists of."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.codes import Layout
from leanstep.rules import Slot

WIDTH_KEY = "state_bits"
"""State that holds this key keeps that width, whatever its group says."""

NORMS_KEY = "gnorm_vec"
"""The squared norms of a tensor's last 100 gradients, for percentile clipping."""

NORMS = 100


def accumulator_key(axis: int) -> str:
    return f"accumulator_{axis}"


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of reals, which is how it is stepped and how its state is shaped."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Array(NamedTuple):
    """State that is not one value for each weight: non-negative, never quantized, and zero at first."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    optional: bool = False


class Schema(NamedTuple):
    slots: tuple[Slot, ...]
    layout: Layout
    arrays: tuple[Array, ...] = ()

    def surplus(self, state: Container[str]) -> str | None:
        """The key of an accumulator that a kernel would find in `state`, but that should not be there."""
        axes = sum(array.name != NORMS_KEY for array in self.arrays)
        return accumulator_key(axes) if axes and accumulator_key(axes) in state else None

    def tensors(self, param: Tensor) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor in the state of `param`."""
        arrays = {array.name: (array.shape, array.dtype) for array in self.arrays}
        return {"step": ((), torch.int64), **self.layout.tensors(as_real(param).shape), **arrays}
