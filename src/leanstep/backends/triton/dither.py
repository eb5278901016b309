"""`leanstep.codecs.dither` in Triton. A stream is a pointer to its first rate, and its count."""

import triton
import triton.language as tl

from leanstep.backends.triton.tiles import BLOCK, block_numbers, load_tile
from leanstep.codecs import dither

PER_BLOCK = tl.constexpr(dither.PER_BLOCK)
LOWER_HALF = tl.constexpr(dither.LOWER_HALF)
ROTATION = tl.constexpr(dither.ROTATION)


def constants(stream: dither.Stream) -> tuple[int, int, int, int]:
    """What `open_stream` takes."""
    return stream.first_rate(0) % BLOCK.value, stream.rotation_bits, stream.first_count, stream.table_offset


GRADIENT_STREAM = tl.constexpr(constants(dither.GRADIENTS))
WEIGHT_STREAM = tl.constexpr(constants(dither.WEIGHTS))


@triton.jit
def open_stream(rates: tl.tensor, count: tl.tensor, STREAM: tl.constexpr) -> tuple:
    first = STREAM[0]
    if STREAM[1]:
        first = tl.multiple_of(((count.to(tl.int32) >> STREAM[1]) * ROTATION + first) & (BLOCK - 1), 4)
    return rates + STREAM[3] + first, count.to(tl.uint32) + STREAM[2]


@triton.jit
def _by_block(span: tl.tuple, PATH: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    blocks = tl.arange(0, PATH.blocks * PARTS)[:, None] // PARTS * span[2]
    return ((span[0] >> 8).to(tl.uint32) + blocks.to(tl.uint32)) * PER_BLOCK


@triton.jit
def noise(span: tl.tuple, stream: tl.tuple, PATH: tl.constexpr) -> tl.tensor:
    """The rates are loaded as a whole tile, so that they get the layout of the others."""
    if PATH.is_fast:
        rates = load_tile(stream[0], 0, PATH, BLOCK)
    else:
        rates = tl.load(stream[0] + tl.arange(0, BLOCK)[None, :] + 0 * block_numbers(PATH))
    return rates.to(tl.uint32, bitcast=True) * stream[1] + _by_block(span, PATH, 1)


@triton.jit
def lower_halves(span: tl.tuple, stream: tl.tuple, PATH: tl.constexpr, PARTS: tl.constexpr = 1) -> tl.tensor:
    """Of each block's noise, in so many rows for each."""
    return ((stream[1] * LOWER_HALF + _by_block(span, PATH, PARTS)) & 0xFFFF).to(tl.int32)
