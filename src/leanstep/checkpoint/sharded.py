"""The state of a DTensor parameter, between its shards and the whole tensors of a checkpoint."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.state import sharding
from leanstep.state.schema import Schema, reduced_shape
from leanstep.state.stored import StateError


def _wholes(param: Tensor, schema: Schema) -> dict[str, tuple[tuple[int, ...], tuple[Any, ...]]]:
    """The shape and placements of each state tensor that follows the parameter over the mesh."""
    other_forms = (slot.kind.other_form.name for slot in schema.slots if slot.kind.other_form)
    axes: dict[str, Container[int]] = dict.fromkeys([*schema.layout.codecs, *other_forms], range(param.dim()))
    axes |= {array.name: array.axes for array in schema.arrays if array.axes is not None}
    return {
        name: (reduced_shape(param.shape, own), sharding.placements(param, own)) for name, own in axes.items()
    }


def join(state: Mapping[str, Any], param: Any, schema: Schema) -> dict[str, Any]:
    """Decoded local state as DTensors. A checkpoint would take plain tensors for replicas, and keep one."""
    if not sharding.is_sharded(param):
        return dict(state)
    from torch.distributed.tensor import DTensor

    joined = dict(state)
    for key, (shape, placements) in _wholes(param, schema).items():
        if key in state:
            stride = torch.empty(shape, device="meta").stride()
            whole = DTensor.from_local(
                state[key], param.device_mesh, placements, shape=torch.Size(shape), stride=stride
            )
            joined[key] = whole.to(state[key].device)
    return joined


def split(state: Mapping[str, Any], param: Any, schema: Schema) -> Mapping[str, Any]:
    """This rank's shard of saved state. Every rank refuses alike, since only the whole is looked at."""
    if not sharding.is_sharded(param):
        return state
    from torch.distributed.tensor import distribute_tensor

    shards = dict(state)
    for key, (shape, placements) in _wholes(param, schema).items():
        value: Any = state.get(key)
        if not isinstance(value, Tensor):
            continue
        whole: Any = value
        if not value.is_floating_point():
            raise StateError(
                'is packed, and blocks cannot be cut into shards: save it with checkpoint_form="decoded"'
            )
        if value.shape != shape:
            raise StateError(f"has shape {tuple(value.shape)} for {key!r}, where {shape} is needed")
        if not sharding.is_sharded(value):
            whole = distribute_tensor(value, param.device_mesh, placements, src_data_rank=None)
        elif (whole.device_mesh, whole.placements) != (param.device_mesh, placements):
            raise StateError(
                f"is sharded in another way for {key!r}: torch.distributed.checkpoint can reshard it"
            )
        shards[key] = sharding.local(whole)
    return shards


def split_like(whole: Tensor, param: Any) -> Tensor:
    """A tensor of the parameter's shape, sharded as that is."""
    if sharding.is_sharded(whole) or not sharding.is_sharded(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.detach(), param.device_mesh, param.placements, src_data_rank=None)
