"""The GPU kernels, for any rule. Each finds its tensors in a table of addresses."""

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
SLOT_WALKS = tl.constexpr(dither.SLOT_WALKS)
WEIGHT_WALK = tl.constexpr(dither.WEIGHT_WALK)
SIZE, FIRST, WEIGHTS, STEP, CODES, SCALES, COLUMNS = map(
    tl.constexpr, (base.SIZE, base.FIRST, base.WEIGHTS, base.STEP, base.CODES, base.SCALES, base.COLUMNS)
)

ROWS = tl.constexpr(8)
TILE = tl.constexpr(ROWS.value * codes.BLOCK)
"""Elements that one program steps."""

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
    """Count a step for each tensor and write its coefficients, after the clipping factor."""
    tensor = tl.program_id(0) * COUNTERS + tl.arange(0, COUNTERS)
    live = tensor < tensors
    counter = tl.load(table + tensor * COLUMNS + STEP, mask=live, other=0).to(tl.pointer_type(tl.int64))
    step = tl.load(counter, mask=live, other=0) + 1
    tl.store(counter, step, mask=live)
    values = ()
    for k in tl.static_range(SETTINGS):
        values += (tl.load(settings + 1 + k),)
    h = RULE(step.to(tl.float64), values)
    tl.store(coefficients + tensor * WIDTH, tl.load(settings).to(tl.float32), mask=live)
    for k in tl.static_range(WIDTH - 1):
        tl.store(coefficients + tensor * WIDTH + 1 + k, h[k].to(tl.float32), mask=live)


@triton.jit
def _pointers(address: tl.tensor, first: tl.tensor, ELEMENT: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    start = address.to(tl.pointer_type(ELEMENT)) + first
    if WHOLE:
        start = tl.multiple_of(start, 16)
    return start + _offsets()


@triton.jit
def _offsets() -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _load(pointers: tl.tensor, length: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if WHOLE else tl.load(pointers, mask=_offsets() < length, other=0)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, length: tl.tensor, WHOLE: tl.constexpr) -> None:
    if WHOLE:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, mask=_offsets() < length)


@triton.jit
def _scale_pointers(row: tl.tensor, first: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    start = tl.load(row + SCALES + SLOT).to(tl.pointer_type(tl.int32)) + first // BLOCK
    return start + tl.arange(0, ROWS)[:, None]


@triton.jit
def _read_slot(
    row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    anchor: tl.tensor,
    SLOT: tl.constexpr,
    KERNEL: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    values = tl.zeros((ROWS, BLOCK), tl.float32)
    if KERNEL.codes[SLOT] != "":
        scales = 0
        if KERNEL.scaled[SLOT]:
            live = tl.arange(0, ROWS)[:, None] * BLOCK < length
            scales = tl.load(_scale_pointers(row, first, SLOT), mask=live, other=0)
        pointers = _pointers(tl.load(row + CODES + SLOT), first, KERNEL.elements[SLOT], WHOLE)
        values = decode(_load(pointers, length, WHOLE), scales, anchor, KERNEL.codes[SLOT])
    return values


@triton.jit
def _write_slot(
    row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    phase: tl.tensor,
    step: tl.tensor,
    anchor: tl.tensor,
    SLOT: tl.constexpr,
    KERNEL: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    if KERNEL.codes[SLOT] != "":
        stored, scales, anchor = encode(values, phase + step * SLOT_WALKS[SLOT], anchor, KERNEL.codes[SLOT])
        _store(_pointers(tl.load(row + CODES + SLOT), first, KERNEL.elements[SLOT], WHOLE), stored, length, WHOLE)
        if KERNEL.scaled[SLOT]:
            live = tl.arange(0, ROWS)[:, None] * BLOCK < length
            tl.store(_scale_pointers(row, first, SLOT), scales, mask=live)
    return anchor


@triton.jit
def _step_tile(
    row: tl.tensor,
    grad: tl.tensor,
    coefficients: tl.tensor,
    skipped: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    h = ()
    for k in tl.static_range(1, KERNEL.width):
        h += (tl.load(coefficients + k),)
    step = tl.load(tl.load(row + STEP).to(tl.pointer_type(tl.int64))).to(tl.uint32)
    weights = _pointers(tl.load(row + WEIGHTS), first, KERNEL.weights, WHOLE)
    before = _load(weights, length, WHOLE)
    g = widen(_load(_pointers(grad, first, KERNEL.grads, WHOLE), length, WHOLE)) * tl.load(coefficients)
    old2 = _read_slot(row, first, length, g, 2, KERNEL, WHOLE)
    old1 = _read_slot(row, first, length, old2, 1, KERNEL, WHOLE)
    old0 = _read_slot(row, first, length, old1, 0, KERNEL, WHOLE)

    p, new0, new1, new2 = RULE(widen(before), g, old0, old1, old2, h, KERNEL.options)

    sound = (tl.abs(g) < INFINITY) & (tl.abs(p) <= KERNEL.largest)
    sound &= (tl.abs(new0) <= LIMIT) & (tl.abs(new1) <= LIMIT) & (tl.abs(new2) <= LIMIT)
    missed = ~sound
    if not WHOLE:  # under any rule, the state of the padding must stay zero
        sound &= _offsets() < length
        missed &= _offsets() < length
    count = tl.sum(missed.to(tl.int32), 1, keep_dims=True)
    tl.atomic_add(skipped + tl.zeros((ROWS, 1), tl.int32), count.to(tl.int64), mask=count > 0, sem="relaxed")

    tl.debug_barrier()  # the compiler may have one warp load a scale that another overwrites
    phase = (_offsets().to(tl.uint32) + first.to(tl.uint32)) * STRIDE
    after = narrow(p, phase + step * WEIGHT_WALK, KERNEL.weights, KERNEL.dithered)
    _store(weights, tl.where(sound, after, before), length, WHOLE)
    anchor = _write_slot(row, first, length, tl.where(sound, new2, old2), phase, step, g, 2, KERNEL, WHOLE)
    anchor = _write_slot(row, first, length, tl.where(sound, new1, old1), phase, step, anchor, 1, KERNEL, WHOLE)
    _write_slot(row, first, length, tl.where(sound, new0, old0), phase, step, anchor, 0, KERNEL, WHOLE)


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
    addresses = grad | tl.load(row + WEIGHTS)
    for k in tl.static_range(3):
        addresses |= tl.load(row + CODES + k)
    coefficients += tensor * KERNEL.width
    # Only a whole, aligned tile may use wide loads without masks.
    if (length == TILE) & (addresses & 15 == 0):
        _step_tile(row, grad, coefficients, skipped, first, length, RULE, KERNEL, True)
    else:
        _step_tile(row, grad, coefficients, skipped, first, length, RULE, KERNEL, False)


@triton.jit
def _sum_squares(g: tl.tensor) -> tl.tensor:
    total = tl.sum(g * g)
    wide = total.to(tl.float64)
    if not total < INFINITY:  # rare, and float64 is slow on many GPUs
        finite = tl.where(tl.abs(g) < INFINITY, g, 0.0).to(tl.float64)
        wide = tl.sum(finite * finite)
    return wide


@triton.jit
def sum_squares(
    table: tl.tensor, owners: tl.tensor, grads: tl.tensor, sums: tl.tensor, ELEMENT: tl.constexpr
) -> None:
    """Sum one tile's finite squared gradients. Adding them atomically would differ from run to run."""
    tensor, _, first, length = _find_tile(table, owners)
    grad = tl.load(grads + tensor)
    if (length == TILE) & (grad & 15 == 0):
        total = _sum_squares(widen(_load(_pointers(grad, first, ELEMENT, True), length, True)))
    else:
        total = _sum_squares(widen(_load(_pointers(grad, first, ELEMENT, False), length, False)))
    tl.store(sums + tl.program_id(0), total)
