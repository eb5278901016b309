"""What ranks must agree on in a step. The number of collectives does not grow with the number of tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._compat.callers import frames_in
from leanstep.backends.base import accumulators
from leanstep.backends.upload import upload
from leanstep.state import sharding


class Partition(NamedTuple):
    """The ranks among which a ZeroRedundancyOptimizer has shared out a model."""

    group: Any
    first_param: Tensor
    """The same parameter on every rank. ZeRO broadcasts it, so the group has a back end for its device."""


def enclosing_partition() -> Partition | None:
    """The ranks of the ZeroRedundancyOptimizer that is building this optimizer, if one is.

    It gives each rank's optimizer a part of the model, without a sign that there is more. A norm over that
    part would be silently wrong, so we look for it among our callers.
    """
    for frame in frames_in("torch.distributed.optim.zero_redundancy_optimizer"):
        if (zero := frame.f_locals.get("self")) is not None:
            first = next(param for group in zero.param_groups for param in group["params"])
            return Partition(zero.process_group, first)
    return None


def _reduce(values: Tensor, mesh: Any, dimension: int, operation: Any) -> Tensor:
    reduced = values.to(mesh.device_type)
    dist.all_reduce(reduced, operation, mesh.get_group(dimension))
    return reduced.to(values.device)


def sum_over_shards(squares: list[Tensor], places: Sequence[tuple[Any, Tensor]]) -> list[Tensor]:
    """Turn each batch's squared norms of shards into those of whole tensors.

    `places` has a key and the parameter for each norm. Ranks batch differently, but sort the keys alike.
    """
    lanes: dict[tuple[Any, int], list[int]] = defaultdict(list)
    for index in sorted(range(len(places)), key=lambda index: places[index][0]):
        param: Any = places[index][1]
        for dimension, axis in enumerate(sharding.split_axes(param)):
            if axis is not None:
                lanes[param.device_mesh, dimension].append(index)
    flat = torch.cat([square.to(squares[0].device) for square in squares])
    for lane, indices in lanes.items():
        chosen = upload(indices, torch.int64, flat.device)
        flat[chosen] = _reduce(flat[chosen], *lane, dist.ReduceOp.SUM)
    return list(flat.split([len(square) for square in squares]))


def sum_over_partition(total: Tensor, partition: Partition) -> Tensor:
    """Add up the squared norms of the parts of the model that the ranks step.

    The device picks the back end, so all ranks must use the same kind: also one that has no gradients.
    """
    total = total.to(partition.first_param.device)
    dist.all_reduce(total, group=partition.group)
    return total


def share_accumulators(stepped: Iterable[tuple[Any, Mapping[str, Tensor]]]) -> None:
    """Raise each accumulator to its maximum over the shards that cut across its axis."""
    lanes: dict[tuple[Any, int, torch.dtype], list[Tensor]] = defaultdict(list)
    for param, state in stepped:
        for dimension, split in enumerate(sharding.split_axes(param)):
            for axis, accumulator in enumerate(accumulators(state)):
                if split not in (None, axis):
                    lanes[param.device_mesh, dimension, accumulator.dtype].append(accumulator.view(-1))
    for (mesh, dimension, _), parts in lanes.items():
        shared = _reduce(torch.cat(parts), mesh, dimension, dist.ReduceOp.MAX)
        torch.split_with_sizes_copy(shared, [len(part) for part in parts], out=parts)
