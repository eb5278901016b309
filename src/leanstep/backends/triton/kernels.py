"""The GPU kernels, for any element-wise rule. Each finds its tensors in a table of addresses."""

import triton
import triton.language as tl

from leanstep.backends.triton.codes import widen
from leanstep.backends.triton.span import evaluate, step_span
from leanstep.backends.triton.tiles import (
    COLUMNS,
    FIRST,
    INFINITY,
    PART,
    SIZE,
    STEP,
    TILE,
    aligned,
    load,
    offsets,
)

COUNTERS = tl.constexpr(64)
"""Tensors that one program advances. One warp does it, so no other can read a count that is already new."""

ADDED = tl.constexpr(4096)
"""Sums of tiles that are added at a time."""


@triton.jit(do_not_specialize=["tensors", "commit"])
def advance(
    table: tl.tensor,
    settings: tl.tensor,
    norms: tl.tensor,
    coefficients: tl.tensor,
    tensors: tl.tensor,
    commit: tl.tensor,
    RULE: tl.constexpr,
    SETTINGS: tl.constexpr,
    NORMS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write each tensor's next coefficients, after a clipping factor of 1. With `commit`, count the step."""
    tensor = tl.program_id(0) * COUNTERS + tl.arange(0, COUNTERS)
    live = tensor < tensors
    counter = tl.load(table + tensor * COLUMNS + STEP, mask=live, other=0).to(tl.pointer_type(tl.int64))
    step = tl.load(counter, mask=live, other=0) + 1
    tl.store(counter, step, mask=live & (commit != 0))
    values = ()
    for k in tl.static_range(SETTINGS):
        values += (tl.load(settings + k),)  # type: ignore[assignment]
    for k in tl.static_range(NORMS):
        squares = tl.load(norms + tensor * NORMS + k, mask=live & (commit != 0), other=0)
        values += (tl.sqrt(squares),)  # type: ignore[assignment]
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
def _finite_squares(values: tl.tensor, counted: tl.tensor) -> tl.tensor:
    """Summed in float64, which cannot overflow but is slow on many GPUs."""
    finite = tl.where(counted & (tl.abs(values) < INFINITY), values, 0.0).to(tl.float64)
    return tl.sum(finite * finite)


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
    if not total < INFINITY:
        total = tl.zeros((), tl.float64)
        while length > 0:
            total += _finite_squares(widen(load(grad, (first, length, 1), ELEMENT, False)), True)
            first, length = first + PART, length - PART
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def measure(
    table: tl.tensor,
    owners: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    sums: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Sum the finite squares of one tile's weights, and of its direction."""
    tensor, row, first, length = _find_tile(table, owners)
    grad = tl.load(grads + tensor)
    coefficients += tensor * KERNEL.width
    weights, direction = tl.full((), INFINITY, tl.float64), tl.zeros((), tl.float64)
    if (length == TILE) & aligned(row, grad):
        _, old, new = evaluate(row, grad, coefficients, (first, length, 1), 0, RULE, KERNEL, True)
        weights, direction = tl.sum(old[0] * old[0]).to(tl.float64), tl.sum(new[4] * new[4]).to(tl.float64)
    if not weights + direction < INFINITY:
        weights, direction = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        while length > 0:
            span = first, length, 1
            _stored, given, results = evaluate(row, grad, coefficients, span, 0, RULE, KERNEL, False)
            live = offsets(span, False) < length
            weights += _finite_squares(given[0], live)
            direction += _finite_squares(results[4], live & (tl.abs(given[1]) < INFINITY))
            first, length = first + PART, length - PART
    tl.store(sums + tl.program_id(0), weights)
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), direction)


@triton.jit(do_not_specialize=["tiles"])
def add_up(table: tl.tensor, sums: tl.tensor, totals: tl.tensor, tiles: tl.tensor) -> None:
    """Add up the sums of one tensor's tiles, in a fixed order. The second axis is for each kind of sum."""
    row, kind = table + tl.program_id(0) * COLUMNS, tl.program_id(1)
    sums += kind * tiles + tl.load(row + FIRST)
    left, total = tl.cdiv(tl.load(row + SIZE), TILE), tl.zeros((), tl.float64)
    while left > 0:
        total += tl.sum(tl.load(sums + tl.arange(0, ADDED), mask=tl.arange(0, ADDED) < left, other=0))
        sums, left = sums + ADDED, left - ADDED
    tl.store(totals + tl.program_id(0) * tl.num_programs(1) + kind, total)
