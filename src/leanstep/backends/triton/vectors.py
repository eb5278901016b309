"""Read the value of each element's matrix, row or column."""

import triton
import triton.language as tl

from leanstep.backends import operands
from leanstep.backends.triton.tiles import BLOCK, block_numbers, offsets

ROWS, COLUMNS = map(tl.constexpr, (operands.ROWS, operands.COLUMNS))


@triton.jit
def _carry(offset: tl.tensor, size: tl.tensor) -> tl.tensor:
    """offset // size, for an offset below size + BLOCK. A division of integers takes twenty instructions."""
    quotient = ((offset.to(tl.float32) + 0.5) * (1 / size.to(tl.float32))).to(tl.int32)
    return tl.where(size < BLOCK, quotient, (offset >= size).to(tl.int32))


@triton.jit
def places(own: tl.tensor, span: tl.tuple, PATH: tl.constexpr) -> tuple:
    """Whether each element exists, and its place among its tensor's matrices, rows and columns."""
    rows = tl.load(own + ROWS)
    columns = tl.load(own + COLUMNS)
    if len(span) > 3:
        _, live, matrix, row, column = span
        row += matrix * rows
    else:
        first = span[0] + block_numbers(PATH) * BLOCK
        top = first // columns
        along = (first - top * columns).to(tl.int32) + tl.arange(0, BLOCK)[None, :]
        down = _carry(along, columns.to(tl.int32))
        matrix = top // rows + _carry((top % rows).to(tl.int32) + down, rows.to(tl.int32))
        row = top + down
        column = along - down * columns.to(tl.int32)
        live = (offsets(span, PATH) < span[1]) | PATH.is_fast
    return live, matrix, row, matrix * columns + column


@triton.jit
def read(address: tl.tensor, place: tl.tensor, live: tl.tensor) -> tl.tensor:
    pointers = address.to(tl.pointer_type(tl.float32)) + place + tl.zeros(live.shape, tl.int32)
    return tl.load(pointers, mask=live, other=0)
