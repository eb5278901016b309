"""Where state lives, and its allocation."""

import torch
from torch import Tensor

from leanstep.codes import Layout


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of reals, which is how it is stepped and how its state is shaped."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def describe(layout: Layout, param: Tensor) -> dict[str, tuple[tuple[int, ...], torch.dtype, torch.device]]:
    """The shape, dtype and device of each tensor in the state of `param`."""
    # On a GPU the count must advance on the device, or a CUDA graph would freeze it. Other accelerators
    # may lack the float64 in which coefficients are computed from it.
    counter = param.device if param.is_cuda else torch.device("cpu")
    slots = layout.tensors(as_real(param).shape)
    return {"step": ((), torch.int64, counter), **{key: (*spec, param.device) for key, spec in slots.items()}}


def allocate(layout: Layout, param: Tensor) -> dict[str, Tensor]:
    """The state of `param` before its first step."""
    return {
        key: torch.zeros(shape, dtype=dtype, device=device)
        for key, (shape, dtype, device) in describe(layout, param).items()
    }
