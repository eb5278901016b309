"""Compensated weights at their full precision, read and written a span at a time."""

from typing import Any

import torch
from torch import Tensor

from leanstep.codecs import residual
from leanstep.state import sharding
from leanstep.state.layout import spans


def read(param: Tensor, rest: Tensor | None) -> Tensor:
    """`param` in at least float32, with its residuals added."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    whole = param.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    if rest is not None:
        values = sharding.local(whole).view(-1)
        for span in spans(values):
            values[span] = residual.join(values[span].to(param.dtype), rest.view(-1)[span].to(values.device))
    return whole


def checked(param: Any, values: Any) -> Tensor:
    """This rank's part of `values`, if they can be the weights of `param`."""
    if (
        not isinstance(values, Tensor)
        or values.shape != param.shape
        or values.is_complex() != param.is_complex()
    ):
        given = (
            f"{values.dtype} of shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values)
        )
        raise ValueError(
            f"The weights must be a tensor like the parameter, of shape {tuple(param.shape)}, not {given}."
        )
    if not (values.abs() <= torch.finfo(param.dtype).max).all():
        raise ValueError(f"The weights hold NaN, or values too large for {param.dtype}. Nothing was changed.")
    if not sharding.is_sharded(param):
        return values
    if sharding.is_sharded(values):
        return sharding.local_grad(param, values)
    from torch.distributed.tensor import distribute_tensor

    return sharding.local(
        distribute_tensor(values.detach(), param.device_mesh, param.placements, src_data_rank=None)
    )


def write(param: Tensor, rest: Tensor | None, values: Tensor) -> None:
    """Round `values` to nearest, into the weights and their residuals."""
    if rest is not None:
        flat = values.reshape(-1)
        rounded = torch.empty(values.numel(), dtype=param.dtype, device=values.device)
        for span in spans(flat):
            half_way = torch.tensor(1 << 31, device=values.device)
            rounded[span], part = residual.split(flat[span].float(), half_way, param.dtype)
            rest.view(-1)[span].copy_(part)
        values = rounded.view(values.shape)
    sharding.local(param).copy_(values)
