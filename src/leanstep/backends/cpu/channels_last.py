"""Channels-last weights and gradients on the CPU. A piece is put in logical order, stepped, and put back.

So blocks of state hold the same elements in every memory format.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from leanstep.llvm.vectors import BYTES, I16, I32, Pointer, Value, loop, maximum, minimum

_UNROLLED = 8


def describe(tensor: Tensor) -> tuple[int, int]:
    """The channels, and the elements in each. Contiguous memory is that of channels of one element."""
    return (tensor.numel(), 1) if tensor.is_contiguous() else (tensor.shape[1], math.prod(tensor.shape[2:]))


def _copy(memory: Pointer, ordered: Pointer, shape: Pointer, start: Value, stop: Value, back: bool) -> None:
    channels, area = map(shape.load, range(2))
    size = channels * area
    with loop(start / size * size, stop, size) as first, loop(0, area) as place:
        low, high = (
            (x - place + area - 1) / area for x in (maximum(start - first, 0), minimum(stop - first, size))
        )
        run = memory + (first + place * channels)
        spread = ordered + (first + place)
        middle = low + ((high - low) & -_UNROLLED)
        for begin, end, count in ((low, middle, _UNROLLED), (middle, high, 1)):
            with loop(begin, end, count) as channel:
                here = run + channel
                there = spread + channel * area
                if not back:
                    here.prefetch(channels, 1)  # the next run starts there
                for k in range(count):
                    if back:
                        here.store(k, there.load(area * k))
                    else:
                        there.store(area * k, here.load(k))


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
