"""Floats between memory and float32, and the rounding of weights."""

import triton
import triton.language as tl

from leanstep.backends.triton.ptx import upper_words
from leanstep.backends.triton.tiles import INFINITY
from leanstep.codecs import base, dither, residual

REBIAS = tl.constexpr(residual.REBIAS)
TINY = tl.constexpr(base.TINY)
SIGN = tl.constexpr(-(1 << 31))
HALF_TINY = tl.constexpr(dither.HALF_TINY)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def real(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def with_sign(numbers: tl.tensor, floats: tl.tensor) -> tl.tensor:
    """Integers, negated where `floats` have their sign set. A product joins the next sum, unlike a choice."""
    return numbers * ((bits_of(floats) >> 31) | 1)


@triton.jit
def opaque(power_of_two: tl.tensor) -> tl.tensor:
    """Return `power_of_two` as a run-time value.

    `num_programs(2)` is always 1 here, but the compiler does not know that. So it keeps one multiply-add, and
    does not turn it into three instructions for the integer unit, which is the busiest.
    """
    return power_of_two - 1 + tl.num_programs(2)


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """Floats as they lie in memory, as float32. bfloat16 lies as int16."""
    return real(upper_words(stored)) if stored.dtype == tl.int16 else stored.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, noise: tl.tensor, ELEMENT: tl.constexpr, DITHERED: tl.constexpr) -> tl.tensor:
    """float32 as it lies in memory: dithered by `noise`, or rounded to nearest."""
    bits = bits_of(values)
    if tl.int16 == ELEMENT:
        nudge = bits_of(noise >> 16) if DITHERED else ((bits >> 16) & 1) + 0x7FFF
        stored = ((bits + nudge) >> 16).to(tl.int16)
    elif DITHERED:
        lift = tl.where(tl.abs(values) < HALF_TINY, HALF_TINY, 0.0)
        size = real((bits_of(tl.abs(values) + lift) + bits_of(noise >> 19)) & -8192) - lift
        stored = real(bits_of(size) | (bits >> 31 << 31)).to(ELEMENT)
    else:
        stored = values.to(ELEMENT)
    return stored


@triton.jit
def join(weights: tl.tensor, rest: tl.tensor) -> tl.tensor:
    """Compensated weights as float32."""
    plain = widen(weights)
    if weights.dtype == tl.int16:  # a weight that someone has zeroed may wrap around to NaN
        values = real(bits_of(plain) + rest.to(tl.int32) * 256)
    else:
        pattern = weights.to(tl.int16, bitcast=True).to(tl.int32)
        fine = tl.maximum((pattern & 0x7FFF) * 256 + rest.to(tl.int32), 0)
        size = real((fine + REBIAS) << 5)
        size = tl.where(size < HALF_TINY, 2 * size - HALF_TINY, size)
        values = real(bits_of(size) | (pattern & SIGN))
    return tl.where(tl.abs(values - plain) < INFINITY, values, plain)


@triton.jit
def split(values: tl.tensor, noise: tl.tensor, ELEMENT: tl.constexpr) -> tuple:
    """float32 as compensated weights and their residuals."""
    if tl.int16 == ELEMENT:
        fine = (bits_of(values) + bits_of(noise >> 24)) >> 8
        weights = ((fine + 128) >> 8).to(tl.int16)
    else:
        size = tl.abs(values)
        lifted = tl.where(size < HALF_TINY, (size + HALF_TINY) * 0.5, size)
        fine = ((bits_of(lifted) + bits_of(noise >> 27)) >> 5) - REBIAS
        weights = (((fine + 128) >> 8) | (bits_of(values) >> 31 << 15)).to(tl.int16).to(ELEMENT, bitcast=True)
    return weights, fine.to(tl.int8)
