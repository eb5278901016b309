"""Channels-last weights and gradients on the CPU. A piece is put in logical order, stepped, and put back.

So blocks of state hold the same elements in every memory format.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from leanstep.llvm.vectors import BYTES, I16, I32, Pointer, Value, loop, maximum, minimum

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


def _copy_tile(memory: Pointer, ordered: Pointer, channels: Value, area: Value, back: bool) -> None:
    here = [memory + k * channels for k in range(_TILE)]
    there = [ordered + k * area for k in range(_TILE)]
    sources, targets = (there, here) if back else (here, there)
    for target, row in zip(targets, _transpose([x.load(0, _TILE) for x in sources]), strict=True):
        target.store(0, row)


def _copy_run(memory: Pointer, ordered: Pointer, area: Value, count: int, back: bool) -> None:
    """So many channels at one place."""
    for k in range(count):
        if back:
            memory.store(k, ordered.load(area * k))
        else:
            ordered.store(area * k, memory.load(k))


def _copy(memory: Pointer, ordered: Pointer, shape: Pointer, start: Value, stop: Value, back: bool) -> None:
    """Of each filter, copy whole channels in tiles, and those that are left at its ends one by one."""
    channels, area = map(shape.load, range(2))
    size = channels * area
    tiled = area & -_TILE
    # A leftover place, as in any odd square, is copied beside a tile, whose shuffles hide its stores.
    beside = minimum(area - tiled, tiled / _TILE)

    def at(channel: Value, place: Value) -> tuple[Pointer, Pointer]:
        return memory + (first + place * channels + channel), ordered + (first + channel * area + place)

    with loop(start / size * size, stop, size) as first:
        begin = maximum(start - first, 0)
        end = minimum(stop - first, size)
        tiles_begin = (begin + area - 1) / area
        tiles_end = tiles_begin + (maximum(end / area - tiles_begin, 0) & -_TILE)
        with loop(0, beside) as k, loop(tiles_begin, tiles_end, _TILE) as channel:
            _copy_tile(*at(channel, k * _TILE), channels, area, back)
            _copy_run(*at(channel, tiled + k), area, _TILE, back)
        with loop(beside * _TILE, tiled, _TILE) as place, loop(tiles_begin, tiles_end, _TILE) as channel:
            _copy_tile(*at(channel, place), channels, area, back)
        with loop(tiled + beside, area) as place, loop(tiles_begin, tiles_end, _TILE) as channel:
            _copy_run(*at(channel, place), area, _TILE, back)
        for low, high in ((begin / area, tiles_begin), (tiles_end, (end + area - 1) / area)):
            with (
                loop(low, high) as channel,
                loop(maximum(begin - channel * area, 0), minimum(end - channel * area, area)) as place,
            ):
                _copy_run(*at(channel, place), area, 1, back)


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
