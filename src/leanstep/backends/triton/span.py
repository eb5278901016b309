"""Step a tile of blocks: loads, the rule, the test for values that are not finite, and stores."""

import triton
import triton.language as tl

from leanstep import codecs
from leanstep.backends import base
from leanstep.backends.triton.codes import TINY, join, narrow, split, widen
from leanstep.backends.triton.slots import read_slot, write_slot
from leanstep.backends.triton.tiles import INFINITY, STEP, WEIGHTS, load, noise, offsets, store
from leanstep.codecs import dither

LIMIT = tl.constexpr(codecs.LIMIT)
WEIGHT_DITHER_PER_STEP = tl.constexpr(dither.WEIGHT_DITHER_PER_STEP)
RESIDUAL = tl.constexpr(base.CODES + base.RESIDUAL)


@triton.jit
def _lower(stored: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    """`leanstep.backends.tiny` explains these two."""
    return tl.maximum(stored - TINY, stored * SLOT.floor) if SLOT.lifted else stored


@triton.jit
def _lift(values: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    return tl.where(values > 0, values + TINY, values) if SLOT.lifted else values


@triton.jit
def evaluate(
    row: tl.tensor,
    grad: tl.tensor,
    coefficients: tl.tensor,
    span: tl.tuple,
    given: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple:
    """The weights and residuals as stored, the rule's arguments, and its results.

    For a factored rule, slot 1 is `given`.
    """
    h = ()
    for k in tl.static_range(1, KERNEL.width):
        h += (tl.load(coefficients + k),)  # type: ignore[assignment]
    weights, rest = load(tl.load(row + WEIGHTS), span, KERNEL.weights, FAST), 0
    if KERNEL.compensated:
        rest = load(tl.load(row + RESIDUAL), span, tl.int8, FAST)
    p = join(weights, rest) if KERNEL.compensated else widen(weights)
    g = widen(load(grad, span, KERNEL.grads, FAST))
    if KERNEL.clipped:
        g *= tl.load(coefficients)
    if KERNEL.maximize:
        g *= -1
    s2 = read_slot(row, span, g, KERNEL.slot2, FAST)
    s1 = given if KERNEL.factored else read_slot(row, span, s2, KERNEL.slot1, FAST)
    s0 = read_slot(row, span, s1, KERNEL.slot0, FAST)
    new = RULE(
        p, g, _lower(s0, KERNEL.slot0), _lower(s1, KERNEL.slot1), _lower(s2, KERNEL.slot2), h, KERNEL.options
    )
    return (weights, rest), (p, g, s0, s1, s2), new


@triton.jit
def step_span(
    row: tl.tensor,
    grad: tl.tensor,
    coefficients: tl.tensor,
    skipped: tl.tensor,
    span: tl.tuple,
    given: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple:
    """Step a span. Return whether that was done, and slot 1.

    The FAST path gives up before it writes if any value comes near a limit. The careful path takes anything,
    and skips the elements that are not finite.
    """
    count = tl.load(tl.load(row + STEP).to(tl.pointer_type(tl.int64))).to(tl.uint32)
    before, old, new = evaluate(row, grad, coefficients, span, given, RULE, KERNEL, FAST)
    g, p = old[1], new[0]
    s0, s1, s2 = _lift(new[1], KERNEL.slot0), _lift(new[2], KERNEL.slot1), _lift(new[3], KERNEL.slot2)
    if KERNEL.compensated:
        weights, rest = split(p, noise(span, count, WEIGHT_DITHER_PER_STEP, FAST), KERNEL.weights)
    else:
        weights = narrow(p, noise(span, count, WEIGHT_DITHER_PER_STEP, FAST), KERNEL.weights, KERNEL.dithered)

    moves = g != 0 if KERNEL.skip_zeros else True
    if FAST:
        # A square overflows well before its value passes a limit. The sum also makes every warp finish
        # reading before any writes.
        watched = p * KERNEL.alarm_gain
        squares = g * g + watched * watched
        if KERNEL.slot0.used:
            squares += s0 * s0
        if KERNEL.slot1.used or KERNEL.factored:
            squares += s1 * s1
        if KERNEL.slot2.used:
            squares += s2 * s2
        done = tl.sum(squares) < INFINITY
    else:
        moves = (offsets(span, FAST) < span[1]) & moves  # under any rule, the padding's state must stay zero
        sound = (tl.abs(g) < INFINITY) & (tl.abs(p) <= KERNEL.largest)
        sound &= (tl.abs(s0) <= LIMIT) & (tl.abs(s1) <= LIMIT) & (tl.abs(s2) <= LIMIT)
        missed = tl.sum((moves & ~sound).to(tl.int32))
        tl.atomic_add(skipped, missed.to(tl.int64), mask=missed > 0, sem="relaxed")
        moves &= sound
        done = missed >= 0
    if KERNEL.skip_zeros or not FAST:
        weights = tl.where(moves, weights, before[0])
        if KERNEL.compensated:
            rest = tl.where(moves, rest, before[1])
        s0, s1, s2 = tl.where(moves, s0, old[2]), tl.where(moves, s1, old[3]), tl.where(moves, s2, old[4])
    if done:
        store(tl.load(row + WEIGHTS), span, weights, FAST)
        if KERNEL.compensated:
            store(tl.load(row + RESIDUAL), span, rest, FAST)
        reference = write_slot(row, span, s2, count, g, KERNEL.slot2, FAST)
        reference = write_slot(row, span, s1, count, reference, KERNEL.slot1, FAST)
        write_slot(row, span, s0, count, reference, KERNEL.slot0, FAST)
    return done, s1
