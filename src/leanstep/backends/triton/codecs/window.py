"""`leanstep.codecs.window` and `core_window` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton import rows
from leanstep.backends.triton.dither import lower_halves, noise
from leanstep.backends.triton.floats import bits_of, opaque, real
from leanstep.backends.triton.ptx import byte_at, multiply_add_unless_zero
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import base, core_window, window

TINY_BITS = tl.constexpr(base.TINY_BITS)
LIMIT_BITS = tl.constexpr(base.LIMIT_BITS)
WINDOW_FINEST = tl.constexpr(core_window.CORE_WINDOW.finest)
WINDOW_COARSEST = tl.constexpr(core_window.CORE_WINDOW.coarsest)
SPAN_BIAS = tl.constexpr(core_window.CORE_WINDOW.span_bias - core_window.CORE_WINDOW.bits)
STALL_SLOPE = tl.constexpr(window.STALL_SLOPE)
STALL_OFFSET = tl.constexpr(window.STALL_OFFSET)
CORE = tl.constexpr(core_window.CORE)
TAILS = tl.constexpr(core_window.TAILS)
DEEPEST = tl.constexpr(core_window.DEEPEST)
FEWEST_CELLS = tl.constexpr(core_window.FEWEST_CELLS)
HIGHEST_BITS = tl.constexpr(core_window.HIGHEST_BITS)


@triton.jit
def find_range(bits: tl.tensor) -> tuple:
    """The largest and the least of each row that are neither zero nor denormal, or zeros."""
    top = tl.max(bits, 1, keep_dims=True)
    top = tl.where(top < TINY_BITS, 0, top)
    # Zero and denormals wrap around, out of the way.
    low = bits_of(tl.min((bits - TINY_BITS).to(tl.uint32, bitcast=True), 1, keep_dims=True)) + TINY_BITS
    return top, tl.where(top == 0, 0, low)


@triton.jit
def fit_window(
    top: tl.tensor, low: tl.tensor, BITS: tl.constexpr, FINEST: tl.constexpr, COARSEST: tl.constexpr
) -> tuple:
    """The base and the shift."""
    POINTS: tl.constexpr = (1 << BITS) - 1
    # The span's exponent gives the right shift, or one too fine.
    guess = (bits_of((top - low).to(tl.float32)) >> 23) - (SPAN_BIAS + BITS)
    shift = tl.minimum(tl.maximum(guess, FINEST), COARSEST)
    shift = tl.minimum(shift + (-(-top >> shift) - (low >> shift) >= POINTS).to(tl.int32), COARSEST)
    return tl.maximum(-(-top >> shift) - POINTS, 0) << shift, shift


@triton.jit
def offsets(uniform: tl.tensor, lower: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """From the noise, and the lower half of its block's."""
    least = (lower * (STALL_SLOPE * (1 << (25 - shift)) + STALL_OFFSET) < 1 << 21).to(tl.int32) << (shift - 1)
    return tl.maximum(bits_of(uniform >> (32 - shift).to(tl.uint32)), least)


@triton.jit
def _nearer(top: tl.tensor, low: tl.tensor, mean: tl.tensor) -> tl.tensor:
    return tl.minimum(-(-top >> 16) - mean, mean - (low >> 16))


@triton.jit
def _encode(bits: tl.tensor, uniform: tl.tensor, lower: tl.tensor) -> tuple:
    """The codes, scales and rounded bits of any blocks."""
    top, low = find_range(bits)
    is_positive = bits >= TINY_BITS
    count = tl.maximum(tl.sum(is_positive.to(tl.int32), 1, keep_dims=True), 1)
    mean = tl.sum(tl.where(is_positive, bits >> 16, 0), 1, keep_dims=True) // count
    plain = fit_window(top, low, 8, WINDOW_FINEST, WINDOW_COARSEST)[1] - 16
    fine = tl.zeros_like(plain)
    for k in tl.static_range(6):
        fine += (_nearer(top, low, mean) > CORE // 2 << k).to(tl.int32)
    has_core = fine + 2 <= plain
    coarse = plain
    for k in tl.static_range(16, 18):
        coarse += (has_core & (-(-top >> (plain + k)) - (low >> (plain + k)) > FEWEST_CELLS)).to(tl.int32)
    fine = tl.where(has_core, tl.maximum(fine, coarse - DEEPEST), plain)
    length = CORE * (1 << fine)
    cell = tl.maximum(-(-top >> (coarse + 16)) - (length >> coarse) - TAILS, 0)
    start = ((mean - (length >> 1) + (1 << coarse >> 1)) >> coarse) - cell
    start = tl.where(has_core, tl.minimum(tl.maximum(start, 1), TAILS), 0)
    first = (cell + start) << coarse

    held = tl.minimum(bits, tl.where(coarse > 7, HIGHEST_BITS, LIMIT_BITS))
    shift = tl.where((held >> 16 >= first) & (held >> 16 < first + length), fine, coarse) + 16
    rounded = tl.where(is_positive, (held + offsets(uniform, lower, shift)) >> shift << shift, 0)
    inside = tl.minimum(tl.maximum((rounded >> 16) - first, 0), length)
    codes = tl.where(is_positive, (((rounded >> 16) - inside) >> coarse) - cell + (inside >> fine), 0)
    return codes, (cell << (coarse + 16)) + (start << 8) + ((coarse - fine) << 5) + fine + 16, rounded


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    """Plain blocks without zeros have shorter code here too, where testing for them needs no barrier."""
    codes, scales = load_codes(slot, span, tl.uint8, PATH)
    wide = codes.to(tl.int32)
    fine = 1 << (scales & 31)
    start = (scales >> 8) & 255
    if PATH.has_one_warp and tl.min(tl.where(start == 0, bits_of(rows.minimum(wide)), 0)) > 0:
        bits = wide * opaque(fine) + (scales & -65536)
    else:
        coarse = fine << ((scales >> 5) & 7)
        inside = tl.maximum(tl.minimum(wide + opaque(-start), opaque(CORE)), 0)
        bits = multiply_add_unless_zero(wide, coarse, inside * (fine - coarse) + (scales & -65536))
    return real(bits)


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    """A tile of plain blocks without zeros, which most are, has shorter code of its own."""
    bits = bits_of(values)
    uniform = noise(span, stream, PATH)
    lower = lower_halves(span, stream, PATH)
    top = bits_of(rows.maximum(values))
    low = bits_of(rows.minimum(values))
    base, shift = fit_window(top, low, 8, WINDOW_FINEST, WINDOW_COARSEST)
    nearer = _nearer(top, low, bits_of(rows.total(bits.to(tl.uint32) >> 16)) >> 8)
    is_plain = (low >= TINY_BITS) & ((shift < 18) | (nearer << 16 > (CORE // 8) * (1 << shift)))
    if PATH.is_fast and tl.min(is_plain.to(tl.int32)) > 0:
        rounded = bits + offsets(uniform, lower, shift)  # as a reference, only its exponent matters
        codes = byte_at(rounded * opaque(1 << (24 - shift)) - (base << (24 - shift)), 3)
        store_codes(slot, span, codes, base | shift, PATH)
    else:
        wide, scales, rounded = _encode(bits, uniform, lower)
        store_codes(slot, span, wide.to(tl.int8), scales, PATH)
    return real(rounded)
