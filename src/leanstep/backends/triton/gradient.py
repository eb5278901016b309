"""`leanstep.codecs.gradient` in Triton, and the kernel that adds to such a gradient."""

import triton
import triton.language as tl

from leanstep.backends.triton.dither import GRADIENT_STREAM, noise, open_stream
from leanstep.backends.triton.floats import TINY, widen
from leanstep.backends.triton.tiles import BLOCK, INFINITY, PIECE, by_block, load, offsets, store
from leanstep.codecs import gradient

LARGEST = tl.constexpr(float(gradient.LARGEST))
CUBE = tl.constexpr(gradient.CUBE)
NAN_CODE = tl.constexpr(float(gradient.NAN_CODE))
HEADER_BYTES = tl.constexpr(gradient.HEADER_BYTES)
COUNT_PER_WRITE = tl.constexpr(gradient.COUNT_PER_WRITE)


@triton.jit
def _headers(address: tl.tensor, span: tl.tuple, PATH: tl.constexpr) -> tuple:
    return by_block(address - HEADER_BYTES, span, tl.float32, -2, PATH)


@triton.jit
def _fractions(codes: tl.tensor) -> tl.tensor:
    special = codes * (codes - NAN_CODE) * INFINITY
    return tl.where(tl.abs(codes) > LARGEST, special, codes * codes * codes * (1 / CUBE))


@triton.jit
def read(address: tl.tensor, span: tl.tuple, PATH: tl.constexpr) -> tl.tensor:
    headers, live = _headers(address, span, PATH)
    return _fractions(load(address, span, tl.int8, PATH).to(tl.float32)) * tl.load(
        headers, mask=live, other=0
    )


@triton.jit
def _write(
    address: tl.tensor, span: tl.tuple, values: tl.tensor, bits: tl.tensor, PATH: tl.constexpr
) -> None:
    is_finite = tl.abs(values) < INFINITY
    sizes = tl.where(is_finite, tl.abs(values), 0.0)
    peaks = tl.max(sizes, 1, keep_dims=True)
    peaks = tl.where(peaks < TINY, 1.0, peaks)
    cubes = sizes * tl.div_rn(tl.full(peaks.shape, 1, tl.float32), peaks) * CUBE
    below = tl.minimum(tl.floor(tl.exp2(tl.log2(tl.maximum(cubes, 0.5)) * (1 / 3))), LARGEST - 1)
    gaps = 3 * below * (below + 1) + 1
    uniform = (bits >> 8).to(tl.float32) * 2.0**-24
    rounded = tl.where(uniform * gaps < cubes - below * below * below, below + 1, below)
    rounded = tl.where(is_finite, rounded, LARGEST + 1)
    signed = tl.where(values != values, NAN_CODE, tl.where(values < 0, -rounded, rounded))
    norms = tl.sqrt(tl.sum(_fractions(signed) * _fractions(signed), 1, keep_dims=True)) * peaks
    headers, live = _headers(address, span, PATH)
    tl.debug_barrier()  # every warp has read the old peaks
    tl.store(headers, peaks, mask=live)
    tl.store(headers + 1, norms, mask=live)
    store(address, span, signed.to(tl.int8), PATH)


@triton.jit
def _add(
    codes: tl.tensor,
    grad: tl.tensor,
    span: tl.tuple,
    stream: tl.tuple,
    writes: tl.tensor,
    GRADS: tl.constexpr,
    PATH: tl.constexpr,
) -> None:
    values = widen(load(grad, span, GRADS, PATH))
    if writes > 0:
        values += read(codes, span, PATH)
    if not PATH.is_fast:  # the padding of a block whose peak is NaN decodes to NaN
        values = tl.where(offsets(span, PATH) < span[1], values, 0.0)
    _write(codes, span, values, noise(span, stream, PATH), PATH)


@triton.jit(do_not_specialize=["codes", "grad", "counter", "size", "writes"])
def accumulate(
    codes: tl.int64,
    grad: tl.int64,
    counter: tl.int64,
    size: tl.int64,
    writes: tl.int64,
    rates: tl.tensor,
    KERNEL: tl.constexpr,
) -> None:
    """Add one piece. Its tensors come as plain addresses, since each gradient has a launch of its own."""
    first = tl.program_id(0).to(tl.int64) * PIECE
    length = tl.minimum(size - first, PIECE).to(tl.int32)
    count = tl.load(counter.to(tl.pointer_type(tl.int64))) + writes * COUNT_PER_WRITE
    stream = open_stream(rates, count, GRADIENT_STREAM)
    if (length == PIECE) & (grad & 15 == 0):
        _add(codes, grad, (first, length, 1), stream, writes, KERNEL.grads, KERNEL.fast)
    else:
        while length > 0:
            _add(codes, grad, (first, length, 1), stream, writes, KERNEL.grads, KERNEL.careful)
            first += KERNEL.careful.blocks * BLOCK
            length -= KERNEL.careful.blocks * BLOCK
