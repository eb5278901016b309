"""Channels-last weights and gradients on the CPU. A chunk is put in logical order, stepped, and put back.

So blocks of state hold the same elements in every memory format.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from leanstep.backends.cpu import transposes
from leanstep.codecs import BLOCK
from leanstep.llvm.jit import LANES
from leanstep.llvm.vectors import BYTES, I16, I32, Pointer, Value, loop, maximum, minimum, where

_TILE = 8
"""So many channels at so many places are transposed in registers."""

_USUAL_AREA = 9
"""Most weights are in 3×3 filters, so those have quicker code of their own."""

USUAL_CHUNK = _USUAL_AREA * BLOCK


def describe(tensor: Tensor) -> tuple[int, int]:
    """The channels, and the elements in each. Contiguous memory is that of channels of one element."""
    return (tensor.numel(), 1) if tensor.is_contiguous() else (tensor.shape[1], math.prod(tensor.shape[2:]))


def _chunk_size(shapes: Pointer) -> Value:
    return maximum(maximum(shapes.load(1), shapes.load(3)), _USUAL_AREA) * BLOCK


def further_ahead(shapes: Pointer) -> Value:
    """Added to the distance of a prefetch. A chunk is scattered over its filter, of up to 1,024 channels."""
    return minimum(_chunk_size(shapes), 8 * USUAL_CHUNK) + 4 * USUAL_CHUNK


@contextmanager
def chunks(shapes: Pointer, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Cut a piece into whole blocks of whole channels, few enough to stay in the first cache."""
    size = _chunk_size(shapes)
    with loop(start / size * size, stop, size) as first:
        yield maximum(first, start), minimum(first + size, stop)


def _copy_rows(
    sources: list[Pointer], targets: list[Pointer], lanes: int, shuffle: Callable[[list[Value]], list[Value]]
) -> None:
    for target, row in zip(targets, shuffle([x.load(0, lanes) for x in sources]), strict=True):
        target.store(0, row)


def _copy_tile(memory: Pointer, ordered: Pointer, channels: Value, area: Value, back: bool) -> None:
    here = [memory + k * channels for k in range(_TILE)]
    there = [ordered + k * area for k in range(_TILE)]
    sources, targets = (there, here) if back else (here, there)
    _copy_rows(sources, targets, _TILE, transposes.eight_by_eight)


def _copy_usual(memory: Pointer, ordered: Pointer, channels: Value, lanes: int, back: bool) -> None:
    """A register of channels, at all places."""
    here = [memory + k * channels for k in range(_USUAL_AREA)]
    there = [ordered + k * lanes for k in range(_USUAL_AREA)]
    if back:
        _copy_rows(there, here, lanes, transposes.deinterleave)
    else:
        _copy_rows(here, there, lanes, transposes.interleave)


def _copy_run(memory: Pointer, ordered: Pointer, area: Value, count: int, back: bool) -> None:
    """So many channels at one place."""
    for k in range(count):
        if back:
            memory.store(k, ordered.load(area * k))
        else:
            ordered.store(area * k, memory.load(k))


def _copy(memory: Pointer, ordered: Pointer, shape: Pointer, start: Value, stop: Value, back: bool) -> None:
    """Of each filter, copy whole channels many at once, and those that are left at its ends one by one."""
    channels, area = map(shape.load, range(2))
    size = channels * area
    lanes = 2 * LANES // BYTES[memory.element]
    tiled = area & -_TILE
    # A leftover place, as in any odd square, is copied beside a tile, whose shuffles hide its stores.
    beside = minimum(area - tiled, tiled / _TILE)

    def at(channel: Value, place: Value | int) -> tuple[Pointer, Pointer]:
        return memory + (first + place * channels + channel), ordered + (first + channel * area + place)

    with loop(start / size * size, stop, size) as first:
        begin = maximum(start - first, 0)
        end = minimum(stop - first, size)
        whole_begin = (begin + area - 1) / area
        whole = maximum(end / area - whole_begin, 0)
        tiles_begin = whole_begin + where(area == _USUAL_AREA, whole & -lanes, 0)
        tiles_end = whole_begin + (whole & -_TILE)
        with loop(whole_begin, tiles_begin, lanes) as channel:
            _copy_usual(*at(channel, 0), channels, lanes, back)
        with loop(0, beside) as k, loop(tiles_begin, tiles_end, _TILE) as channel:
            _copy_tile(*at(channel, k * _TILE), channels, area, back)
            _copy_run(*at(channel, tiled + k), area, _TILE, back)
        with loop(beside * _TILE, tiled, _TILE) as place, loop(tiles_begin, tiles_end, _TILE) as channel:
            _copy_tile(*at(channel, place), channels, area, back)
        with loop(tiled + beside, area) as place, loop(tiles_begin, tiles_end, _TILE) as channel:
            _copy_run(*at(channel, place), area, _TILE, back)
        for low, high in ((begin / area, whole_begin), (tiles_end, (end + area - 1) / area)):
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
