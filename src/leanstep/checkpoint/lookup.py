"""Slots that another library keeps as indices into a table, with a scale for each of its own blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import BLOCK, Codec
from leanstep.state import sharding, stored
from leanstep.state.layout import scale_key, to_blocks
from leanstep.state.schema import Schema


@dataclass(eq=False)
class Lookup(Codec):
    """A codec that only decodes. Its scales have a row for each block, which they divide evenly."""

    name: str
    table: Tensor
    """The values that each byte stands for: one, or two at 4 bits."""
    dtype = torch.uint8
    scale_dtype = torch.float32

    def __post_init__(self) -> None:
        self.codes_per_block = BLOCK // self.table.shape[1]

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        parts = self.table.to(codes.device)[codes.int()].view(len(codes), scales.shape[-1], -1)
        return (parts * scales.view(len(codes), -1, 1)).view(-1, BLOCK)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        return scales >= 0


class LookupSlot(NamedTuple):
    codec: Lookup
    codes: Tensor
    scales: Tensor
    """One for each of the other library's blocks."""
    block: int
    """The elements in such a block."""

    def scales_by_block(self) -> Tensor:
        """The scales, repeated where needed so that each of our blocks has a whole number of them."""
        part = math.gcd(self.block, BLOCK)
        return to_blocks(self.scales.repeat_interleave(self.block // part), BLOCK // part)


def refuse_sharded(param: Tensor, library: str) -> None:
    if sharding.is_sharded(param):
        raise stored.StateError(
            f"comes from {library}, whose blocks cannot be cut into shards: "
            "decode it with `leanstep convert --to torch`"
        )


def parse_state(
    state: Mapping[str, Any], slots: Mapping[str, LookupSlot], param: Tensor, schema: Schema
) -> stored.StoredState:
    """Check the structure of `state`, in which `slots` are quantized. One that we lack becomes an extra."""
    others = schema._replace(slots=tuple(slot for slot in schema.slots if slot.name not in slots))
    found = stored.parse_state(state, param, others)
    codecs = found.layout.codecs
    tensors = dict(found.tensors)
    for name in slots.keys() & schema.layout.codecs.keys():
        codecs[name] = slots[name].codec
        tensors[name] = slots[name].codes
        tensors[scale_key(name)] = slots[name].scales_by_block()
    return found._replace(layout=schema.layout_in(codecs), tensors=tensors)
