"""From a rule and a group's options to the schema of each parameter's state."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import Codec, books, dither, registry, relative, residual
from leanstep.codecs.floats import BFLOAT16, FLOAT32, FLOAT64
from leanstep.rule import ops
from leanstep.rule.define import Flags, Rule
from leanstep.rule.graph import Node, may_be
from leanstep.rule.kinds import Array, AxisMaxima, Slot, Statistic, Weights
from leanstep.rule.tracing import Trace, read
from leanstep.state.layout import Layout, scale_key
from leanstep.state.schema import (
    WIDTH_KEY,
    AuxTensor,
    Schema,
    SlotInfo,
    accumulator_key,
    local_real_view,
    reduced_shape,
)
from leanstep.state.stored import StateError

HALVES = torch.bfloat16, torch.float16

_MOST_AXES = 64

_SHORTEST_ROW = 5
"""For a shorter one, scales and 8-bit codes are no smaller than 16-bit floats."""

_RESIDUAL = SlotInfo(residual.KEY, Slot(), stream=dither.WEIGHTS, optional=True)


class GroupConfig(NamedTuple):
    """What decides a group's codecs and kernels. The numbers that a scheduler changes are not in it."""

    rule: Rule
    flags: Flags
    state_bits: int
    min_quantized_numel: int
    weight_rounding: str
    block_wise: bool
    four_bit: str
    bits_overridden: bool
    """The width was chosen for these parameters alone, so their state must record it."""
    tiny_eps: bool
    """eps is too small to hide second moments that are flushed to zero."""
    backend: str

    @functools.cache  # noqa: B019 (there are few configs)
    def keys(self) -> frozenset[str]:
        """Every key that may be ours in a parameter's state."""
        keys = {"step", WIDTH_KEY, residual.KEY}
        for is_matrix in (False, True):
            for name, kind in self.rule.trace(self.flags, is_matrix, False).kinds:
                axes = range(_MOST_AXES) if isinstance(kind, AxisMaxima) else ()
                keys.update([name, scale_key(name)], (accumulator_key(name, axis) for axis in axes))
        return frozenset(keys)

    def width(self, param: Tensor, state: Mapping[str, Any]) -> int:
        """The bits of the state of `param`. They follow the size of the whole, so that ranks agree."""
        if self.bits_overridden or WIDTH_KEY not in state:
            return self.state_bits if param.numel() >= self.min_quantized_numel else 32
        bits = state[WIDTH_KEY]
        is_number = isinstance(bits, Tensor) and bits.shape == ()
        if not (is_number and bits.item() in (8, 16, 32, self.state_bits)):
            raise StateError(f"has {bits!r:.60} for {WIDTH_KEY!r}, not a tensor that holds 8, 16 or 32")
        return int(bits)

    @property
    def flattens(self) -> bool:
        return self.rule.flattens(dict(self.flags))

    def compensates(self, param: Tensor) -> bool:
        return self.weight_rounding == "compensated" and param.dtype in HALVES

    def has_row_only_state(self, param: Tensor, state: Mapping[str, Any], grad: Tensor | None) -> bool:
        """Whether a sparse rule keeps only the accumulator of the rows. A sparse first gradient does that.

        A vector's accumulator is the same either way, so a vector stays so only until it has a slot.
        """
        if not (self.rule.sparse and self.rule.accumulator) or param.dim() == 0:
            return False
        if param.dim() == 1:
            has_slot = any(isinstance(state.get(name), Tensor) for name in self.rule.slots)
            return not has_slot and (grad is None or grad.is_sparse)
        if isinstance(first := state.get(accumulator_key(self.rule.accumulator, 0)), Tensor):
            return first.dim() == 1
        return grad is not None and grad.is_sparse and grad.sparse_dim() > 0

    def trace(self, param: Tensor, state: Mapping[str, Any], grad: Tensor | None) -> Trace:
        return self.rule.trace(self.flags, param.dim() > 1, self.has_row_only_state(param, state, grad))

    def schema(self, param: Tensor, state: Mapping[str, Any], grad: Tensor | None = None) -> Schema:
        """What the state of `param` should be."""
        present = frozenset(name for name in self.rule.slots if isinstance(state.get(name), Tensor))
        shape = local_real_view(param).shape
        facts = param.dim() > 1, self.has_row_only_state(param, state, grad), self.compensates(param)
        return _schema(self, shape, param.dtype, self.width(param, state), present, *facts)

    def codec(self, slot: Slot, bits: int, precision: torch.dtype) -> Codec:
        bits = max(bits, slot.min_bits)
        if bits > 8:
            return BFLOAT16 if bits == 16 else FLOAT64 if precision == torch.float64 else FLOAT32
        if not self.block_wise:
            return books.dynamic(slot.signed, True)
        return registry.quantized(slot.signed, bool(slot.relative_to), self.four_bit if bits == 4 else None)


def _rounding(rule: Rule, name: str, slot: Slot, new_value: Node | None) -> relative.Rounding:
    """The longer a momentum may keep a value, the more care its rounding takes."""
    if rule.needs_sparse or (new_value is not None and may_be(new_value, read(name, slot))):
        return relative.NESTED
    return relative.QUICK if slot.fades else relative.UNBIASED


@functools.lru_cache(4096)
def _schema(
    config: GroupConfig,
    shape: torch.Size,
    weights: torch.dtype,
    bits: int,
    present: frozenset[str],
    is_matrix: bool,
    is_row_only: bool,
    is_compensated: bool,
) -> Schema:
    rule = config.rule
    precision = torch.promote_types(weights, torch.float32).to_real()
    trace = rule.trace(config.flags, is_matrix, is_row_only)
    used = dict(trace.state)
    declared = {name: kind for name, kind in trace.kinds if isinstance(kind, Slot)}
    row = math.prod(shape[1:]) if rule.needs_sparse else 0
    if rule.needs_sparse and row < _SHORTEST_ROW:
        bits = max(bits, 16)
    slots = [
        SlotInfo(
            name,
            kind,
            # Beside a second moment, that one's error outweighs the bias that spread rates would prevent.
            dither.Stream.of_slot(position, kind.signed, kind.takes_spread_rates and not kind.relative_to),
            name in rule.optional,
            name not in used,
            row,
            _rounding(rule, name, kind, used.get(name)),
        )
        for position, (name, kind) in enumerate(declared.items())
        if name in used or name in present
    ]
    codecs = {slot.name: config.codec(slot.kind, bits, precision) for slot in slots}
    if weights == torch.bfloat16:
        copies = (name for name, kind in declared.items() if isinstance(kind, Weights))
        codecs |= {name: BFLOAT16 for name in copies if used.get(name) is read(name, declared[name])}
    layout = [slot.stored_in(codecs[slot.name]) for slot in slots]
    if is_compensated:
        slots.append(_RESIDUAL)
        layout.append(_RESIDUAL.stored_in(residual.RESIDUAL))
    arrays = tuple(_aux_tensors(config, trace, shape, precision, is_row_only))
    axes = sum(isinstance(array.kind, AxisMaxima) for array in arrays)
    names = *declared, residual.KEY
    keys = frozenset([*names, *map(scale_key, names), *(array.name for array in arrays)])
    surplus_key = accumulator_key(rule.accumulator, axes) if rule.accumulator else None
    count_starts_with = next((name for name, kind in declared.items() if kind.starts_count), None)
    return Schema(tuple(slots), Layout(layout), arrays, keys, surplus_key, count_starts_with)


def _aux_tensors(
    config: GroupConfig, trace: Trace, shape: torch.Size, precision: torch.dtype, is_row_only: bool
) -> Iterator[AuxTensor]:
    for name, _ in trace.state:
        kind = dict(trace.kinds)[name]
        optional = name in config.rule.optional
        if isinstance(kind, Array):
            yield AuxTensor(name, kind, kind.shape, kind.dtype, optional=True)
        elif isinstance(kind, Statistic) and kind.per == "tensor":
            yield AuxTensor(name, kind, (), torch.float64 if kind.is_float64 else precision, optional)
        elif isinstance(kind, Statistic) and kind.per != "optimizer":
            axes = ops.extent_of(kind.per).axes(len(shape), config.flattens)
            yield AuxTensor(name, kind, reduced_shape(shape, axes), precision, optional, axes)
        elif isinstance(kind, AxisMaxima) and (not shape or (is_row_only and len(shape) > 1)):
            yield AuxTensor(accumulator_key(name, 0), kind, tuple(shape[:1]), precision, optional)
        elif isinstance(kind, AxisMaxima):
            for axis in range(len(shape)):
                key = accumulator_key(name, axis)
                yield AuxTensor(key, kind, reduced_shape(shape, [axis]), precision, optional, (axis,))
