"""`leanstep.codecs.minifloat` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton.dither import noise
from leanstep.backends.triton.floats import SIGN, bits_of, real, with_sign
from leanstep.backends.triton.tiles import load_codes, store_codes
from leanstep.codecs import minifloat

ONE = tl.constexpr(minifloat.ONE)
WIDEST = tl.constexpr(minifloat.WIDEST)
SHALLOW, DEEP, DEEPEST = map(tl.constexpr, minifloat.DEPTHS)


@triton.jit
def read(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    codes, scales = load_codes(slot, span, tl.int8, PATH)
    wide = codes.to(tl.int32)
    lifted = real(tl.abs(wide) * (0x200000 >> ((scales + 2) & 3)) + ONE)
    size = tl.minimum(lifted - 1, lifted * 0.5) * real(scales & -4)
    return real(bits_of(size) | (wide & SIGN))


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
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
    offsets = bits_of(noise(span, stream, PATH) >> (32 - shift).to(tl.uint32))
    lifted = bits_of(tl.maximum(size + 1, 2 * size)) - ONE
    codes = (with_sign(lifted, values) + offsets) >> shift
    store_codes(slot, span, codes.to(tl.int8), scales | (width & 3), PATH)
    return values
