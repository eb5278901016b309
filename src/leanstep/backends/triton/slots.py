"""Read and write a tile of one slot. `leanstep.codecs.quad` explains the planes of the quad code."""

import triton
import triton.language as tl

from leanstep.backends.triton.codes import TINY, decode, encode
from leanstep.backends.triton.nibbles import read_nibbles, write_nibbles
from leanstep.backends.triton.tiles import BLOCK, CODES, SCALES, by_block, load, noise, offsets, store
from leanstep.codecs import quad

QUADS = tl.constexpr(quad.QUADS)


@triton.jit
def _join(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """A tile, from the four elements of each quad."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], BLOCK)


@triton.jit
def _split(tile: tl.tensor) -> tuple:
    even, odd = tl.split(tile.reshape(tile.shape[0], QUADS, 2, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _merge(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a + b) * tl.where(tl.minimum(a, b) < TINY, 1.0, 0.5)


@triton.jit
def _plane(address: tl.tensor, span: tl.tuple, SLOT: tl.constexpr, FAST: tl.constexpr) -> tuple:
    pointers, live = by_block(address, span, tl.uint8, SLOT.pitch, FAST)
    return pointers + tl.arange(0, QUADS)[None, :], live


@triton.jit
def _addresses(row: tl.tensor, SLOT: tl.constexpr) -> tuple:
    return tl.load(row + CODES + SLOT.index), tl.load(row + SCALES + SLOT.index)


@triton.jit
def read_slot(
    row: tl.tensor, span: tl.tuple, reference: tl.tensor, SLOT: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    values = tl.zeros_like(reference)
    if SLOT.nibbles:
        values = read_nibbles(_addresses(row, SLOT), span, reference, SLOT.code, FAST)
    elif SLOT.used:
        address, scales = tl.load(row + CODES + SLOT.index), 0
        if SLOT.scaled:
            pointers, live = by_block(tl.load(row + SCALES + SLOT.index), span, tl.int32, 1, FAST)
            scales = tl.load(pointers, mask=live, other=0)
        if SLOT.code == "window8-quad":
            plane, live = _plane(address, span, SLOT, FAST)
            shared = decode(tl.load(plane, mask=live, other=0), scales, reference, "window8")
            values = _join(shared, shared, shared, shared)
            if not FAST:
                values = tl.where(offsets(span, FAST) < span[1], values, 0.0)
        elif SLOT.code == "relative6":
            plane, live = _plane(address, span, SLOT, FAST)
            a = tl.load(plane, mask=live, other=0)
            b = tl.load(plane + QUADS, mask=live, other=0)
            c = tl.load(plane + 2 * QUADS, mask=live, other=0)
            whole = _join(a, b, c, (a << 6) | ((b & 3) << 4) | ((c & 3) << 2)) & 0xFC
            values = decode(whole.to(tl.int8, bitcast=True), scales, reference, "relative8")
        else:
            values = decode(load(address, span, SLOT.element, FAST), scales, reference, SLOT.code)
    return values


@triton.jit
def write_slot(
    row: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    count: tl.tensor,
    reference: tl.tensor,
    SLOT: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """Encode and store `values`, and return the reference for the slot before."""
    if SLOT.nibbles:
        dither = noise(span, count, SLOT.walk, FAST)
        reference = write_nibbles(_addresses(row, SLOT), span, values, dither, reference, SLOT.code, FAST)
    elif SLOT.used:
        address, dither = tl.load(row + CODES + SLOT.index), noise(span, count, SLOT.walk, FAST)
        if SLOT.code == "window8-quad":
            a, b, c, d = _split(values)
            mean = _merge(_merge(a, b), _merge(c, d))
            codes, scales, shared = encode(mean, _split(dither)[0], reference, "window8")
            reference = _join(shared, shared, shared, shared)
            plane, live = _plane(address, span, SLOT, FAST)
            tl.store(plane, codes, mask=live)
        elif SLOT.code == "relative6":
            codes, scales, reference = encode(values, dither, reference, SLOT.code)
            parts = _split(codes.to(tl.uint8, bitcast=True))
            plane, live = _plane(address, span, SLOT, FAST)
            for k in tl.static_range(3):
                tl.store(plane + k * QUADS, (parts[k] & 0xFC) | ((parts[3] >> (6 - 2 * k)) & 3), mask=live)
        else:
            codes, scales, reference = encode(values, dither, reference, SLOT.code)
            store(address, span, codes, FAST)
        if SLOT.scaled:
            pointers, live = by_block(tl.load(row + SCALES + SLOT.index), span, tl.int32, 1, FAST)
            tl.store(pointers, scales, mask=live)
    return reference
