"""Step a tile of blocks: loads, the rule, the test for values that are not finite, and stores."""

import triton
import triton.language as tl

from leanstep import codes
from leanstep.backends import base
from leanstep.backends.triton.codes import decode, encode, narrow, widen
from leanstep.codes import dither

BLOCK = tl.constexpr(codes.BLOCK)
LIMIT = tl.constexpr(codes.LIMIT)
INFINITY = tl.constexpr(float("inf"))
STRIDE = tl.constexpr(dither.STRIDE)
WEIGHT_WALK = tl.constexpr(dither.WEIGHT_WALK)
SIZE, FIRST, WEIGHTS, STEP, CODES, SCALES, COLUMNS = map(
    tl.constexpr, (base.SIZE, base.FIRST, base.WEIGHTS, base.STEP, base.CODES, base.SCALES, base.COLUMNS)
)

TILE = tl.constexpr(8 * codes.BLOCK)
"""Elements that one program steps."""

PART = tl.constexpr(2 * codes.BLOCK)
"""Elements that the careful path takes at a time. More would set the register count for the fast path too."""


@triton.jit
def _offsets(span: tl.tuple, FAST: tl.constexpr) -> tl.tensor:
    """A `span` is its first index, how many elements follow, and the blocks from one row to the next."""
    return block_numbers(FAST) * span[2] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def block_numbers(FAST: tl.constexpr) -> tl.tensor:
    return tl.arange(0, (TILE if FAST else PART) // BLOCK)[:, None]


@triton.jit
def load(address: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    start = address.to(tl.pointer_type(ELEMENT)) + span[0]
    if FAST:
        values = tl.load(tl.multiple_of(start, 16) + _offsets(span, FAST))
    else:
        values = tl.load(start + _offsets(span, FAST), mask=_offsets(span, FAST) < span[1], other=0)
    return values


@triton.jit
def _store(address: tl.tensor, span: tl.tuple, values: tl.tensor, FAST: tl.constexpr) -> None:
    start = address.to(tl.pointer_type(values.dtype)) + span[0]
    if FAST:
        tl.store(tl.multiple_of(start, 16) + _offsets(span, FAST), values)
    else:
        tl.store(start + _offsets(span, FAST), values, mask=_offsets(span, FAST) < span[1])


@triton.jit
def _scales(row: tl.tensor, span: tl.tuple, SLOT: tl.constexpr, FAST: tl.constexpr) -> tuple:
    """Pointers to a slot's scales, and which of them exist."""
    start = tl.load(row + SCALES + SLOT.index).to(tl.pointer_type(tl.int32)) + span[0] // BLOCK
    blocks = block_numbers(FAST) * span[2]
    return start + blocks, blocks * BLOCK < span[1]


@triton.jit
def _read_slot(
    row: tl.tensor, span: tl.tuple, anchor: tl.tensor, SLOT: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    values = tl.zeros_like(anchor)
    if SLOT.used:
        scales = 0
        if SLOT.scaled:
            pointers, live = _scales(row, span, SLOT, FAST)
            scales = tl.load(pointers, mask=live, other=0)
        values = decode(
            load(tl.load(row + CODES + SLOT.index), span, SLOT.element, FAST), scales, anchor, SLOT.code
        )
    return values


@triton.jit
def _write_slot(
    row: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    count: tl.tensor,
    anchor: tl.tensor,
    SLOT: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    if SLOT.used:
        stored, scales, anchor = encode(values, _noise(span, count, SLOT.walk, FAST), anchor, SLOT.code)
        _store(tl.load(row + CODES + SLOT.index), span, stored, FAST)
        if SLOT.scaled:
            pointers, live = _scales(row, span, SLOT, FAST)
            tl.store(pointers, scales, mask=live)
    return anchor


@triton.jit
def _noise(span: tl.tuple, count: tl.tensor, WALK: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    return _offsets(span, FAST).to(tl.uint32) * STRIDE + (span[0].to(tl.uint32) * STRIDE + count * WALK)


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
    """Step a span. Return whether that was done, and slot 1, which for a factored rule is `given`.

    The FAST path takes a whole, aligned tile, and gives up before it writes if any value comes near a limit.
    The careful path takes anything, and skips the elements that are not finite.
    """
    h = ()
    for k in tl.static_range(1, KERNEL.width):
        h += (tl.load(coefficients + k),)  # type: ignore[assignment]
    count = tl.load(tl.load(row + STEP).to(tl.pointer_type(tl.int64))).to(tl.uint32)
    weights = tl.load(row + WEIGHTS)
    before = load(weights, span, KERNEL.weights, FAST)
    g = widen(load(grad, span, KERNEL.grads, FAST)) * tl.load(coefficients)
    old2 = _read_slot(row, span, g, KERNEL.slot2, FAST)
    old1 = given if KERNEL.factored else _read_slot(row, span, old2, KERNEL.slot1, FAST)
    old0 = _read_slot(row, span, old1, KERNEL.slot0, FAST)

    p, s0, s1, s2 = RULE(widen(before), g, old0, old1, old2, h, KERNEL.options)

    after = narrow(p, _noise(span, count, WEIGHT_WALK, FAST), KERNEL.weights, KERNEL.dithered)
    if FAST:
        # A square overflows well before its value passes a limit. The sum also makes every warp finish
        # reading before any writes.
        watched = p * KERNEL.alarm_gain
        squares = g * g + s0 * s0 + s1 * s1 + watched * watched
        done = tl.sum(squares + s2 * s2 if KERNEL.slot2.used else squares) < INFINITY
    else:
        live = _offsets(span, FAST) < span[1]  # under any rule, the state of the padding must stay zero
        sound = live & (tl.abs(g) < INFINITY) & (tl.abs(p) <= KERNEL.largest)
        sound &= (tl.abs(s0) <= LIMIT) & (tl.abs(s1) <= LIMIT) & (tl.abs(s2) <= LIMIT)
        missed = tl.sum((live & ~sound).to(tl.int32))
        tl.atomic_add(skipped, missed.to(tl.int64), mask=missed > 0, sem="relaxed")
        after = tl.where(sound, after, before)
        s0, s1, s2 = tl.where(sound, s0, old0), tl.where(sound, s1, old1), tl.where(sound, s2, old2)
        done = missed >= 0
    if done:
        _store(weights, span, after, FAST)
        anchor = _write_slot(row, span, s2, count, g, KERNEL.slot2, FAST)
        anchor = _write_slot(row, span, s1, count, anchor, KERNEL.slot1, FAST)
        _write_slot(row, span, s0, count, anchor, KERNEL.slot0, FAST)
    return done, s1


@triton.jit
def aligned(row: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Whether a tensor's weights, gradient and codes all allow 16-byte loads."""
    addresses = grad | tl.load(row + WEIGHTS)
    for k in tl.static_range(3):
        addresses |= tl.load(row + CODES + k)
    return addresses & 15 == 0
