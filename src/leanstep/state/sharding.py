"""Sharded parameters. Each rank steps its own shard of a DTensor, and keeps plain state for it."""

import sys
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import is_flat_shard as is_flat_shard
from leanstep._compat.torch_private import split_axis, wait_for_shard


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. Importing its module is slow, and no DTensor exists before that."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of `tensor`, in the same memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return wait_for_shard(tensor.to_local())


def split_axes(param: Any) -> list[int | None]:
    """For each dimension of the device mesh, the axis of `param` that it splits."""
    return list(map(split_axis, param.placements)) if is_sharded(param) else []


def placements(param: Any, axes: Container[int]) -> tuple[Any, ...]:
    """The placements of state that varies along these axes of `param`."""
    from torch.distributed.tensor import Replicate

    return tuple(x if split_axis(x) in axes else Replicate() for x in param.placements)


def local_grad(param: Any, grad: Any) -> Tensor:
    """The gradient of this rank's shard. Tensor parallelism can leave a gradient as a partial sum."""
    if not (is_sharded(param) and is_sharded(grad)) or any(p.is_partial() for p in param.placements):
        return grad
    return local(
        grad if grad.placements == param.placements else grad.redistribute(placements=param.placements)
    )


def is_placed_alike(grad: Any, param: Any) -> bool:
    return grad.placements == param.placements


def with_shard(param: Any, shard: Tensor) -> Tensor:
    """A DTensor like `param`, whose local part is `shard` itself."""
    from torch.distributed.tensor import DTensor

    layout = dict(shape=param.shape, stride=param.stride())
    return DTensor.from_local(shard, param.device_mesh, param.placements, **layout)


def count_ranks() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 1
