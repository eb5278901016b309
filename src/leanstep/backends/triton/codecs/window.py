"""`leanstep.codecs.window` and `core_window` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton import rows
from leanstep.backends.triton.dither import lower_halves, noise
from leanstep.backends.triton.floats import bits_of, opaque, real
from leanstep.backends.triton.ptx import byte_at, clamp_sum, multiply_add_unless_zero
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import base, core_window, window

TINY_BITS = tl.constexpr(base.TINY_BITS)
LIMIT_BITS = tl.constexpr(base.LIMIT_BITS)
WINDOW_COARSEST = tl.constexpr(core_window.CORE_WINDOW.coarsest)
SPAN_BIAS = tl.constexpr(core_window.CORE_WINDOW.span_bias - core_window.CORE_WINDOW.bits)
STALL_SLOPE = tl.constexpr(window.STALL_SLOPE)
STALL_OFFSET = tl.constexpr(window.STALL_OFFSET)
FINEST = tl.constexpr(core_window.FINEST)
HALF = tl.constexpr(core_window.HALF)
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
    top: tl.tensor, low: tl.tensor, BITS: tl.constexpr, LEAST: tl.constexpr, MOST: tl.constexpr
) -> tuple:
    """The base and the shift."""
    POINTS: tl.constexpr = (1 << BITS) - 1
    # The span's exponent gives the right shift, or one too fine.
    guess = (bits_of((top - low).to(tl.float32)) >> 23) - (SPAN_BIAS + BITS)
    shift = tl.minimum(tl.maximum(guess, LEAST), MOST)
    shift = tl.minimum(shift + (-(-top >> shift) - (low >> shift) >= POINTS).to(tl.int32), MOST)
    return tl.maximum(-(-top >> shift) - POINTS, 0) << shift, shift


@triton.jit
def _stalls(lower: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (lower * (STALL_SLOPE * (1 << (25 - shift)) + STALL_OFFSET) < 1 << 21).to(tl.int32)


@triton.jit
def offsets(uniform: tl.tensor, lower: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """From the noise, and the lower half of its block's."""
    return tl.maximum(bits_of(uniform >> (32 - shift).to(tl.uint32)), _stalls(lower, shift) << (shift - 1))


@triton.jit
def _nearer(top: tl.tensor, low: tl.tensor, mean: tl.tensor) -> tl.tensor:
    return tl.minimum(-(-top >> 16) - mean, mean - (low >> 16))


@triton.jit
def _fit_usual(top: tl.tensor, low: tl.tensor) -> tuple:
    """`coarse`, `start`, and the base in coarse gaps."""
    coarse = fit_window(top, low, 8, FINEST + 16, WINDOW_COARSEST)[1] - 16
    highest = -(-top >> (coarse + 16))
    start = tl.where(coarse > FINEST, highest - (low >> (coarse + 16)) - (HALF - 1), HALF + 1)
    return coarse, start, tl.maximum(highest - HALF - start, 0)


@triton.jit
def _scales(fine: tl.tensor, coarse: tl.tensor, start: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return (cell << (coarse + 16)) + (start << 8) + ((coarse - fine) << 5) + fine + 16


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """From int32 to the bits of the values."""
    fine = 1 << (scales & 31)
    depth = (scales >> 5) & 7
    start = (scales >> 8) & 255
    length = tl.where(depth == 1, 256 - 2 * start, CORE)
    inside = clamp_sum(codes, -start, length)
    return multiply_add_unless_zero(
        codes, fine << depth, inside * (fine - (fine << depth)) + (scales & -65536)
    )


@triton.jit
def _encode(bits: tl.tensor, uniform: tl.tensor, lower: tl.tensor) -> tuple:
    """The codes and scales of any blocks."""
    top, low = find_range(bits)
    is_positive = bits >= TINY_BITS
    count = tl.maximum(tl.sum(is_positive.to(tl.int32), 1, keep_dims=True), 1)
    mean = tl.sum(tl.where(is_positive, bits >> 16, 0), 1, keep_dims=True) // count
    plain, usual_start, usual_cell = _fit_usual(top, low)
    fine = tl.zeros_like(plain) + FINEST
    for k in tl.static_range(FINEST, 6):
        fine += (_nearer(top, low, mean) > CORE // 2 << k).to(tl.int32)
    is_deep = fine + 2 <= plain
    coarse = plain
    for k in tl.static_range(16, 18):
        coarse += (is_deep & (-(-top >> (plain + k)) - (low >> (plain + k)) > FEWEST_CELLS)).to(tl.int32)
    fine = tl.where(is_deep, tl.maximum(fine, coarse - DEEPEST), plain - 1)
    length = tl.where(is_deep, CORE, 256 - 2 * usual_start) << fine
    cell = tl.where(is_deep, tl.maximum(-(-top >> (coarse + 16)) - (length >> coarse) - TAILS, 0), usual_cell)
    start = ((mean - (length >> 1) + (1 << coarse >> 1)) >> coarse) - cell
    start = tl.where(is_deep, tl.minimum(tl.maximum(start, 1), TAILS), usual_start)
    first = (cell + start) << coarse

    held = tl.minimum(bits, tl.where(coarse > 7, HIGHEST_BITS, LIMIT_BITS))
    shift = tl.where((held >> 16 >= first) & (held >> 16 < first + length), fine, coarse) + 16
    words = (held + offsets(uniform, lower, shift)) >> shift << (shift - 16)
    inside = tl.minimum(tl.maximum(words - first, 0), length)
    codes = tl.where(is_positive, ((words - inside) >> coarse) - cell + (inside >> fine), 0)
    return codes, _scales(fine, coarse, start, cell)


@triton.jit
def _encode_usual(bits: tl.tensor, uniform: tl.tensor, lower: tl.tensor, grid: tl.tuple) -> tl.tensor:
    """Codes in the highest byte. What lies inside the core counts twice, which halves the gaps there."""
    coarse, start, cell = grid
    shift = coarse + 16
    length = (-start + HALF + 1) << shift
    first = (cell + start) << shift
    if tl.max(_stalls(lower, shift)) > 0:
        is_inside = (bits >= first) & (bits < first + length)
        least = tl.where(is_inside, _stalls(lower, shift - 1), _stalls(lower, shift)) << 31
        uniform = tl.maximum(uniform, least.to(tl.uint32, bitcast=True))
    stretched = bits + clamp_sum(bits, -first, length)
    return stretched * opaque(1 << (24 - shift)) - (cell << 24) + bits_of(uniform >> 8)


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    codes, scales = load_codes(slot, span, tl.uint8, PATH)
    return real(_decode(codes.to(tl.int32), scales))


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    """A tile of usual blocks without zeros, which most are, has shorter code of its own."""
    bits = bits_of(values)
    uniform = noise(span, stream, PATH)
    lower = lower_halves(span, stream, PATH)
    top = bits_of(rows.maximum(values))
    low = bits_of(rows.minimum(values))
    coarse, start, cell = _fit_usual(top, low)
    nearer = _nearer(top, low, bits_of(rows.total(bits.to(tl.uint32) >> 16)) >> 8)
    is_usual = (low >= TINY_BITS) & ((coarse < FINEST + 2) | (nearer > (1 << coarse) * (CORE // 8)))
    if PATH.is_fast and tl.min(is_usual.to(tl.int32)) > 0:
        codes = byte_at(_encode_usual(bits, uniform, lower, (coarse, start, cell)), 3)
        scales = _scales(coarse - 1, coarse, start, cell)
    else:
        wide, scales = _encode(bits, uniform, lower)
        codes = wide.to(tl.int8)
    store_codes(slot, span, codes, scales, PATH)
    return real(_decode(codes.to(tl.int32) & 255, scales))
