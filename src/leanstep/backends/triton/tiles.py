"""A program's view of memory: tiles of shape (blocks, BLOCK), and the table that says where they are.

A `span` is a tile's first index, how many elements follow it, and the blocks from one row to the next.
FAST means a whole tile of aligned tensors. Without it, a tile is smaller and every access is masked.

The sums of lines read a rectangle of a matrix instead. Their span is each element's index, whether it exists,
and its matrix, row and column. FAST then means that every row is aligned.
"""

import triton
import triton.language as tl

from leanstep import codecs
from leanstep.backends import base

BLOCK = tl.constexpr(codecs.BLOCK)
INFINITY = tl.constexpr(float("inf"))
SIZE, FIRST, WEIGHTS, STEP, GROUP, SLOTS = map(
    tl.constexpr, (base.SIZE, base.FIRST, base.WEIGHTS, base.STEP, base.GROUP, base.SLOTS)
)

TILE = tl.constexpr(8 * codecs.BLOCK)
"""Elements that one program steps."""

PART = tl.constexpr(2 * codecs.BLOCK)
"""Elements that the careful path takes at a time. More would set the register count for the fast path too."""


@triton.jit
def block_numbers(FAST: tl.constexpr) -> tl.tensor:
    return tl.arange(0, (TILE if FAST else PART) // BLOCK)[:, None]


@triton.jit
def offsets(span: tl.tuple, FAST: tl.constexpr) -> tl.tensor:
    return block_numbers(FAST) * span[2] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def load(address: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    start = address.to(tl.pointer_type(ELEMENT))
    if len(span) > 3:
        values = tl.load((tl.multiple_of(start, 16) if FAST else start) + span[0], mask=span[1], other=0)
    elif FAST:
        values = tl.load(tl.multiple_of(start + span[0], 16) + offsets(span, FAST))
    else:
        values = tl.load(start + span[0] + offsets(span, FAST), mask=offsets(span, FAST) < span[1], other=0)
    return values


@triton.jit
def store(address: tl.tensor, span: tl.tuple, values: tl.tensor, FAST: tl.constexpr) -> None:
    start = address.to(tl.pointer_type(values.dtype)) + span[0]
    if FAST:
        tl.store(tl.multiple_of(start, 16) + offsets(span, FAST), values)
    else:
        tl.store(start + offsets(span, FAST), values, mask=offsets(span, FAST) < span[1])


@triton.jit
def by_block(
    address: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, PITCH: tl.constexpr, FAST: tl.constexpr
) -> tuple:
    """Pointers to the first of each block's PITCH elements, and which blocks exist."""
    start = address.to(tl.pointer_type(ELEMENT)) + span[0] // BLOCK * PITCH
    if len(span) > 3:
        pointers, live = start, span[1]
    else:
        if FAST and PITCH >= 16:  # codes, which are aligned, and not scales
            start = tl.multiple_of(start, 16)
        blocks = block_numbers(FAST) * span[2]
        pointers, live = start + blocks * PITCH, (blocks * BLOCK < span[1]) | FAST
    return pointers, live


@triton.jit
def load_codes(slot: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, FAST: tl.constexpr) -> tuple:
    """A slot's codes of one byte, and the bits of each block's scale."""
    pointers, live = by_block(tl.load(slot + 1), span, tl.int32, 1, FAST)
    return load(tl.load(slot), span, ELEMENT, FAST), tl.load(pointers, mask=live, other=0)


@triton.jit
def store_codes(
    slot: tl.tensor, span: tl.tuple, codes: tl.tensor, scales: tl.tensor, FAST: tl.constexpr
) -> None:
    store(tl.load(slot), span, codes, FAST)
    pointers, live = by_block(tl.load(slot + 1), span, tl.int32, 1, FAST)
    tl.store(pointers, scales, mask=live)


@triton.jit
def aligned(tensor: tl.tuple, KERNEL: tl.constexpr) -> tl.tensor:
    """Whether a tensor's weights, codes and matrices all allow 16-byte loads."""
    row = tensor[0]
    addresses = tl.load(row + WEIGHTS)
    if KERNEL.packed:
        addresses |= tensor[1]
    for column in tl.static_range(KERNEL.first_matrix, KERNEL.last_matrix):
        addresses |= tl.load(tensor[3] + column)
    for column in tl.static_range(SLOTS, KERNEL.columns, 2):
        addresses |= tl.load(row + column)
    return addresses & 15 == 0
