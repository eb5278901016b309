"""Sharded parameters. Each rank steps its own shard of a DTensor, and keeps plain state for it."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. There is none before its module is imported, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 manages `param`. It hands the optimizer a flat slice, and says nothing of the whole."""
    return getattr(param, "_fsdp_flattened", False)


def local(tensor: Any) -> Tensor:
    """This rank's part of `tensor`, in the same memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # a collective's result may be in flight


def split_axes(param: Any) -> list[int | None]:
    """For each dimension of the device mesh, the axis of `param` that it splits."""
    return [getattr(placement, "dim", None) for placement in param.placements] if is_sharded(param) else []


def placements(param: Any, axis: int | None) -> tuple[Any, ...]:
    """How state lies on the mesh: like `param`, or for an accumulator, split only along its `axis`."""
    from torch.distributed.tensor import Replicate

    pairs = zip(param.placements, split_axes(param), strict=True)
    return tuple(placement if axis in (None, split) else Replicate() for placement, split in pairs)


def local_grad(param: Any, grad: Any) -> Tensor:
    """The gradient of this rank's shard. Tensor parallelism can leave one as a sum still to be taken."""
    if not (is_sharded(param) and is_sharded(grad)) or any(p.is_partial() for p in param.placements):
        return grad
    return local(
        grad if grad.placements == param.placements else grad.redistribute(placements=param.placements)
    )
