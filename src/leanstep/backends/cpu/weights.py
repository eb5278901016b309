"""Floats between memory and float32, and the rounding of weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from leanstep.backends.cpu.order import Order
from leanstep.codecs import BLOCK, gradient
from leanstep.codecs.dither import DITHER_PER_ELEMENT, HALF_TINY
from leanstep.codecs.residual import REBIAS
from leanstep.llvm.vectors import F16, F32, I8, I16, I32, Pointer, Value, call, maximum, when, where

ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16}
ELEMENTS |= dict.fromkeys((torch.int8, torch.uint8, gradient.DTYPE), I8)
"""How each dtype lies in memory."""


class Noise:
    """The dither of one block."""

    def __init__(self, first: Value, step: Value, per_step: int, order: Order) -> None:
        self._start = (first * DITHER_PER_ELEMENT + step * per_step).convert("trunc", I32)
        self._table = Pointer.of([k * DITHER_PER_ELEMENT for k in order.elements(BLOCK)], I32)

    def at(self, i: Value, lanes: int) -> Value:
        return self._table.load(i, lanes) + self._start


def widen(stored: Value, order: Order) -> Value:
    """Floats as they lie in memory, as float32."""
    if stored.element == I16:
        return order.lift(stored).view(F32)
    return order.arrange(stored.convert("fpext", F32))


def narrow(values: Value, dtype: torch.dtype, noise: Value | None, order: Order) -> Value:
    """float32 as it lies in memory in `dtype`: dithered by `noise`, or rounded to nearest without it."""
    bits = values.view(I32)
    if dtype == torch.bfloat16:
        nudge = ((bits >> 16) & 1) + 0x7FFF if noise is None else noise.unsigned_shift(16)
        return order.upper(bits + nudge)
    if dtype == torch.float16 and noise is not None:
        lift = where(abs(values) < HALF_TINY, HALF_TINY, 0.0)
        size = (((abs(values) + lift).view(I32) + noise.unsigned_shift(19)) & -(1 << 13)).view(F32) - lift
        values = call("copysign", size, values)
    return order.restore(values).convert("fptrunc", ELEMENTS[dtype])


def join(weights: Value, rest: Value, order: Order) -> Value:
    """Compensated weights as float32."""
    plain, rest = widen(weights, order), order.extend(rest, "sext") << 8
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
