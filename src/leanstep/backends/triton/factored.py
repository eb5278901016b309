"""The GPU kernels of a rule with `AxisMaxima`. `leanstep.backends.factors` explains the edges.

A program steps a strip one block wide and BAND blocks high, so it needs one atomic for each of its columns.
State is coded in consecutive blocks, so the strip's blocks lie a *pitch* apart: the fewest whole blocks that
are also whole rows. Values that are not negative order like their bits, so the maxima are taken on int32.
"""

import triton
import triton.language as tl

from leanstep.backends import factors
from leanstep.backends.triton.span import step_span
from leanstep.backends.triton.tiles import BLOCK, SIZE, aligned, block_numbers

HEIGHT, WIDTH, EDGE, FIRST_AXIS, LAST_AXIS = map(
    tl.constexpr, (factors.HEIGHT, factors.WIDTH, factors.EDGE, factors.FIRST_AXIS, factors.LAST_AXIS)
)
ADDRESS, LENGTH, STRIDE, START, STOP, AXIS_FIELDS = map(
    tl.constexpr,
    (factors.ADDRESS, factors.LENGTH, factors.STRIDE, factors.START, factors.STOP, factors.AXIS_FIELDS),
)

# Our own columns follow: the pitch in blocks, the number of strips, and the first program in each kernel.
PITCH, STRIPS, FIRST_STRIP, FIRST_EDGES, MATRIX_FIELDS = (
    tl.constexpr(factors.MATRIX_FIELDS + k) for k in range(5)
)

# The loops here have fixed bounds and an `if` inside. Triton 3.6 crashes on a `while` that carries a tile,
# and its interpreter on a `range` with a variable bound.
BAND = tl.constexpr(64)
MOST_AXES = tl.constexpr(64)
EDGES = tl.constexpr(512)
"""Edges that one program gathers or scatters."""


@triton.jit
def link(
    matrices: tl.tensor,
    owners: tl.tensor,
    axes: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    GATHER: tl.constexpr,
) -> None:
    """Gather the old edges from the accumulators and clear the new ones, or scatter the new ones back."""
    matrix = matrices + tl.load(owners + tl.program_id(0)) * MATRIX_FIELDS
    own = (tl.program_id(0) - tl.load(matrix + FIRST_EDGES)) * EDGES + tl.arange(0, EDGES)
    live, edge = own < tl.load(matrix + HEIGHT) + tl.load(matrix + WIDTH), tl.load(matrix + EDGE) + own
    values = tl.full((EDGES,), 0x7F800000, tl.int32) if GATHER else tl.load(new + edge, mask=live, other=0)
    count = tl.load(matrix + LAST_AXIS) - tl.load(matrix + FIRST_AXIS)
    for k in range(MOST_AXES):
        if k < count:
            axis = axes + (tl.load(matrix + FIRST_AXIS) + k) * AXIS_FIELDS
            linked = (edge >= tl.load(axis + START)) & (edge < tl.load(axis + STOP))
            place = (edge - tl.load(axis + START)) // tl.load(axis + STRIDE) % tl.load(axis + LENGTH)
            accumulators = tl.load(axis + ADDRESS).to(tl.pointer_type(tl.int32)) + place
            if GATHER:
                values = tl.minimum(values, tl.load(accumulators, mask=linked, other=0x7F800000))
            else:
                tl.atomic_max(accumulators, values, mask=linked, sem="relaxed")
    if GATHER:
        tl.store(old + edge, values, mask=live)
        tl.store(new + edge, 0, mask=live)


@triton.jit
def step(
    table: tl.tensor,
    matrices: tl.tensor,
    owners: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    skipped: tl.tensor,
    rates: tl.tensor,
    RULE: tl.constexpr,
    WRITE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Update one strip of weights, and raise its edges."""
    TILE: tl.constexpr = KERNEL.fast.blocks * BLOCK
    PART: tl.constexpr = KERNEL.careful.blocks * BLOCK
    owner = tl.load(owners + tl.program_id(0))
    row = table + owner * KERNEL.columns
    matrix = matrices + owner * MATRIX_FIELDS
    tensor = row, tl.load(grads + owner), coefficients + owner * KERNEL.coefficients, grads + owner
    size, height, width = tl.load(row + SIZE), tl.load(matrix + HEIGHT), tl.load(matrix + WIDTH)
    old, new = old + tl.load(matrix + EDGE), new + tl.load(matrix + EDGE)
    pitch, strips = tl.load(matrix + PITCH), tl.load(matrix + STRIPS)
    number = tl.program_id(0) - tl.load(matrix + FIRST_STRIP)
    first = (number // strips * BAND * pitch + number % strips) * BLOCK
    stop = tl.minimum(size, first + BAND * pitch * BLOCK)
    top, left, rows_apart = first // width, first % width, pitch * BLOCK // width
    across = tl.arange(0, BLOCK)[None, :]

    reach = ((TILE // BLOCK - 1) * pitch + 1) * BLOCK
    fast = aligned(tensor, KERNEL) & (left + BLOCK <= width) & (first + reach <= stop)
    if fast:  # each block lies within one row
        least = tl.load(old + height + left + across)
        peaks = tl.zeros((TILE // BLOCK, BLOCK), tl.int32)
        for _ in range(BAND * BLOCK // TILE):
            if fast:
                rows = top + block_numbers(KERNEL.fast) * rows_apart
                given = tl.minimum(least, tl.load(old + rows)).to(tl.float32, bitcast=True)
                span = first, stop - first, pitch
                done, values = step_span(
                    tensor, span, given, skipped, rates, RULE, WRITE, KERNEL, KERNEL.fast
                )
                if done:
                    bits = values.to(tl.int32, bitcast=True)
                    peaks = tl.maximum(peaks, bits)
                    tl.atomic_max(new + rows, tl.max(bits, 1, keep_dims=True), sem="relaxed")
                    first, top = first + TILE * pitch, top + TILE // BLOCK * rows_apart
                fast = done & (first + reach <= stop)
        tl.atomic_max(new + height + left + across, tl.max(peaks, 0, keep_dims=True), sem="relaxed")

    if first < stop:
        columns, down = height + (left + across) % width, (left + across) // width
        part_least = tl.load(old + columns)
        part_peaks = tl.zeros((PART // BLOCK, BLOCK), tl.int32)
        for _ in range(BAND * BLOCK // PART):
            if first < stop:
                live = block_numbers(KERNEL.careful) * pitch * BLOCK + across < stop - first
                places = top + block_numbers(KERNEL.careful) * rows_apart + down
                part = tl.minimum(part_least, tl.load(old + places, mask=live, other=0)).to(
                    tl.float32, bitcast=True
                )
                part_span = first, stop - first, pitch
                part = step_span(
                    tensor, part_span, part, skipped, rates, RULE, WRITE, KERNEL, KERNEL.careful
                )[1]
                part_bits = part.to(tl.int32, bitcast=True)
                part_peaks = tl.maximum(part_peaks, part_bits)
                # A block's first and last row take one atomic each, and those between one for each element.
                for end in tl.static_range(2):
                    outer = (left + end * (BLOCK - 1)) // width
                    peak = tl.max(tl.where(down == outer, part_bits, 0), 1, keep_dims=True)
                    outer_rows = top + block_numbers(KERNEL.careful) * rows_apart + outer
                    tl.atomic_max(new + outer_rows, peak, mask=peak > 0, sem="relaxed")
                inner = (down > 0) & (down < (left + BLOCK - 1) // width)
                tl.atomic_max(new + places, part_bits, mask=live & inner, sem="relaxed")
                first, top = first + PART * pitch, top + PART // BLOCK * rows_apart
        tl.atomic_max(new + columns, tl.max(part_peaks, 0, keep_dims=True), sem="relaxed")
