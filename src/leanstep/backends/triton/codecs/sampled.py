"""A slot of plain floats that holds only one element in so many. The others read as NaN."""

import triton
import triton.language as tl

from leanstep.backends.triton.dither import noise
from leanstep.backends.triton.floats import TINY, narrow, widen
from leanstep.backends.triton.tiles import offsets


@triton.jit
def _samples(
    slot: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, EVERY: tl.constexpr, PATH: tl.constexpr
) -> tuple:
    """A pointer for each element, and which of them the slot holds."""
    own = offsets(span, PATH) + (span[0] % EVERY).to(tl.int32)
    pointers = tl.load(slot).to(tl.pointer_type(ELEMENT)) + span[0] // EVERY + own // EVERY
    return pointers, (own % EVERY == 0) & (offsets(span, PATH) < span[1])


@triton.jit
def read(
    slot: tl.tensor, span: tl.tuple, ELEMENT: tl.constexpr, EVERY: tl.constexpr, PATH: tl.constexpr
) -> tl.tensor:
    pointers, is_held = _samples(slot, span, ELEMENT, EVERY, PATH)
    return tl.where(is_held, widen(tl.load(pointers, mask=is_held, other=0)), float("nan"))


@triton.jit
def write(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    ELEMENT: tl.constexpr,
    EVERY: tl.constexpr,
    PATH: tl.constexpr,
) -> tl.tensor:
    pointers, is_held = _samples(slot, span, ELEMENT, EVERY, PATH)
    flushed = tl.where(tl.abs(values) < TINY, 0.0, values)
    tl.store(pointers, narrow(flushed, noise(span, stream, PATH), ELEMENT, tl.int16 == ELEMENT), mask=is_held)
    return values
