"""`leanstep.codecs.window` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton.floats import bits_of, opaque, real
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import base, window

TINY_BITS = tl.constexpr(base.TINY_BITS)
WINDOW_FINEST = tl.constexpr(window.WINDOW.finest)
WINDOW_COARSEST = tl.constexpr(window.WINDOW.coarsest)
SPAN_BIAS = tl.constexpr(window.WINDOW.span_bias - window.WINDOW.bits)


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
    guess = (bits_of((top - low).to(tl.float32)) >> 23) - (SPAN_BIAS + BITS)
    shift = tl.minimum(tl.maximum(guess, FINEST), COARSEST)
    shift = tl.minimum(shift + (-(-top >> shift) - (low >> shift) >= POINTS).to(tl.int32), COARSEST)
    base = tl.maximum(-(-top >> shift) - POINTS, 0) << shift
    rounded = tl.maximum(bits + bits_of(noise >> (32 - shift).to(tl.uint32)), base + (1 << shift))
    rounded = tl.where(bits < TINY_BITS, 0, rounded)  # as a reference, only its exponent matters
    return (tl.maximum(rounded - base, 0) >> shift).to(tl.uint8), base | shift, real(rounded)


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    codes, scales = load_codes(slot, span, tl.uint8, FAST)
    wide = codes.to(tl.int32)
    return real(tl.where(wide == 0, 0, wide * opaque(1 << (scales & 31)) + (scales & -32)))


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    noise: tl.tensor,
    reference: tl.tensor,
    FAST: tl.constexpr,
) -> tl.tensor:
    codes, scales, stored = encode_window(values, noise, 8, WINDOW_FINEST, WINDOW_COARSEST)
    store_codes(slot, span, codes, scales, FAST)
    return stored
