"""Step one block on the CPU: apply the rule, skip what is not finite, and store the weights and state."""

import itertools
import math

import torch

from leanstep.backends.cpu.block import Block
from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.backends.cpu.weights import Noise, narrow, narrow_dithered, split
from leanstep.codecs.base import BLOCK, LIMIT
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import F32, I32, I64, Pointer, Value, Variable, constant, loop, when, where


def _scanning(block: Block) -> list[CodecEmitter]:
    return [emitter for emitter in block.emitters.values() if emitter.scans_range]


def _apply_rule(block: Block, moved: Pointer) -> Value:
    """Store the new weights in `moved`. Return whether some element may have to be skipped."""
    # A square overflows well before its value passes a limit, so one cheap test clears most blocks.
    squares = [Variable(constant(0, F32).spread(LANES)) for _ in range(2)]
    # float16 has a far lower limit. A separate sum for weights of any dtype would slow 32-bit state.
    float16_squares = Variable(constant(0, F32).spread(LANES))
    buffers = [emitter.new_values for emitter in block.emitters.values()]
    for i, g, (p, *new) in block.results(buffers, meanwhile=block.late.plan_previous):
        moved.store(i, p)
        probes = []
        if block.spec.weights == torch.float16:
            float16_squares.value += p * p
        else:
            probes.append(p)
        probes += [] if block.spec.pass_.spreads_nan else [g]
        for emitter, values, reference in block.with_references(new):
            emitter.scan(i, values, reference)
            probes += [] if emitter.scans_range else [values]
        for total, probe in zip(itertools.cycle(squares), probes):
            total.value += probe * probe
    is_clear = squares[0].value + squares[1].value < math.inf
    is_clear &= float16_squares.value < torch.finfo(torch.float16).max ** 2
    alarm = (~is_clear).any()
    for emitter in _scanning(block):
        alarm |= emitter.finish_scan()
    return alarm


def _round(block: Block, p: Value, i: Value, noise: Noise) -> list[Value]:
    """New weights as they are stored, with their residuals if they are compensated."""
    spec = block.spec
    if spec.compensated:
        return [*split(p, spec.weights, noise.at(i, p.lanes), block.order)]
    if spec.dithered:
        return [narrow_dithered(p, spec.weights, noise, i, block.order)]
    return [narrow(p, spec.weights, block.order)]


def _store_valid(block: Block, moved: Pointer, noise: Noise, skipped: Variable) -> None:
    """Store the weights, but put back the weight and state of each element that must not move."""
    for emitter in _scanning(block):
        emitter.restart_scan()
    with loop(0, BLOCK, LANES) as i:
        stored, (_, g, *old) = block.read(i)
        p = moved.load(i, LANES)
        new = [emitter.new_values.load(i, LANES) for emitter in block.emitters.values()]
        is_valid = (abs(g) < math.inf) & (abs(p) <= torch.finfo(block.spec.weights).max)
        for values in new:
            is_valid &= abs(values) <= LIMIT
        skipped.value += (~is_valid).convert("zext", I32).reduce(Value.__add__).convert("zext", I64)
        for array, after, before in zip(block.weights, _round(block, p, i, noise), stored, strict=True):
            array.store(i, where(block.order.restore(is_valid), after, before))
        kept = [where(is_valid, after, before) for after, before in zip(new, old, strict=True)]
        for emitter, values, reference in block.with_references(kept):
            emitter.new_values.store(i, values)
            emitter.rescan(i, values, reference)
    for emitter in _scanning(block):
        emitter.finish_scan()


def _store_weights(block: Block, moved: Pointer, noise: Noise) -> None:
    if block.spec.weights == torch.float32:  # a loop that only copies would become a call of memcpy
        for first in range(0, BLOCK, WIDE):
            block.weights[0].store(first, block.order.restore(moved.load(first, WIDE)))
        return
    with loop(0, BLOCK, WIDE) as i:
        for array, values in zip(block.weights, _round(block, moved.load(i, WIDE), i, noise), strict=True):
            array.store(i, values)


def step(block: Block, noise: Noise, skipped: Variable) -> None:
    """`noise` is the dither of the weights, which are stored while the scales are being found."""
    moved = Pointer.on_stack(F32, BLOCK)
    alarm = _apply_rule(block, moved)
    with when(alarm):
        _store_valid(block, moved, noise, skipped)
    for emitter in (block.late.previous or block.prefetching())[-1:]:
        emitter.upcoming += block.upcoming[1:]
    emitters = [emitter for emitter in block.emitters.values() if emitter not in block.late.current]
    for emitter in emitters:
        emitter.plan()
    block.late.finish_previous()
    with when(~alarm, likely=True):
        _store_weights(block, moved, noise)
    for emitter in emitters:
        emitter.finish()
    block.late.finish_piece()
