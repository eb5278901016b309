"""`leanstep.codecs.relative` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton import rows
from leanstep.backends.triton.dither import noise
from leanstep.backends.triton.floats import SIGN, bits_of, opaque, real
from leanstep.backends.triton.ptx import add_unless_zero, bytes_as_floats, floor_as_byte
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import relative

BELOW_MIDDLE = tl.constexpr(relative.BELOW_MIDDLE)
BIAS = tl.constexpr(relative.BIAS)
FRACTION = tl.constexpr(relative.FRACTION)
INVERSE = tl.constexpr(relative.INVERSE)
LEAST_UNIT = tl.constexpr(relative.LEAST_UNIT)
LIFT = tl.constexpr(relative.LIFT)
MAX_SPAN = tl.constexpr(relative.MAX_SPAN)
MIDDLE = tl.constexpr(relative.MIDDLE)
MIDDLE_BITS = tl.constexpr(relative.MIDDLE_BITS)
PEAK_BITS = tl.constexpr(relative.PEAK_BITS)
SMOOTH = tl.constexpr(relative.SMOOTH)
SMOOTH_MASK = tl.constexpr(relative.SMOOTH_MASK)
STEPPED_MASK = tl.constexpr(relative.STEPPED_MASK)


@triton.jit
def _half(square_bits: tl.tensor) -> tl.tensor:
    return bits_of(square_bits.to(tl.uint32, bitcast=True) >> 1)


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    codes, scales = load_codes(slot, span, tl.int8, PATH)
    mask = tl.where(scales & SMOOTH != 0, SMOOTH_MASK, STEPPED_MASK)
    factors = _half(bits_of(reference) & mask) + opaque((scales & -65536) - BIAS)
    return real(add_unless_zero(bits_of(bytes_as_floats(codes)), factors))


@triton.jit
def _peak(values: tl.tensor, square_bits: tl.tensor) -> tl.tensor:
    """The largest span. With the sizes inverted, the shift joins a sum, and takes no register."""
    return -bits_of(rows.minimum((~bits_of(values) & ~SIGN) + _half(square_bits))) + ~SIGN


@triton.jit
def is_too_large(values: tl.tensor, unrounded: tl.tensor) -> tl.tensor:
    """For each row, whether the fast path of `write_ratio` cannot take it. That includes NaN and infinity."""
    return _peak(values, bits_of(unrounded)) > MAX_SPAN


@triton.jit
def _round_by_value(exact: tl.tensor, shifts: tl.tensor, dither: tl.tensor) -> tl.tensor:
    """The codes, plus MIDDLE."""
    below = tl.floor(exact)
    high = real(bits_of(below + 1) + shifts)
    gap = high - real(bits_of(below) + shifts)
    is_up = high - real(bits_of(exact) + shifts) <= (dither - BELOW_MIDDLE) * gap
    return below + tl.where(is_up, MIDDLE + 1.0, MIDDLE + 0.0)


@triton.jit
def _store(
    slot: tl.tensor,
    span: tl.tuple,
    differences: tl.tensor,
    square_bits: tl.tensor,
    peak: tl.tensor,
    stream: tl.tuple,
    ROUNDING: tl.constexpr,
    PATH: tl.constexpr,
) -> None:
    """`differences` are the spans, with the signs of their values added."""
    GRAIN: tl.constexpr = ROUNDING[0]
    BY_VALUE: tl.constexpr = ROUNDING[1]
    unit = tl.maximum((peak + (BIAS - PEAK_BITS + GRAIN - 1)) & -GRAIN, LEAST_UNIT)
    lifted = real(differences + opaque(-(unit & FRACTION) + LIFT))
    dither = real(bits_of(noise(span, stream, PATH) >> 16) + MIDDLE_BITS)
    inverse = real(-(unit & ~FRACTION) + INVERSE)
    if BY_VALUE:
        rounded = _round_by_value(lifted * inverse, (_half(square_bits) + unit) & FRACTION, dither)
    else:
        rounded = tl.fma(lifted, inverse, dither)
    store_codes(slot, span, floor_as_byte(rounded, -MIDDLE), unit + SMOOTH, PATH)


@triton.jit
def _store_clamped(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    square_bits: tl.tensor,
    stream: tl.tuple,
    ROUNDING: tl.constexpr,
    PATH: tl.constexpr,
) -> None:
    spans = tl.minimum((bits_of(values) & ~SIGN) - _half(square_bits), MAX_SPAN)
    peak = tl.max(spans, 1, keep_dims=True)
    _store(slot, span, spans + (bits_of(values) & SIGN), square_bits, peak, stream, ROUNDING, PATH)


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    ROUNDING: tl.constexpr,
    PATH: tl.constexpr,
) -> tl.tensor:
    _store_clamped(slot, span, values, bits_of(reference) & SMOOTH_MASK, stream, ROUNDING, PATH)
    return values


@triton.jit
def write_ratio(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    unrounded: tl.tensor,
    ROUNDING: tl.constexpr,
    PATH: tl.constexpr,
) -> tl.tensor:
    """The fast path has given up already if a ratio is too large, or if a square has a minus sign."""
    square_bits = bits_of(unrounded)
    if PATH.is_fast:
        differences = bits_of(values) - (square_bits >> 1)
        _store(slot, span, differences, square_bits, _peak(values, square_bits), stream, ROUNDING, PATH)
    else:
        _store_clamped(slot, span, values, tl.maximum(square_bits, 0), stream, ROUNDING, PATH)
    return values
