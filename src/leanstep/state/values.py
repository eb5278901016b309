"""Check the numbers in one parameter's state. All of this reads them, and so waits for the device."""

import math

import torch
from torch import Tensor

from leanstep.codecs import residual
from leanstep.rule.kinds import Statistic
from leanstep.state.layout import scale_key
from leanstep.state.schema import Schema
from leanstep.state.stored import StateError, StoredState


def check(found: StoredState, param: Tensor, schema: Schema) -> None:
    """Refuse numbers that no step could have made."""
    step = float(found.step)
    if not (0 <= step < 2**53 and step.is_integer()):
        raise StateError(f"has the step count {step}, which is not a whole number from 0 up")
    for array in (array for array in schema.arrays if array.name in found.arrays):
        _check_range(
            array.name, found.arrays[array.name], isinstance(array.kind, Statistic) and array.kind.signed
        )
    for span, values in found.read(param):
        for slot in (slot for slot in schema.slots if slot.name in found.tensors):
            blocks = values[slot.name]
            _check_range(slot.name, blocks, slot.kind.signed)
            if slot.name == residual.KEY and not torch.equal(blocks, blocks.round().clamp(-128, 127)):
                raise StateError(f"has values in {slot.name!r} that are not whole numbers from -128 to 127")
        if odd := found.layout.find_impossible(found.tensors, span):
            raise StateError(
                f"has codes in {odd!r} that do not belong with {scale_key(odd)!r}: one of the two was "
                "damaged, cast or reordered"
            )


def _check_range(name: str, values: Tensor, signed: bool) -> None:
    low, high = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
    if not -math.inf < low <= high < math.inf:
        raise StateError(f"has NaN or infinity in {name!r}: it is damaged, or its run had diverged")
    if low < 0 and not signed:
        raise StateError(f"has negative values in {name!r}")
