"""What must hold of a parameter and its gradient before a kernel gets their addresses."""

from typing import Any

import torch
from torch import Tensor

from leanstep import sharding
from leanstep.checkpoint.entry import has_memory, is_plain
from leanstep.optimizers.config import Config
from leanstep.rules import Rule

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128)


def _holds_own_data(tensor: Tensor) -> bool:
    """True for subclasses that only add attributes, false for wrappers around other tensors."""
    dispatch = type(tensor).__torch_dispatch__
    return is_plain(tensor) or (dispatch is Tensor.__torch_dispatch__ and tensor.layout == torch.strided)


def problem(param: Tensor, grad: Tensor, rule: Rule) -> str | None:
    """Why `param` cannot be stepped with `grad`, and the cure. None if it can."""
    if rule.factored and param.is_complex():
        return "it is complex. Hold its real and imaginary parts in a real parameter"
    if rule.sparse and grad.layout not in (torch.strided, torch.sparse_coo):
        return f"its gradient has the layout {grad.layout}. Make it dense or sparse COO"
    if grad.layout != torch.strided and not rule.sparse:
        return (
            "its gradient is sparse. Build the layer with sparse=False, or step it with SM3, Adagrad or SGD"
        )
    for role, tensor in (("it", param), ("its gradient", grad._values() if grad.is_sparse else grad)):
        if tensor.is_nested or not _holds_own_data(tensor):
            return f"{role} is a {type(tensor).__name__}, not a plain dense tensor. Use torch.optim for it"
        if tensor.dtype not in _DTYPES or tensor.is_complex() != param.is_complex():
            return f"{role} has dtype {tensor.dtype}. Train it in float32, bfloat16, float16 or float64"
        if not has_memory(tensor):
            return f"{role} has no memory behind it. Materialize it before the step"
    if (grad.shape, grad.device) != (param.shape, param.device):
        return (
            f"it is {tuple(param.shape)} on {param.device}, but its gradient is {tuple(grad.shape)} on "
            f"{grad.device}. Call zero_grad() and run backward again after moving or resizing a parameter"
        )
    if param.numel() and any(n > 1 and s == 0 for n, s in zip(param.shape, param.stride(), strict=True)):
        return "it is an expanded view, whose elements share memory. Make the parameter from a clone()"
    return None


def sharding_problem(param: Any, config: Config, clipped: bool) -> str | None:
    """Why a parameter cannot be stepped in the way it is sharded. Every rank finds the same."""
    if sharding.is_sharded(param):
        if any(placement.is_partial() for placement in param.placements):
            return "it is a DTensor with a Partial placement. Shard or replicate it"
        if not config.block_wise:
            return "it is sharded, so block_wise=False would give each shard its own scale. Leave it True"
    if sharding.is_flat_shard(param):
        if config.rule.factored:
            return "FSDP1 has flattened it, which hides its rows and columns from SM3. Use fully_shard"
        if config.rule.measured:
            return "FSDP1 has flattened it, which hides the norm of each tensor. Use fully_shard"
        if clipped and torch.distributed.get_world_size() > 1:
            return (
                "FSDP1 shows the optimizer only a slice of it, whose norm is not the model's. Clip with the "
                "model's clip_grad_norm_(), or use fully_shard"
            )
    return None
