"""`leanstep.codecs.floats` in Triton."""

import triton
import triton.language as tl

from leanstep.backends.triton.dither import noise
from leanstep.backends.triton.floats import TINY, narrow, widen
from leanstep.backends.triton.tiles import load, store


@triton.jit
def read_float32(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    return load(tl.load(slot), span, tl.float32, PATH)


@triton.jit
def write_float32(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    stored = tl.where(tl.abs(values) < TINY, 0.0, values)
    store(tl.load(slot), span, stored, PATH)
    return stored


@triton.jit
def read_bfloat16(slot: tl.tensor, span: tl.tuple, reference: tl.tensor, PATH: tl.constexpr) -> tl.tensor:
    return widen(load(tl.load(slot), span, tl.int16, PATH))


@triton.jit
def write_bfloat16(
    slot: tl.tensor,
    span: tl.tuple,
    values: tl.tensor,
    stream: tl.tuple,
    reference: tl.tensor,
    PATH: tl.constexpr,
) -> tl.tensor:
    stored = narrow(tl.where(tl.abs(values) < TINY, 0.0, values), noise(span, stream, PATH), tl.int16, True)
    store(tl.load(slot), span, stored, PATH)
    return widen(stored)
