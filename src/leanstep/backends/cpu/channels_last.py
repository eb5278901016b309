"""Channels-last weights and gradients on the CPU. A piece is put in logical order, stepped, and put back.

So blocks of state hold the same elements in every memory format.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from leanstep.llvm.vectors import BYTES, I16, I32, I64, Pointer, Value, loop, maximum, minimum, where

_TILE = 8
"""So many channels at so many places are transposed in registers."""


def describe(tensor: Tensor) -> tuple[int, int]:
    """The channels, and the elements in each. Contiguous memory is that of channels of one element."""
    return (tensor.numel(), 1) if tensor.is_contiguous() else (tensor.shape[1], math.prod(tensor.shape[2:]))


def _transpose(rows: list[Value]) -> list[Value]:
    """Interleave 1, 2 and then 4 lanes at a time. Shuffles are quickest within 16 bytes."""
    within = 16 // BYTES[rows[0].element]
    for group in (1, 2, 4):
        span = max(within, 2 * group)
        lower = [
            start + first + other + k
            for start in range(0, _TILE, span)
            for first in range(0, span // 2, group)
            for other in (0, _TILE)
            for k in range(group)
        ]
        pairs = [(rows[k], rows[k + group]) for k in range(_TILE) if not k & group]
        rows = [a.pick((lane + half for lane in lower), b) for a, b in pairs for half in (0, span // 2)]
    return rows if within == _TILE else rows[::2] + rows[1::2]


def _copy_tiles(
    memory: Pointer, ordered: Pointer, shape: Pointer, low: Value, high: Value, back: bool
) -> None:
    """Of one filter, the channels from `low` to `high` at all places that fill a tile."""
    channels, area = map(shape.load, range(2))
    with loop(0, area & -_TILE, _TILE) as place, loop(low, high, _TILE) as channel:
        here = [memory + ((place + k) * channels + channel) for k in range(_TILE)]
        there = [ordered + ((channel + k) * area + place) for k in range(_TILE)]
        sources, targets = (there, here) if back else (here, there)
        for target, row in zip(targets, _transpose([x.load(0, _TILE) for x in sources]), strict=True):
            target.store(0, row)


def _copy_run(run: Pointer, spread: Pointer, area: Value, low: Value, high: Value, back: bool) -> None:
    """Of one filter at one place, the channels from `low` to `high`."""
    middle = low + ((high - low) & -_TILE)
    for begin, end, count in ((low, middle, _TILE), (middle, high, 1)):
        with loop(begin, end, count) as channel:
            here = run + channel
            there = spread + channel * area
            for k in range(count):
                if back:
                    here.store(k, there.load(area * k))
                else:
                    there.store(area * k, here.load(k))


def _copy(memory: Pointer, ordered: Pointer, shape: Pointer, start: Value, stop: Value, back: bool) -> None:
    channels, area = map(shape.load, range(2))
    size = channels * area
    with loop(start / size * size, stop, size) as first:
        begin = maximum(start - first, 0)
        end = minimum(stop - first, size)
        tiles_begin = (begin + area - 1) / area
        tiles_end = tiles_begin + (maximum(end / area - tiles_begin, 0) & -_TILE)
        _copy_tiles(memory + first, ordered + first, shape, tiles_begin, tiles_end, back)
        tiled_places = where(tiles_begin < tiles_end, area & -_TILE, 0)
        edges = [(x / area, x - x / area * area) for x in (begin, end)]
        with loop(0, area) as place:
            low, high = (channel + (place < rest).convert("zext", I64) for channel, rest in edges)
            is_tiled = place < tiled_places
            skipped = [where(is_tiled, x, high) for x in (tiles_begin, tiles_end)]
            with loop(0, is_tiled.convert("zext", I64) + 1) as side:
                span = where(side == 0, low, skipped[1]), where(side == 0, skipped[0], high)
                _copy_run(memory + (first + place * channels), ordered + (first + place), area, *span, back)


@contextmanager
def in_order(
    memory: Pointer, shape: Pointer, start: Value, stop: Value, scratch: Pointer, writes: bool
) -> Iterator[Pointer]:
    """A pointer to the tensor as if it were contiguous, which is valid from `start` to `stop`.

    `scratch` must not be on the stack, or LLVM's instruction combiner may never finish.
    """
    bits = I16 if BYTES[memory.element] == 2 else I32
    ordered = Pointer(scratch.address, bits) + -start
    _copy(Pointer(memory.address, bits), ordered, shape, start, stop, back=False)
    yield Pointer(ordered.address, memory.element)
    if writes:
        _copy(Pointer(memory.address, bits), ordered, shape, start, stop, back=True)
