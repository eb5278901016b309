"""Floats between memory and float32, and the rounding of weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from leanstep.backends.cpu.order import Order
from leanstep.codecs import BLOCK, dither, gradient
from leanstep.codecs.dither import HALF_TINY
from leanstep.codecs.residual import REBIAS
from leanstep.llvm.jit import LANES
from leanstep.llvm.sizes import lift_size
from leanstep.llvm.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    call,
    constant,
    loop,
    maximum,
    when,
    where,
)

ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16}
ELEMENTS |= dict.fromkeys((torch.int8, torch.uint8, gradient.DTYPE), I8)
"""How each dtype lies in memory."""

HALF_TINY_BITS = (127 + int(math.log2(HALF_TINY))) << 23


class Noise(NamedTuple):
    """The dither of one stream at one step: that of block 0, and what a later block adds to it."""

    table: Pointer
    upper_halves: Pointer
    start: Value

    @classmethod
    def at_step(cls, count: Value, stream: dither.Stream, order: Order) -> "Noise":
        rates = Pointer.of(dither.TABLE, I32) + stream.first_rate(count)
        count = (count + stream.first_count).convert("trunc", I32)
        noise = cls(Pointer.on_stack(I32, BLOCK), Pointer.on_stack(I32, BLOCK), constant(0, I32))
        with loop(0, BLOCK, LANES) as i:
            noise.table.store(i, order.arrange(rates.load(i, LANES)) * count)
            noise.upper_halves.store(i, noise.table.load(i, LANES).unsigned_shift(16))
        return noise

    def of_block(self, number: Value) -> "Noise":
        return self._replace(start=number.convert("trunc", I32) * dither.PER_BLOCK)

    def at(self, i: Value | int, lanes: int) -> Value:
        return self.table.load(i, lanes) + self.start

    def centered(self, i: Value, lanes: int) -> Value:
        """`at`, with 0x8000 for the lower halves, which are all alike."""
        return self.table.load(i, lanes) + (self.start + 0x8000 - (self.at(0, 1) & 0xFFFF))

    def upper(self, i: Value, lanes: int, above: int = 0) -> Value:
        """`at`, shifted down by 16 bits, under the upper half of `above`.

        The lower halves are all alike, so one sum of words does it.
        """
        start = ((self.table.load(0) & 0xFFFF) + self.start).unsigned_shift(16)
        start = (start | above).spread(lanes)
        return (self.upper_halves.load(i, lanes).view(I16) + start.view(I16)).view(I32)


def widen(stored: Value, order: Order) -> Value:
    """Floats as they lie in memory, as float32."""
    if stored.element == I16:
        return order.lift(stored).view(F32)
    return order.arrange(stored.convert("fpext", F32))


def narrow(values: Value, dtype: torch.dtype, order: Order) -> Value:
    """float32 as it lies in memory in `dtype`, rounded to nearest."""
    bits = values.view(I32)
    if dtype == torch.bfloat16:
        return order.upper(bits + ((bits >> 16) & 1) + 0x7FFF)
    return order.restore(values).convert("fptrunc", ELEMENTS[dtype])


def narrow_dithered(values: Value, dtype: torch.dtype, noise: Noise, i: Value, order: Order) -> Value:
    """As `narrow`, to 16 bits with the dither of the elements from `i`."""
    bits = values.view(I32)
    if dtype == torch.bfloat16:
        return order.upper(bits + noise.upper(i, values.lanes))
    lifted = lift_size(values, constant(HALF_TINY, F32)).view(I32)
    offsets = noise.upper(i, values.lanes, -HALF_TINY_BITS << 3)  # they also change the exponent's bias
    return order.upper_with_signs((lifted << 3) + offsets, bits).view(F16)


def join(weights: Value, rest: Value, order: Order) -> Value:
    """Compensated weights as float32."""
    plain = widen(weights, order)
    rest = order.extend(rest, "sext") << 8
    if weights.element == I16:  # a weight that someone has zeroed may wrap around to NaN
        values = (plain.view(I32) + rest).view(F32)
    else:
        fine = maximum((order.lift(weights.view(I16) & 0x7FFF) + rest) >> 8, 0)
        size = ((fine + REBIAS) << 5).view(F32)
        values = call("copysign", where(size < HALF_TINY, 2 * size - HALF_TINY, size), plain)
    return where(abs(values - plain) < math.inf, values, plain)


def split(values: Value, dtype: torch.dtype, noise: Value, order: Order) -> tuple[Value, Value]:
    """float32 as compensated weights and their residuals."""
    if dtype == torch.bfloat16:
        fine = values.view(I32) + noise.unsigned_shift(24)
    else:
        lifted = where(abs(values) < HALF_TINY, (abs(values) + HALF_TINY) * 0.5, abs(values))
        size = (((lifted.view(I32) + noise.unsigned_shift(27)) >> 5) - REBIAS) << 8
        fine = size | (values.view(I32) >> 31 << 31)
    return order.upper(fine + 0x8000).view(ELEMENTS[dtype]), order.upper(fine << 8).convert("trunc", I8)


@contextmanager
def whole_block(
    arrays: list[tuple[Pointer, int]], length: Value, writes: bool, padding: int
) -> Iterator[list[Pointer]]:
    """The arrays themselves, or padded copies if fewer than BLOCK elements remain.

    Each array comes with its length in a block. The first is the gradients, which are padded with the byte
    `padding` and never written. The others are padded with zeros.
    """
    parts = [(array, Pointer.on_stack(array.element, n), n) for array, n in arrays]
    with when(short := length < BLOCK):
        for k, (array, copy, n) in enumerate(parts):
            copy.fill(0 if k else padding, n)
            copy.copy_from(array, (length * n + (BLOCK - 1)) / BLOCK)
    yield [Pointer(where(short, copy.address, array.address), array.element) for array, copy, _ in parts]
    with when(short):
        for array, copy, n in parts[1:] if writes else ():
            array.copy_from(copy, (length * n + (BLOCK - 1)) / BLOCK)
