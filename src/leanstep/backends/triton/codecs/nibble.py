"""`leanstep.codecs.nibble` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton.codecs.window import TINY_BITS, find_range, fit_window, offsets
from leanstep.backends.triton.dither import lower_halves, noise
from leanstep.backends.triton.floats import bits_of, opaque, real, with_sign
from leanstep.backends.triton.ptx import clamp_size, multiply_add_unless_zero
from leanstep.backends.triton.tiles import BLOCK, block_numbers, by_block, load_tile, store_tile
from leanstep.codecs import nibble, ratios

PAIRS = tl.constexpr(BLOCK // 2)
QUARTER = tl.constexpr(nibble.QUARTER)
FINEST = tl.constexpr(nibble.WINDOW.finest)
COARSEST = tl.constexpr(nibble.WINDOW.coarsest)
HIGHEST = tl.constexpr(nibble.HIGHEST)
HALF_OFFSET = tl.constexpr(nibble.HALF_OFFSET)
LEAST_SCALE = tl.constexpr(nibble.LEAST_SCALE)
INVERSE_ROOT = tl.constexpr(ratios.INVERSE_ROOT)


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
def _quarters(tile: tl.tensor) -> tl.tensor:
    return tile.reshape(tile.shape[0] * 4, QUARTER)


@triton.jit
def _bytes(address: tl.tensor, span: tl.tuple, PATH: tl.constexpr) -> tuple:
    """Pointers for the careful path, and which of them to follow."""
    pointers, _ = by_block(address, span, tl.uint8, PAIRS, PATH)
    pairs = tl.arange(0, PAIRS)[None, :]
    return pointers + pairs, block_numbers(PATH) * span[2] * BLOCK + 2 * pairs < span[1]


@triton.jit
def _first_byte(address: tl.tensor, span: tl.tuple) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint8)) + (span[0] >> 1), 16)


@triton.jit
def _scales(address: tl.tensor, span: tl.tuple, PATH: tl.constexpr) -> tuple:
    pointers, live = by_block(address, span, tl.int16, 4, PATH)
    return pointers + tl.arange(0, 4)[None, :], live


@triton.jit
def _load(slot: tl.tensor, span: tl.tuple, PATH: tl.constexpr) -> tuple:
    """The codes with a row for each quarter, and the scales."""
    if PATH.is_fast:
        pairs = load_tile(_first_byte(tl.load(slot), span), span[2] * PAIRS, PATH, PAIRS).to(tl.int32)
    else:
        pointers, live = _bytes(tl.load(slot), span, PATH)
        pairs = tl.load(pointers, mask=live, other=0).to(tl.int32)
    codes = _quarters(tl.interleave(pairs & 15, pairs >> 4))
    pointers, live = _scales(tl.load(slot + 1), span, PATH)
    return codes, tl.load(pointers, mask=live, other=0).to(tl.int32).reshape(codes.shape[0], 1)


@triton.jit
def _store(slot: tl.tensor, span: tl.tuple, codes: tl.tensor, scales: tl.tensor, PATH: tl.constexpr) -> None:
    addresses = tl.load(slot), tl.load(slot + 1)
    even, odd = tl.split(codes.reshape(codes.shape[0] // 4, PAIRS, 2))
    pairs = ((even & 15) | (odd << 4)).to(tl.uint8)
    if PATH.is_fast:
        store_tile(_first_byte(addresses[0], span), span[2] * PAIRS, pairs, PATH)
    else:
        pointers, live = _bytes(addresses[0], span, PATH)
        tl.store(pointers, pairs, mask=live)
    pointers, live = _scales(addresses[1], span, PATH)
    tl.store(pointers, scales.reshape(codes.shape[0] // 4, 4).to(tl.int16), mask=live)


@triton.jit
def read_window(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    codes, scales = _load(slot, span, PATH)
    values = real(multiply_add_unless_zero(codes, 1 << ((scales & 7) + FINEST), (scales & -8) << 16))
    return values.reshape(reference.shape[0], BLOCK)


@triton.jit
def write_window(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    """A tile whose values all lie in their windows, as most do, has shorter code of its own."""
    bits = bits_of(_quarters(values))
    uniform = _quarters(noise(span, stream, PATH))
    lower = lower_halves(span, stream, PATH, 4)
    top = tl.max(bits, 1, keep_dims=True)
    low = tl.min(bits, 1, keep_dims=True)
    base, shift = fit_window(top, low, 4, FINEST, COARSEST)
    fits = (low >= tl.maximum(base + (1 << shift), TINY_BITS)) & (real(top) <= HIGHEST)
    if PATH.is_fast and tl.min(fits.to(tl.int32)) > 0:
        rounded = bits + offsets(uniform, lower, shift)
        codes = (rounded - base) >> shift
    else:
        bits = bits_of(tl.minimum(_quarters(values), HIGHEST))
        top, low = find_range(bits)
        base, shift = fit_window(top, low, 4, FINEST, COARSEST)
        rounded = tl.maximum(bits + offsets(uniform, lower, shift), base + (1 << shift))
        rounded = tl.where(bits < TINY_BITS, 0, rounded)
        codes = tl.maximum(rounded - base, 0) >> shift
    _store(slot, span, codes, (base >> 16) + shift - FINEST, PATH)
    # With the highest byte plain to see, the mask costs nothing where only the exponent is used.
    return real(rounded & (-(1 << shift) | -(1 << 24))).reshape(values.shape[0], BLOCK)


@triton.jit
def read_relative(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    codes, scales = _load(slot, span, PATH)
    signed = ((codes ^ 8) - 8).to(tl.float32)
    halves = tl.fma(tl.fma(signed, 2.0, clamp_size(signed, -6.0)), 2.0, clamp_size(signed, -4.0))
    values = halves * scaled_root(_quarters(reference), (tl.maximum(scales, LEAST_SCALE) << 16) - (1 << 23))
    return values.reshape(reference.shape[0], BLOCK)


@triton.jit
def write_relative(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    ratio = _quarters(values * inverse_root(reference))
    peak = tl.max(tl.abs(ratio), 1, keep_dims=True)
    scales = tl.maximum((bits_of(peak * (1 / 6)) + ((1 << 18) - 1)) >> 18 << 2, LEAST_SCALE)
    unit = real(scales << 16)
    factor = tl.div_rn(tl.full(scales.shape, 2, tl.float32), unit)
    lifted = bits_of((tl.abs(ratio) + tl.maximum(tl.abs(ratio), unit)) * factor)
    added = bits_of(_quarters(noise(span, stream, PATH)) >> 16) * 64 + HALF_OFFSET
    _store(slot, span, (with_sign(lifted, ratio) + added) >> 22, scales, PATH)
    return values
