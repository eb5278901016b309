"""What ranks must agree on in a step. The number of collectives does not grow with the number of tensors."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._compat.torch_private import Partition
from leanstep.state import sharding


def _operation(op: str) -> Any:
    return dist.ReduceOp.MAX if op == "max" else dist.ReduceOp.SUM


def reduce_over_shards(parts: Iterable[tuple[Any, Container[int], Tensor]], op: str) -> None:
    """Finish, in place, reductions of which each rank has done its shard.

    A part is a parameter, the axes that were reduced, and the result. All ranks give them in the same order.
    """
    lanes: dict[Any, list[Tensor]] = defaultdict(list)
    for param, axes, values in parts:
        for dimension, axis in enumerate(sharding.split_axes(param)):
            if axis in axes:
                lanes[dimension, param.device_mesh, values.dtype, values.device].append(values.view(-1))
    for (dimension, mesh, _, device), own in lanes.items():
        joined = torch.cat(own).to(mesh.device_type)
        dist.all_reduce(joined, _operation(op), mesh.get_group(dimension))
        torch.split_with_sizes_copy(joined.to(device), list(map(len, own)), out=own)


def reduce_over_partition(total: Tensor, partition: Partition, op: str) -> Tensor:
    """Finish a reduction over a model of which each rank steps some parameters.

    The device picks the back end, so all ranks must use the same kind: also one that has no gradients.
    """
    total = total.to(partition.first_param.device)
    dist.all_reduce(total, _operation(op), partition.group)
    return total
