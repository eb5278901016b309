"""A program's view of memory: tiles of shape (blocks, BLOCK), and the table that says where they are.

A `span` is a tile's first index, how many elements follow it, and the blocks from one row to the next. PATH
has the constants of a `tiling.Path`. The fast path takes a whole tile of aligned tensors. The careful path
takes a smaller one, and masks every access.

The sums of lines read a rectangle of a matrix instead. Their span is each element's index, whether it exists,
and its matrix, row and column. On their fast path every row is aligned.
"""

import triton
import triton.language as tl

from leanstep import codecs
from leanstep.backends import base
from leanstep.backends.triton import tiling
from leanstep.backends.triton.ptx import store_from_each_thread

BLOCK = tl.constexpr(codecs.BLOCK)
INFINITY = tl.constexpr(float("inf"))
SIZE, FIRST, WEIGHTS, STEP, GROUP, SLOTS = map(
    tl.constexpr, (base.SIZE, base.FIRST, base.WEIGHTS, base.STEP, base.GROUP, base.SLOTS)
)

PIECE = tl.constexpr(tiling.PIECE)


@triton.jit
def block_numbers(PATH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PATH.blocks)[:, None]


@triton.jit
def offsets(span: tl.tuple, PATH: tl.constexpr) -> tl.tensor:
    return block_numbers(PATH) * span[2] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _offsets_by_run(pitch: tl.tensor, PATH: tl.constexpr, ITEMS: tl.constexpr) -> tl.tensor:
    """Triton deals out a row to the threads in turn, so row k here has the k-th run of every thread."""
    GROUP: tl.constexpr = ITEMS // PATH.groups
    WIDTH: tl.constexpr = GROUP // PATH.runs
    RUN: tl.constexpr = PATH.run * ITEMS // BLOCK
    across = tl.arange(0, PATH.blocks * PATH.groups * WIDTH)[None, :]
    group = across // WIDTH
    starts = group // PATH.groups * pitch + group % PATH.groups * GROUP
    places = tl.arange(0, PATH.runs)[:, None] * WIDTH + (starts + across % WIDTH)
    return tl.max_contiguous(tl.multiple_of(places, (1, RUN)), (1, RUN))


@triton.jit
def load_tile(start: tl.tensor, pitch: tl.tensor, PATH: tl.constexpr, ITEMS: tl.constexpr) -> tl.tensor:
    """A whole tile, whose blocks have so many ITEMS and begin `pitch` items apart.

    The reshapes only rename each thread's registers.
    """
    runs = tl.load(start + _offsets_by_run(pitch, PATH, ITEMS))
    groups = runs.reshape(PATH.runs, PATH.blocks * PATH.groups, ITEMS // PATH.groups // PATH.runs)
    return groups.permute(1, 0, 2).reshape(PATH.blocks, ITEMS)


@triton.jit
def store_tile(start: tl.tensor, pitch: tl.tensor, values: tl.tensor, PATH: tl.constexpr) -> None:
    ITEMS: tl.constexpr = values.shape[1]
    groups = values.reshape(PATH.blocks * PATH.groups, PATH.runs, ITEMS // PATH.groups // PATH.runs)
    runs = groups.permute(1, 0, 2).reshape(PATH.runs, values.numel // PATH.runs)
    tl.store(start + _offsets_by_run(pitch, PATH, ITEMS), runs)


@triton.jit
def load(address: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, PATH: tl.constexpr) -> tl.tensor:
    start = address.to(tl.pointer_type(ELEMENT))
    if len(span) > 3:
        values = tl.load(
            (tl.multiple_of(start, 16) if PATH.is_fast else start) + span[0], mask=span[1], other=0
        )
    elif PATH.is_fast:
        values = load_tile(tl.multiple_of(start + span[0], 16), span[2] * BLOCK, PATH, BLOCK)
    else:
        values = tl.load(start + span[0] + offsets(span, PATH), mask=offsets(span, PATH) < span[1], other=0)
    return values


@triton.jit
def store(address: tl.tensor, span: tl.tuple, values: tl.tensor, PATH: tl.constexpr) -> None:
    start = address.to(tl.pointer_type(values.dtype)) + span[0]
    if PATH.is_fast:
        store_tile(tl.multiple_of(start, 16), span[2] * BLOCK, values, PATH)
    else:
        tl.store(start + offsets(span, PATH), values, mask=offsets(span, PATH) < span[1])


@triton.jit
def by_block(
    address: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, PITCH: tl.constexpr, PATH: tl.constexpr
) -> tuple:
    """Pointers to the first of each block's PITCH elements, and which blocks exist."""
    start = address.to(tl.pointer_type(ELEMENT)) + span[0] // BLOCK * PITCH
    if len(span) > 3:
        pointers, live = start, span[1]
    else:
        blocks = block_numbers(PATH) * span[2]
        pointers, live = start + blocks * PITCH, (blocks * BLOCK < span[1]) | PATH.is_fast
    return pointers, live


@triton.jit
def load_codes(slot: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, PATH: tl.constexpr) -> tuple:
    """A slot's codes of one byte, and the bits of each block's scale."""
    pointers, live = by_block(tl.load(slot + 1), span, tl.int32, 1, PATH)
    return load(tl.load(slot), span, ELEMENT, PATH), tl.load(pointers, mask=live, other=0)


@triton.jit
def store_codes(
    slot: tl.tensor, span: tl.tuple, codes: tl.tensor, scales: tl.tensor, PATH: tl.constexpr
) -> None:
    store(tl.load(slot), span, codes, PATH)
    pointers, live = by_block(tl.load(slot + 1), span, tl.int32, 1, PATH)
    if PATH.is_fast:
        store_from_each_thread(pointers, scales)
    else:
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
