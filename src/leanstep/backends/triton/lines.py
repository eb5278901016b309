"""The sums of rows and columns. Each program stores those of one rectangle, so their order is fixed."""

import triton
import triton.language as tl

from leanstep.backends.triton.kernels import LARGEST_TERM
from leanstep.backends.triton.span import evaluate
from leanstep.backends.triton.tiles import SIZE, aligned
from leanstep.backends.triton.vectors import COLUMNS, ROWS

HEIGHT = tl.constexpr(128)
WIDTH = tl.constexpr(64)
"""The size of a program's rectangle."""

AT_ONCE = tl.constexpr(32)
"""The rows that it reads at a time."""


@triton.jit
def _rectangle(
    tensor: tl.tuple,
    number: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
    PATH: tl.constexpr,
) -> None:
    parts = tl.cdiv(columns, WIDTH)
    bands = tl.cdiv(rows, HEIGHT)
    matrix = number // (parts * bands)
    column = number % parts * WIDTH + tl.arange(0, WIDTH)[None, :]
    totals = ()  # type: tuple
    for _ in tl.static_range(KERNEL.results):
        totals += (tl.zeros((AT_ONCE, WIDTH), tl.float32),)
    for turn in range(HEIGHT // AT_ONCE):
        row = number // parts % bands * HEIGHT + turn * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
        live = (row < rows) & (column < columns)
        span = (matrix * rows + row) * columns + column, live, matrix, row, column
        terms = evaluate(tensor, span, 0, RULE, KERNEL, PATH)[3]
        added = ()  # type: tuple
        for k in tl.static_range(KERNEL.results):
            term = tl.where(live & (tl.abs(terms[k]) <= LARGEST_TERM), terms[k], 0.0)
            added += (totals[k] + term,)
            if not KERNEL.by_column >> k & 1:
                results = tl.load(tensor[3] + KERNEL.first_result + k).to(tl.pointer_type(tl.float32))
                places = (matrix * rows + row) * parts + number % parts
                tl.store(results + places, tl.sum(term, 1, keep_dims=True), mask=row < rows)
        totals = added
    for k in tl.static_range(KERNEL.results):
        if KERNEL.by_column >> k & 1:
            sums = tl.load(tensor[3] + KERNEL.first_result + k).to(tl.pointer_type(tl.float32))
            total = tl.sum(totals[k], 0, keep_dims=True)
            tl.store(sums + number // parts * columns + column, total, mask=column < columns)


@triton.jit
def line_sums(
    table: tl.tensor, operands: tl.tensor, coefficients: tl.tensor, RULE: tl.constexpr, KERNEL: tl.constexpr
) -> None:
    """All tensors have one shape."""
    rows = tl.load(operands + ROWS)
    columns = tl.load(operands + COLUMNS)
    each = tl.load(table + SIZE) // (rows * columns) * tl.cdiv(rows, HEIGHT) * tl.cdiv(columns, WIDTH)
    owner = tl.program_id(0) // each
    own = operands + owner * KERNEL.operands
    tensor = table + owner * KERNEL.columns, tl.load(own), coefficients + owner * KERNEL.coefficients, own
    if aligned(tensor, KERNEL) & (columns % 16 == 0):  # the product tells the compiler that rows are aligned
        _rectangle(tensor, tl.program_id(0) % each, rows, columns // 16 * 16, RULE, KERNEL, KERNEL.fast)
    else:
        _rectangle(tensor, tl.program_id(0) % each, rows, columns, RULE, KERNEL, KERNEL.careful)
