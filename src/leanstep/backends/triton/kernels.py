"""The GPU kernels, for any element-wise rule. Each finds its tensors in a table of addresses."""

import torch
import triton
import triton.language as tl

from leanstep.backends.triton.floats import narrow
from leanstep.backends.triton.span import evaluate, step_span
from leanstep.backends.triton.tiles import (
    BLOCK,
    FIRST,
    GROUP,
    INFINITY,
    PIECE,
    SIZE,
    STEP,
    aligned,
    offsets,
    store,
)
from leanstep.codecs import base

LARGEST_TERM = tl.constexpr(torch.finfo(torch.bfloat16).max)
SMALL_SUM = tl.constexpr(base.SMALL_SUM)

COUNTERS = tl.constexpr(64)
"""Tensors that one program advances. One warp does it, so no other can read a count that is already new."""

ADDED = tl.constexpr(4096)
"""Sums of pieces that are added at a time."""


@triton.jit(do_not_specialize=["tensors"])
def advance(
    table: tl.tensor,
    hyperparams: tl.tensor,
    scalars: tl.tensor,
    coefficients: tl.tensor,
    tensors: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Write each tensor's coefficients, and in the last pass count the step."""
    tensor = tl.program_id(0) * COUNTERS + tl.arange(0, COUNTERS)
    live = tensor < tensors
    row = table + tensor * KERNEL.columns
    counter = tl.load(row + STEP, mask=live, other=0).to(tl.pointer_type(tl.int64))
    step = tl.load(counter, mask=live, other=0) + 1
    if KERNEL.writes:
        tl.store(counter, step, mask=live)
    own = hyperparams + tl.load(row + GROUP, mask=live, other=0) * KERNEL.hyperparams
    results = coefficients + tensor * KERNEL.coefficients
    RULE(step.to(tl.float64), own, scalars + tensor * KERNEL.scalars, results, live)


@triton.jit
def _find_piece(
    table: tl.tensor, owners: tl.tensor, operands: tl.tensor, coefficients: tl.tensor, KERNEL: tl.constexpr
) -> tuple:
    """This program's tensor as `evaluate` takes it, and the index and number of the piece's elements."""
    number = tl.load(owners + tl.program_id(0))
    row = table + number * KERNEL.columns
    first = (tl.program_id(0) - tl.load(row + FIRST)) * PIECE
    own = operands + number * KERNEL.operands
    tensor = row, tl.load(own), coefficients + number * KERNEL.coefficients, own
    return tensor, first, tl.minimum(tl.maximum(tl.load(row + SIZE) - first, 0), PIECE).to(tl.int32)


@triton.jit
def step(
    table: tl.tensor,
    owners: tl.tensor,
    operands: tl.tensor,
    coefficients: tl.tensor,
    skipped: tl.tensor,
    rates: tl.tensor,
    RULE: tl.constexpr,
    WRITE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Update one piece of weights and state. The careful path takes all from where the fast one stops."""
    tensor, first, length = _find_piece(table, owners, operands, coefficients, KERNEL)
    TILE: tl.constexpr = KERNEL.fast.blocks * BLOCK
    is_fast = aligned(tensor, KERNEL)
    for _ in range(PIECE // TILE):
        is_fast &= length >= TILE
        if is_fast:
            span = first, length, 1
            is_fast = step_span(tensor, span, 0, skipped, rates, RULE, WRITE, KERNEL, KERNEL.fast)[0]
        if is_fast:
            first += TILE
            length -= TILE
    while length > 0:
        step_span(tensor, (first, length, 1), 0, skipped, rates, RULE, WRITE, KERNEL, KERNEL.careful)
        first += KERNEL.careful.blocks * BLOCK
        length -= KERNEL.careful.blocks * BLOCK


@triton.jit
def _finite_terms(
    tensor: tl.tuple, span: tl.tuple, RESULT: tl.constexpr, RULE: tl.constexpr, KERNEL: tl.constexpr
) -> tl.tensor:
    terms = evaluate(tensor, span, 0, RULE, KERNEL, KERNEL.careful)[3][RESULT]
    is_counted = (offsets(span, KERNEL.careful) < span[1]) & (tl.abs(terms) < INFINITY)
    return tl.where(is_counted, terms, 0.0).to(tl.float64)


@triton.jit
def sums(
    table: tl.tensor,
    owners: tl.tensor,
    operands: tl.tensor,
    coefficients: tl.tensor,
    results: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Find the sums of one piece. Adding them to totals atomically would differ from run to run."""
    tensor, first, length = _find_piece(table, owners, operands, coefficients, KERNEL)
    results += tl.program_id(0)
    done = (length == PIECE) & aligned(tensor, KERNEL)
    if done:
        terms = evaluate(tensor, (first, length, 1), 0, RULE, KERNEL, KERNEL.fast)[3]
        for k in tl.static_range(KERNEL.results):
            quick = tl.sum(terms[k] * terms[k] if KERNEL.squared >> k & 1 else terms[k])
            tl.store(results + k * tl.num_programs(0), quick.to(tl.float64))
            done &= tl.abs(quick) < INFINITY
            if tl.abs(quick) < SMALL_SUM:
                done &= tl.max(tl.abs(terms[k])) == 0
    if not done:  # in float64, which cannot overflow but is slow on many GPUs
        for k in tl.static_range(KERNEL.results):
            total = tl.zeros((), tl.float64)
            offset = length * 0
            while offset < length:
                wide = _finite_terms(tensor, (first + offset, length - offset, 1), k, RULE, KERNEL)
                total += tl.sum(wide * wide if KERNEL.squared >> k & 1 else wide)
                offset += KERNEL.careful.blocks * BLOCK
            tl.store(results + k * tl.num_programs(0), total)


@triton.jit(do_not_specialize=["pieces", "columns"])
def add_up(
    table: tl.tensor, sums: tl.tensor, totals: tl.tensor, pieces: tl.tensor, columns: tl.tensor
) -> None:
    """Add up the sums of one tensor's pieces, in a fixed order. The second axis is for each kind of sum."""
    row = table + tl.program_id(0) * columns
    sums += tl.program_id(1) * pieces + tl.load(row + FIRST)
    left = tl.cdiv(tl.load(row + SIZE), PIECE)
    total = tl.zeros((), tl.float64)
    while left > 0:
        total += tl.sum(tl.load(sums + tl.arange(0, ADDED), mask=tl.arange(0, ADDED) < left, other=0))
        sums += ADDED
        left -= ADDED
    tl.store(totals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), total)


@triton.jit
def _copy_span(
    tensor: tl.tuple, span: tl.tuple, RULE: tl.constexpr, KERNEL: tl.constexpr, PATH: tl.constexpr
) -> None:
    terms = evaluate(tensor, span, 0, RULE, KERNEL, PATH)[3][0]
    stored = narrow(tl.where(tl.abs(terms) <= LARGEST_TERM, terms, 0.0), terms, KERNEL.copies_to, False)
    store(tl.load(tensor[3] + KERNEL.first_result), span, stored, PATH)


@triton.jit
def copy(
    table: tl.tensor,
    owners: tl.tensor,
    operands: tl.tensor,
    coefficients: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Write one piece of the argument of `on_matrix`."""
    tensor, first, length = _find_piece(table, owners, operands, coefficients, KERNEL)
    if (length == PIECE) & aligned(tensor, KERNEL):
        _copy_span(tensor, (first, length, 1), RULE, KERNEL, KERNEL.fast)
    else:
        while length > 0:
            _copy_span(tensor, (first, length, 1), RULE, KERNEL, KERNEL.careful)
            first += KERNEL.careful.blocks * BLOCK
            length -= KERNEL.careful.blocks * BLOCK
