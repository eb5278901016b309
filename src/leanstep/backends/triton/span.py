"""Step a tile of blocks: loads, the rule, the test for values that are not finite, and stores."""

import triton
import triton.language as tl

from leanstep import codecs
from leanstep.backends.triton import rows
from leanstep.backends.triton.codecs.relative import is_too_large
from leanstep.backends.triton.dither import WEIGHT_STREAM, noise, open_stream
from leanstep.backends.triton.floats import bits_of, join, narrow, real, split, widen
from leanstep.backends.triton.gradient import read as read_gradient
from leanstep.backends.triton.tiles import BLOCK, INFINITY, STEP, WEIGHTS, load, load_tile, offsets, store

LIMIT = tl.constexpr(codecs.LIMIT)
FLOAT16_PROBE_SCALE = tl.constexpr(2.0**49)
"""Times this, the square of a weight overflows float32 before the weight overflows float16."""


@triton.jit
def _load_floats(address: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, PATH: tl.constexpr) -> tl.tensor:
    """float32 from an address that need not be aligned. The gradients in DDP's buckets are not."""
    start = address.to(tl.pointer_type(ELEMENT))
    if PATH.is_fast:
        if address & 15 == 0:
            values = widen(load(address, span, ELEMENT, PATH))
        elif len(span) > 3:
            values = widen(tl.load(start + span[0], mask=span[1], other=0))
        else:
            values = widen(load_tile(start + span[0], span[2] * BLOCK, PATH, BLOCK))
    else:
        values = widen(load(address, span, ELEMENT, PATH))
    return values


@triton.jit
def evaluate(
    tensor: tl.tuple,
    span: tl.tuple,
    bound: tl.tensor,
    RULE: tl.constexpr,
    KERNEL: tl.constexpr,
    PATH: tl.constexpr,
) -> tuple:
    """The weights and residuals as stored, the gradients, the old weights and state, and the pass's results.

    `tensor` is its row, its gradient's address, its coefficients and its operands. `bound` is what
    accumulators read as.
    """
    row, grad, coefficients, own = tensor
    weights = load(tl.load(row + WEIGHTS), span, KERNEL.weights, PATH) if KERNEL.reads_weights else 0
    rest = load(tl.load(row + KERNEL.columns - 2), span, tl.int8, PATH) if KERNEL.compensated else 0
    g = read_gradient(grad, span, PATH) if KERNEL.packed else _load_floats(grad, span, KERNEL.grads, PATH)
    p = g
    if KERNEL.reads_weights:
        p = join(weights, rest) if KERNEL.compensated else widen(weights)
    old, results = RULE(row, span, p, g, bound, coefficients, own, PATH)
    return (weights, rest), g, old, results


@triton.jit
def step_span(
    tensor: tl.tuple,
    span: tl.tuple,
    bound: tl.tensor,
    skipped: tl.tensor,
    rates: tl.tensor,
    RULE: tl.constexpr,
    WRITE: tl.constexpr,
    KERNEL: tl.constexpr,
    PATH: tl.constexpr,
) -> tuple:
    """Step a span. Return whether that was done, and the last result, which accumulators are raised to.

    The fast path gives up before it writes if any value comes near a limit. The careful path takes anything,
    and skips the elements that are not finite.
    """
    row = tensor[0]
    count = tl.load(tl.load(row + STEP).to(tl.pointer_type(tl.int64))).to(tl.uint32)
    before, g, old, new = evaluate(tensor, span, bound, RULE, KERNEL, PATH)
    p = new[0]
    uniform = noise(span, open_stream(rates, count, WEIGHT_STREAM), PATH)
    if KERNEL.compensated:
        weights, rest = split(p, uniform, KERNEL.weights)
    else:
        weights = narrow(p, uniform, KERNEL.weights, KERNEL.dithered)

    if PATH.is_fast:
        # One sum of sizes tests them all. It also makes every warp finish reading before any writes.
        sizes = tl.abs(p)
        if KERNEL.weights == tl.float16:
            sizes = (p * FLOAT16_PROBE_SCALE) * (p * FLOAT16_PROBE_SCALE)
        if not KERNEL.spreads_nan:
            sizes += tl.abs(g)
        for k in tl.static_range(1, KERNEL.results):
            if not (KERNEL.windows >> k & 1 or KERNEL.ratios[k]):
                sizes += tl.abs(new[k])
        totals = tl.sum(sizes, 1, keep_dims=True)
        for k in tl.static_range(1, KERNEL.results):
            if KERNEL.windows >> k & 1:  # encoding needs the maximum anyway. A minus sign gives NaN
                totals += real(bits_of(tl.minimum(rows.maximum(new[k]), 0x7FFFFFFF)))
            if KERNEL.ratios[k]:
                totals += tl.where(is_too_large(new[k], new[KERNEL.ratios[k]]), INFINITY, 0.0)
        done = tl.sum(totals) <= LIMIT
        kept = new
    else:
        live = offsets(span, PATH) < span[1]  # under any rule, the padding's state must stay zero
        is_valid = live & (tl.abs(g) < INFINITY) & (tl.abs(p) <= KERNEL.largest)
        for k in tl.static_range(1, KERNEL.results):
            is_valid &= tl.abs(new[k]) <= LIMIT
        missed = tl.sum((live & ~is_valid).to(tl.int32))
        tl.atomic_add(skipped, missed.to(tl.int64), mask=missed > 0, sem="relaxed")
        done = missed >= 0
        weights = tl.where(is_valid, weights, before[0])
        if KERNEL.compensated:
            rest = tl.where(is_valid, rest, before[1])
        kept = (p,)
        for k in tl.static_range(1, KERNEL.results):
            kept += (tl.where(is_valid, new[k], old[k]),)
    if done:
        store(tl.load(row + WEIGHTS), span, weights, PATH)
        if KERNEL.compensated:
            store(tl.load(row + KERNEL.columns - 2), span, rest, PATH)
        WRITE(row, span, kept, rates, count, PATH)
    return done, kept[KERNEL.results - 1]
