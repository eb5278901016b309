"""Call the function of `on_matrix` on whole matrices."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from leanstep.engine.batches import matrix_shape
from leanstep.rule.graph import Extent
from leanstep.state import sharding

Function = Callable[[Tensor], Tensor]


def _call(function: Function, stack: Tensor) -> Tensor:
    given = stack.flatten(0, 1)
    with torch.autocast(stack.device.type, enabled=False):
        result = function(given) if given.numel() else given
    if result.shape != given.shape:
        raise ValueError(
            f"on_matrix gave {function} the shape {tuple(given.shape)}, and needs the same back."
        )
    return result


def apply(function: Function, stack: Tensor, params: Sequence[Tensor], flattens: bool) -> Tensor:
    """The function's result for `stack`, whose axes are (tensors, matrices, rows, columns).

    Where shards cut through the matrices, every rank gathers them, does all the work, and keeps its part.
    """
    stacked_axes = Extent.MATRIX.axes(params[0].dim(), flattens)
    if all(axis is None or axis in stacked_axes for axis in sharding.split_axes(params[0])):
        return _call(function, stack).to(stack.dtype).contiguous().view(stack.shape)
    wholes = torch.stack([sharding.gathered(*pair) for pair in zip(params, stack, strict=True)])
    results = _call(function, wholes.view(len(params), *matrix_shape(params[0].shape, flattens)))
    for param, own, result in zip(params, stack, results.reshape(wholes.shape), strict=True):
        own.copy_(sharding.shard_of(param, result).reshape(own.shape))
    return stack
