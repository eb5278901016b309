"""What must hold of a parameter and its gradient before a kernel gets their addresses."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import is_fake, sparse_values
from leanstep.codecs import gradient
from leanstep.engine.packed_gradient import PackedGradient
from leanstep.rule import passes
from leanstep.rule.define import Rule
from leanstep.rule.passes import Program
from leanstep.state import sharding, tensors
from leanstep.state.config import GroupConfig

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128)


def _unreadable(tensor: Tensor) -> str | None:
    """Why the values of a dense tensor cannot be had, and the cure."""
    if tensor.is_meta or is_fake(tensor):
        return "has no memory behind it. Materialize it before the step"
    if tensors.is_wrapper(tensor):
        try:
            tensors.ordinary(tensor)
        except Exception as error:  # a subclass may raise anything
            return (
                f"is a {type(tensor).__name__} that cannot be copied into a plain tensor ({error!r:.200}). "
                "Use torch.optim for it"
            )
    elif not (tensors.has_memory(tensor) or tensors.is_zero_tensor(tensor)):
        return "has no memory behind it. Materialize it before the step"
    return None


def problem(param: Tensor, grad: Tensor, state: Mapping[str, Any], config: GroupConfig) -> str | None:
    """Why `param` cannot be stepped, and the cure. None if it can. `grad` is this rank's shard."""
    program = passes.cut(config.trace(param, state, grad))
    if program.needs_shape and param.is_complex():
        return "it is complex. Hold its real and imaginary parts in a real parameter"
    is_sampled = any(slot.every > 1 for each in program.passes for slot in each.slots.values())
    if is_sampled and (param.is_complex() or sharding.is_sharded(param)):
        return "it is sharded or complex, so its state cannot skip elements. Use slice_p=1"
    if reason := config.rule.refuses(dict(config.flags), param.shape):
        return reason
    if config.rule.needs_sparse and (param.is_complex() or tensors.is_wrapper(param)):
        return "it is complex, sharded or a subclass with operations of its own. Step it with Adam"
    if config.rule.needs_sparse and not grad.is_sparse:
        return "its gradient is not sparse COO. Build the layer with sparse=True, or step it with Adam"
    shard = sharding.local(param)
    if grad.dtype == gradient.DTYPE and isinstance(packed := sharding.local(param.grad), PackedGradient):
        grad = grad.new_empty((), dtype=packed.dtype).expand(grad.shape)
    return _sharding_problem(param, config, program) or _tensor_problem(shard, grad, config.rule)


def check_totals(programs: Iterable[Program]) -> None:
    if len({tuple(total.detail for total in program.totals) for program in programs}) > 1:
        raise RuntimeError(
            'The rule does not make the same reductions with per="optimizer" for every tensor. Move them '
            "out of its `if`, or give all groups the same flags."
        )


def _tensor_problem(param: Tensor, grad: Tensor, rule: Rule) -> str | None:
    if rule.sparse and grad.layout not in (torch.strided, torch.sparse_coo):
        return f"its gradient has the layout {grad.layout}. Make it dense or sparse COO"
    if grad.layout != torch.strided and not rule.sparse:
        return (
            "its gradient is sparse. Build the layer with sparse=False, or step it with SparseAdam, SM3, "
            "Adagrad or SGD"
        )
    for role, tensor in (("it", param), ("its gradient", sparse_values(grad) if grad.is_sparse else grad)):
        if tensor.is_nested or tensor.layout != torch.strided:
            return f"{role} is sparse or nested, and not a dense tensor. Use torch.optim for it"
        if tensor.dtype not in _DTYPES or tensor.is_complex() != param.is_complex():
            return f"{role} has dtype {tensor.dtype}. Train it in float32, bfloat16, float16 or float64"
        if reason := _unreadable(tensor):
            return f"{role} {reason}"
    if (grad.shape, grad.device) != (param.shape, param.device):
        return (
            f"it is {tuple(param.shape)} on {param.device}, but its gradient is {tuple(grad.shape)} on "
            f"{grad.device}. Call zero_grad() and run backward again after moving or resizing a parameter"
        )
    if tensors.is_zero_tensor(param):
        return "it is a ZeroTensor, which cannot be written. Make the parameter from a clone()"
    if not tensors.is_wrapper(param) and tensors.overlaps_itself(param):
        return "it is an expanded or overlapping view, whose elements share memory. Make it from a clone()"
    return None


def _sharding_problem(param: Any, config: GroupConfig, program: Program) -> str | None:
    """Why a parameter cannot be stepped in the way it is sharded. Every rank finds the same."""
    if sharding.is_sharded(param):
        if any(placement.is_partial() for placement in param.placements):
            return "it is a DTensor with a Partial placement. Shard or replicate it"
        if not config.block_wise:
            return "it is sharded, so block_wise=False would give each shard its own scale. Leave it True"
    if sharding.is_flat_shard(param):
        if program.needs_shape or passes.cut(config.rule.trace(config.flags, True, False)).needs_shape:
            return "FSDP1 has flattened it, which hides its rows and columns. Use fully_shard"
        if program.needs_tensor_norms:
            return "FSDP1 has flattened it, which hides the norm of each tensor. Use fully_shard"
        if config.rule.optimizer_state and torch.distributed.get_world_size() > 1:
            return (
                "FSDP1 shows the optimizer only a slice of it, which hides the other ranks. Use fully_shard"
            )
        if len(program.passes) > 1 and torch.distributed.get_world_size() > 1:
            return (
                "FSDP1 shows the optimizer only a slice of it, whose norm is not the model's. Clip with the "
                "model's clip_grad_norm_(), or use fully_shard"
            )
    return None
