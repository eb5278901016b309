"""`leanstep.codecs.relative` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton.dither import noise
from leanstep.backends.triton.floats import bits_of, opaque, real
from leanstep.backends.triton.ptx import bytes_as_floats, clamp_size, floor_as_byte
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import relative

MIN_EXPONENT = tl.constexpr(relative.MIN_EXPONENT)
PEAK_CARRY = tl.constexpr(relative.PEAK_CARRY)
INVERSE_ROOT = tl.constexpr(relative.INVERSE_ROOT)
INVERSE = tl.constexpr(relative.INVERSE)
MIDDLE = tl.constexpr(relative.MIDDLE)
MIDDLE_BITS = tl.constexpr(relative.MIDDLE_BITS)


@triton.jit
def _half_exponent(square: tl.tensor) -> tl.tensor:
    """The exponent of `root(square)`, less that of 2⁻⁶³."""
    return bits_of(square) >> 24


@triton.jit
def scaled_root(square: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """`root(square)` times scales from 2⁻⁶⁴ up."""
    return real(_half_exponent(square) * opaque(1 << 23) + (scales - (63 << 23)))


@triton.jit
def inverse_root(square: tl.tensor) -> tl.tensor:
    return real(_half_exponent(square) * opaque(-(1 << 23)) + (INVERSE_ROOT << 23))


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    codes, scales = load_codes(slot, span, tl.int8, PATH)
    # Fresh state has the scale zero, whose exponent would wrap around.
    half_units = tl.maximum(scales & -128, MIN_EXPONENT << 23) - (1 << 23)
    core = (scales & 127).to(tl.float32)
    wide = bytes_as_floats(codes)
    return tl.fma(wide, 2.0, clamp_size(wide, core * -1.0)) * scaled_root(reference, half_units)


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    ratio = values * inverse_root(reference)
    peak = tl.max(tl.abs(ratio), 1, keep_dims=True)
    exponent = tl.maximum(((bits_of(peak) + (PEAK_CARRY - 1)) >> 23) - 6, MIN_EXPONENT + 1)
    inverse_unit = real((-exponent + INVERSE) << 23)
    core = tl.minimum(254 - tl.ceil(peak * (inverse_unit * 2.0)).to(tl.int32), 127)
    reach = core.to(tl.float32) * real((exponent - 1) << 23)
    dither = real(bits_of(noise(span, stream, PATH) >> 16) + MIDDLE_BITS)
    codes = floor_as_byte(tl.fma(ratio + clamp_size(ratio, reach), inverse_unit, dither), -MIDDLE)
    store_codes(slot, span, codes, (exponent << 23) + core, PATH)
    return values
