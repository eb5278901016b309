"""`leanstep.codecs.relative` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton.floats import bits_of, opaque, real
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import relative

MIN_EXPONENT = tl.constexpr(relative.MIN_EXPONENT)
PEAK_CARRY = tl.constexpr(relative.PEAK_CARRY)
INVERSE_ROOT = tl.constexpr(relative.INVERSE_ROOT)
FIXED_POINT = tl.constexpr(relative.FIXED_POINT)


@triton.jit
def _half_exponent(square: tl.tensor) -> tl.tensor:
    """The exponent of `root(square)`, less that of 2⁻⁶³."""
    return bits_of(square) >> 24


@triton.jit
def scaled_root(square: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """`root(square)` times scales from 2⁻⁶³ up."""
    return real(_half_exponent(square) * opaque(1 << 23) + (scales - (63 << 23)))


@triton.jit
def inverse_root(square: tl.tensor) -> tl.tensor:
    return real(_half_exponent(square) * opaque(-(1 << 23)) + (INVERSE_ROOT << 23))


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    codes, scales = load_codes(slot, span, tl.int8, FAST)
    # Fresh state has the scale zero, whose exponent would wrap around.
    return codes.to(tl.float32) * scaled_root(reference, tl.maximum(scales, MIN_EXPONENT << 23))


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    noise: tl.tensor,
    reference: tl.tensor,
    FAST: tl.constexpr,
) -> tl.tensor:
    ratio = values * inverse_root(reference)
    peak = bits_of(tl.max(tl.abs(ratio), 1, keep_dims=True))
    exponent = tl.maximum(((peak + (PEAK_CARRY - 1)) >> 23) - 6, MIN_EXPONENT)
    fixed_point = (ratio * real((-exponent + FIXED_POINT) << 23)).to(tl.int32)
    store_codes(slot, span, ((fixed_point + bits_of(noise >> 16)) >> 16).to(tl.int8), exponent << 23, FAST)
    return values
