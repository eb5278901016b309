"""A parameter group's options, in the terms of rules, codes and back ends."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.backends import KernelSpec
from leanstep.codecs import choice, residual
from leanstep.codecs.floats import FLOAT64
from leanstep.rules import Rule, Slot
from leanstep.state.layout import Layout, scale_key
from leanstep.state.schema import (
    NORM_HISTORY_KEY,
    NORMS,
    WIDTH_KEY,
    AuxTensor,
    Schema,
    accumulator_key,
    accumulator_shape,
    local_real_view,
)
from leanstep.state.stored import StateError

HALVES = torch.bfloat16, torch.float16

_MOST_AXES = 64

_RESIDUALS = {
    used: Slot(residual.KEY, "residual" if used else "unused", optional=True) for used in (True, False)
}


@functools.cache
def _layout(slots: tuple[Slot, ...], bits: int, double: bool, block_wise: bool, four_bit: str) -> Layout:
    codes = (choice.choose(slot.kind, slot.signed, bits, double, block_wise, four_bit) for slot in slots)
    return Layout(tuple(slot.name for slot in slots), tuple(codes))


@functools.cache
def _keys(slots: tuple[Slot, ...], arrays: tuple[AuxTensor, ...]) -> frozenset[str]:
    names = [residual.KEY, *(slot.name for slot in slots if slot.name)]
    accumulators = map(accumulator_key, range(_MOST_AXES))
    others = "step", WIDTH_KEY, NORM_HISTORY_KEY, *accumulators, *(array.name for array in arrays)
    return frozenset([*names, *map(scale_key, names), *others])


@functools.cache
def _unused(slot: Slot) -> Slot:
    return slot._replace(kind="unused")


def by_rows(param: Tensor, state: Mapping[str, Any], grad: Tensor | None) -> bool:
    """Whether a factored rule keeps only an accumulator for the rows, and no momentum.

    The first gradient decides: a sparse one does that. A vector's accumulator is the same either way, so a
    vector stays so only until it has a momentum.
    """
    if param.dim() == 1:
        return not isinstance(state.get("momentum_buffer"), Tensor) and (grad is None or grad.is_sparse)
    if isinstance(first := state.get(accumulator_key(0)), Tensor):
        return param.dim() > 1 and first.dim() == 1
    return param.dim() > 1 and grad is not None and grad.is_sparse and grad.sparse_dim() > 0


class GroupConfig(NamedTuple):
    """What decides a group's codes and kernels. The settings, which a scheduler changes, are not in it."""

    rule: Rule
    options: Any
    settings: int
    slots: tuple[Slot, ...]
    state_bits: int
    min_quantized_numel: int
    weight_rounding: str
    backend: str
    four_bit: str
    block_wise: bool = True
    percentile_clipping: int = NORMS
    maximize: bool = False
    skip_zeros: bool = False
    arrays: tuple[AuxTensor, ...] = ()
    pinned: bool = False
    """The width was chosen for these parameters alone, so their state must record it."""
    tiny_eps: bool = False
    """eps is too small to hide second moments that are flushed to zero."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots)

    def keys(self) -> frozenset[str]:
        """Every key that may be ours in a parameter's state."""
        return _keys(self.slots, self.arrays)

    def width(self, param: Tensor, state: Mapping[str, Any]) -> int:
        """The bits of the state of `param`. They follow the size of the whole, so that ranks agree."""
        if self.pinned or WIDTH_KEY not in state:
            return self.state_bits if param.numel() >= self.min_quantized_numel else 32
        bits = state[WIDTH_KEY]
        if not (
            isinstance(bits, Tensor) and bits.shape == () and bits.item() in (8, 16, 32, self.state_bits)
        ):
            raise StateError(f"has {bits!r:.60} for {WIDTH_KEY!r}, not a tensor that holds 8, 16 or 32")
        return int(bits)

    def compensates(self, param: Tensor) -> bool:
        return self.weight_rounding == "compensated" and param.dtype in HALVES

    def schema(self, param: Tensor, state: Mapping[str, Any], grad: Tensor | None = None) -> Schema:
        """What the state of `param` should be."""
        double = param.dtype in (torch.float64, torch.complex128)
        arrays = list(self.arrays)
        slots = tuple(
            _unused(slot) if slot.idle and not isinstance(state.get(slot.name), Tensor) else slot
            for slot in self.slots
        )
        if self.percentile_clipping < NORMS:
            arrays.append(AuxTensor(NORM_HISTORY_KEY, (NORMS,), optional=True))
        if self.rule.factored:
            shape = local_real_view(param).shape
            shapes = [accumulator_shape(shape, axis) for axis in range(len(shape))] or [()]
            if by_rows(param, state, grad):
                slots, shapes = tuple(map(_unused, slots)), [(shape[0],)]
            dtype = torch.float64 if double else torch.float32
            arrays += [AuxTensor(accumulator_key(axis), shape, dtype) for axis, shape in enumerate(shapes)]
        slots += (_RESIDUALS[self.compensates(param)],)
        layout = _layout(slots, self.width(param, state), double, self.block_wise, self.four_bit)
        return Schema(slots, layout, tuple(arrays))

    def spec(self, param: Tensor, state: Mapping[str, Any], grad: Tensor, clipped: bool) -> KernelSpec:
        """The kernel that `param` needs."""
        dithered = self.weight_rounding != "nearest" and param.dtype in HALVES
        slots, layout, _ = self.schema(param, state, grad)
        codes = tuple(None if slot.idle else code for slot, code in zip(slots, layout.codes, strict=True))
        options = self.options
        if self.rule.factored:
            options = options._replace(momentum=codes[0] is not None)
        squares = tuple(k for k, slot in enumerate(slots) if codes[k] and not slot.signed)
        is_tiny = self.tiny_eps and (squares or self.rule.factored) and FLOAT64 not in codes
        return KernelSpec(
            self.rule,
            options,
            self.settings,
            layout._replace(codes=codes),
            param.dtype,
            grad.dtype,
            dithered,
            clipped,
            self.maximize,
            self.skip_zeros,
            squares if is_tiny else None,
        )
