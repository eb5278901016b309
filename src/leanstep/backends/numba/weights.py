"""Floats between memory and float32, and the rounding of weights. `leanstep.codes` defines the arithmetic."""

import math

import torch

from leanstep.backends.numba.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Array,
    Value,
    call,
    maximum,
    where,
)
from leanstep.codes import BLOCK
from leanstep.codes.dither import HALF_TINY, STRIDE
from leanstep.codes.residual import REBIAS

ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16, torch.int8: I8, torch.uint8: I8}
"""How each dtype lies in memory."""


class Noise:
    """The dither of one block, or of `every` so many of its elements."""

    def __init__(self, first: Value, step: Value, walk: int, every: int = 1) -> None:
        self._start = (first * STRIDE + step * walk).convert("trunc", I32)
        self._table = Array.of([k * STRIDE for k in range(0, BLOCK, every)], I32)

    def at(self, i: Value, lanes: int) -> Value:
        return self._table.load(i, lanes) + self._start


def widen(stored: Value) -> Value:
    """Floats as they lie in memory, as float32."""
    if stored.element == I16:
        return (stored.convert("zext", I32) << 16).view(F32)
    return stored.convert("fpext", F32)


def narrow(values: Value, dtype: torch.dtype, noise: Value | None) -> Value:
    """float32 as it lies in memory in `dtype`: dithered by `noise`, or rounded to nearest without it."""
    bits = values.view(I32)
    if dtype == torch.bfloat16:
        nudge = ((bits >> 16) & 1) + 0x7FFF if noise is None else noise.unsigned_shift(16)
        return (bits + nudge).unsigned_shift(16).convert("trunc", I16)
    if dtype == torch.float16 and noise is not None:
        lift = where(abs(values) < HALF_TINY, HALF_TINY, 0.0)
        size = (((abs(values) + lift).view(I32) + noise.unsigned_shift(19)) & -(1 << 13)).view(F32) - lift
        values = call("copysign", size, values)
    return values.convert("fptrunc", ELEMENTS[dtype])


def join(weights: Value, rest: Value) -> Value:
    """Compensated weights as float32."""
    plain, rest = widen(weights), rest.convert("sext", I32)
    if weights.element == I16:  # a weight that someone has zeroed may wrap around to NaN
        values = (plain.view(I32) + (rest << 8)).view(F32)
    else:
        fine = maximum(((weights.view(I16).convert("zext", I32) & 0x7FFF) << 8) + rest, 0)
        size = ((fine + REBIAS) << 5).view(F32)
        values = call("copysign", where(size < HALF_TINY, 2 * size - HALF_TINY, size), plain)
    return where(abs(values - plain) < math.inf, values, plain)


def split(values: Value, dtype: torch.dtype, noise: Value) -> tuple[Value, Value]:
    """float32 as compensated weights and their residuals."""
    if dtype == torch.bfloat16:
        fine = (values.view(I32) + noise.unsigned_shift(24)) >> 8
        pattern = (fine + 128) >> 8
    else:
        lifted = where(abs(values) < HALF_TINY, (abs(values) + HALF_TINY) * 0.5, abs(values))
        fine = ((lifted.view(I32) + noise.unsigned_shift(27)) >> 5) - REBIAS
        pattern = ((fine + 128) >> 8) | (values.view(I32) >> 31 << 15)
    return pattern.convert("trunc", I16).view(ELEMENTS[dtype]), fine.convert("trunc", I8)
