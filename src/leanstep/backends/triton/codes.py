"""The state codes and the rounding of weights in Triton. `leanstep.codecs` defines the arithmetic.

Values are tiles of shape (blocks, BLOCK), and scales are int32 bit patterns of shape (blocks, 1).
"""

import triton
import triton.language as tl

from leanstep.backends.triton.tiles import INFINITY
from leanstep.codecs import base, dither, minifloat, relative, residual, window

NAMES = {"float32", "bfloat16", "window8", "relative8", "minifloat8", "residual8"}
NAMES |= {"window4", "relative4", "window8-quad", "relative6"}

ONE = tl.constexpr(minifloat.ONE)
WIDEST = tl.constexpr(minifloat.WIDEST)
SHALLOW, DEEP, DEEPEST = map(tl.constexpr, minifloat.DEPTHS)
REBIAS = tl.constexpr(residual.REBIAS)
TINY = tl.constexpr(base.TINY)
SIGN = tl.constexpr(-(1 << 31))
TINY_BITS = tl.constexpr(1 << 23)
HALF_TINY = tl.constexpr(dither.HALF_TINY)
MIN_EXPONENT = tl.constexpr(relative.MIN_EXPONENT)
WINDOW_FINEST = tl.constexpr(window.WINDOW.finest)
WINDOW_COARSEST = tl.constexpr(window.WINDOW.coarsest)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def real(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def _factor(power_of_two: tl.tensor) -> tl.tensor:
    """The same number, which the compiler can no longer see through: every grid is one deep.

    A product with it stays one multiply-add. The shift, mask and add that would replace it all need the
    integer unit, which is the busiest.
    """
    return power_of_two - 1 + tl.num_programs(2)


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """Floats as they lie in memory, as float32. bfloat16 lies as int16."""
    return real(stored.to(tl.int32) << 16) if stored.dtype == tl.int16 else stored.to(tl.float32)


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


@triton.jit
def _flush(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < TINY, 0.0, values)


@triton.jit
def _half_exponent(square: tl.tensor) -> tl.tensor:
    """The exponent of `root(square)`, less that of 2⁻⁶³."""
    return bits_of(square) >> 24


@triton.jit
def scaled_root(square: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """`root(square)` times scales from 2⁻⁶³ up."""
    return real(_half_exponent(square) * _factor(1 << 23) + (scales - (63 << 23)))


@triton.jit
def inverse_root(square: tl.tensor) -> tl.tensor:
    return real(_half_exponent(square) * _factor(-(1 << 23)) + (190 << 23))


@triton.jit
def encode_window(
    values: tl.tensor, noise: tl.tensor, BITS: tl.constexpr, FINEST: tl.constexpr, COARSEST: tl.constexpr
) -> tuple:
    POINTS: tl.constexpr = (1 << BITS) - 1
    bits = bits_of(values)
    top = tl.max(bits, 1, keep_dims=True)
    top = tl.where(top < TINY_BITS, 0, top)
    # Zero and denormals wrap around, out of the way.
    low = bits_of(tl.min((bits - TINY_BITS).to(tl.uint32, bitcast=True), 1, keep_dims=True)) + TINY_BITS
    low = tl.where(top == 0, 0, low)
    # The span's exponent gives the right shift, or one too fine.
    guess = (bits_of((top - low).to(tl.float32)) >> 23) - (126 + BITS)
    shift = tl.minimum(tl.maximum(guess, FINEST), COARSEST)
    shift = tl.minimum(shift + (-(-top >> shift) - (low >> shift) >= POINTS).to(tl.int32), COARSEST)
    base = tl.maximum(-(-top >> shift) - POINTS, 0) << shift
    rounded = tl.maximum(bits + bits_of(noise >> (32 - shift).to(tl.uint32)), base + (1 << shift))
    rounded = tl.where(bits < TINY_BITS, 0, rounded)  # as an reference, only its exponent matters
    return (tl.maximum(rounded - base, 0) >> shift).to(tl.uint8), base | shift, real(rounded)


@triton.jit
def _encode_relative(values: tl.tensor, noise: tl.tensor, reference: tl.tensor, SPARE: tl.constexpr) -> tuple:
    ratio = values * inverse_root(reference)
    peak = bits_of(tl.max(tl.abs(ratio), 1, keep_dims=True))
    exponent = tl.maximum(((peak + ((0x20000 << SPARE) - 1)) >> 23) - 6, MIN_EXPONENT)
    fixed_point = (ratio * real((270 - exponent) << 23)).to(tl.int32)  # times 65536 / scale
    return ((fixed_point + bits_of(noise >> (16 - SPARE))) >> 16).to(tl.int8), exponent << 23


@triton.jit
def _encode_minifloat(values: tl.tensor, noise: tl.tensor) -> tuple:
    bits = bits_of(tl.abs(values))
    peak = tl.max(bits, 1, keep_dims=True)
    # One sum has the count of values that are not zero, above the sum of their logarithms.
    total = tl.sum(tl.where(bits > 0, (bits >> 20) + (1 << 20), 0), 1, keep_dims=True)
    count = total >> 20
    depth = count * (peak >> 20) - (total & 0xFFFFF)
    width = WIDEST - (depth > count * SHALLOW).to(tl.int32)
    width -= (depth > count * DEEP).to(tl.int32) + (depth > count * DEEPEST).to(tl.int32)
    shift = 23 - width
    scales = tl.maximum(((peak + (1 << shift) - 1) >> 23) - (128 >> width) + 2, width + 1) << 23
    size = tl.abs(values) * real(-scales + 2 * ONE)
    codes = (
        bits_of(tl.maximum(size + 1, 2 * size)) - ONE + bits_of(noise >> (32 - shift).to(tl.uint32))
    ) >> shift
    return tl.where(values < 0, -codes, codes).to(tl.int8), scales | (width & 3)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, reference: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE == "window8":
        wide = codes.to(tl.int32)
        values = real(tl.where(wide == 0, 0, wide * _factor(1 << (scales & 31)) + (scales & -32)))
    elif CODE == "relative8":
        # Fresh state has the scale zero, whose exponent would wrap around.
        values = codes.to(tl.float32) * scaled_root(reference, tl.maximum(scales, MIN_EXPONENT << 23))
    elif CODE == "minifloat8":
        wide = codes.to(tl.int32)
        lifted = real(tl.abs(wide) * (0x200000 >> ((scales + 2) & 3)) + ONE)
        size = tl.minimum(lifted - 1, lifted * 0.5) * real(scales & -4)
        values = real(bits_of(size) | (wide & SIGN))
    else:
        values = widen(codes)
    return values


@triton.jit
def encode(values: tl.tensor, noise: tl.tensor, reference: tl.tensor, CODE: tl.constexpr) -> tuple:
    """The codes, the scales if there are any, and the reference for the slot before."""
    scales = 0
    if CODE == "window8":
        codes, scales, reference = encode_window(values, noise, 8, WINDOW_FINEST, WINDOW_COARSEST)
    elif CODE == "relative8" or CODE == "relative6":
        codes, scales = _encode_relative(values, noise, reference, 2 if CODE == "relative6" else 0)
    elif CODE == "minifloat8":
        codes, scales = _encode_minifloat(values, noise)
    elif CODE == "bfloat16":
        codes = narrow(_flush(values), noise, tl.int16, True)
        reference = widen(codes)
    else:
        codes = _flush(values)
    return codes, scales, reference
