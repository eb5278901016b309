"""The GPU kernels, for any element-wise rule. Each finds its tensors in a table of addresses."""

import triton
import triton.language as tl

from leanstep.backends.triton.codes import widen
from leanstep.backends.triton.span import (
    COLUMNS,
    FIRST,
    INFINITY,
    PART,
    SIZE,
    STEP,
    TILE,
    aligned,
    load,
    step_span,
)

COUNTERS = tl.constexpr(64)
"""Tensors that one program advances. One warp does it, so no other can read a count that is already new."""


@triton.jit(do_not_specialize=["tensors"])
def advance(
    table: tl.tensor,
    settings: tl.tensor,
    coefficients: tl.tensor,
    tensors: tl.tensor,
    RULE: tl.constexpr,
    SETTINGS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Count a step for each tensor and write its coefficients, after a clipping factor of 1."""
    tensor = tl.program_id(0) * COUNTERS + tl.arange(0, COUNTERS)
    live = tensor < tensors
    counter = tl.load(table + tensor * COLUMNS + STEP, mask=live, other=0).to(tl.pointer_type(tl.int64))
    step = tl.load(counter, mask=live, other=0) + 1
    tl.store(counter, step, mask=live)
    values = ()
    for k in tl.static_range(SETTINGS):
        values += (tl.load(settings + k),)  # type: ignore[assignment]
    h = RULE(step.to(tl.float64), values)
    tl.store(coefficients + tensor * WIDTH, 1.0, mask=live)
    for k in tl.static_range(WIDTH - 1):
        tl.store(coefficients + tensor * WIDTH + 1 + k, h[k].to(tl.float32), mask=live)


@triton.jit
def _find_tile(table: tl.tensor, owners: tl.tensor) -> tuple:
    """This program's tensor, its table row, and the index and number of the tile's elements."""
    tile = tl.program_id(0)
    tensor = tl.load(owners + tile)
    row = table + tensor * COLUMNS
    first = (tile - tl.load(row + FIRST)) * TILE
    return tensor, row, first, tl.minimum(tl.load(row + SIZE) - first, TILE).to(tl.int32)


@triton.jit
def step(
    table: tl.tensor,
    owners: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    skipped: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Update one tile of weights and state."""
    tensor, row, first, length = _find_tile(table, owners)
    grad = tl.load(grads + tensor)
    coefficients += tensor * KERNEL.width
    done = (length == TILE) & aligned(row, grad)
    if done:
        done = step_span(row, grad, coefficients, skipped, (first, length, 1), 0, RULE, KERNEL, True)[0]
    if not done:
        while length > 0:
            step_span(row, grad, coefficients, skipped, (first, length, 1), 0, RULE, KERNEL, False)
            first, length = first + PART, length - PART


@triton.jit
def sum_squares(
    table: tl.tensor, owners: tl.tensor, grads: tl.tensor, sums: tl.tensor, ELEMENT: tl.constexpr
) -> None:
    """Sum one tile's finite squared gradients. Adding the sums atomically would differ from run to run."""
    tensor, _, first, length = _find_tile(table, owners)
    grad = tl.load(grads + tensor)
    total = tl.full((), INFINITY, tl.float64)
    if (length == TILE) & (grad & 15 == 0):
        g = widen(load(grad, (first, length, 1), ELEMENT, True))
        total = tl.sum(g * g).to(tl.float64)
    if not total < INFINITY:  # float64 cannot overflow, but is slow on many GPUs
        total = tl.zeros((), tl.float64)
        while length > 0:
            part = widen(load(grad, (first, length, 1), ELEMENT, False))
            finite = tl.where(tl.abs(part) < INFINITY, part, 0.0).to(tl.float64)
            total += tl.sum(finite * finite)
            first, length = first + PART, length - PART
    tl.store(sums + tl.program_id(0), total)
