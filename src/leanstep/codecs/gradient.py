"""8-bit gradients: an element is (code / 126)³ times its block's peak.

The cube spends enough codes near the peak to keep the error of a sum small, and still reaches down to 5·10⁻⁷
of it. The codes ±127 stand for ±infinity, and −128 for NaN.

Each block has a header of two float32: its peak and its norm. So scaling a gradient, taking its norm and
testing whether it is finite need only the headers. They lie before the codes, last block first, where a
kernel finds them from the address of the codes. Gradients are never saved, so this layout may change.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep.codecs.base import BLOCK, TINY

DTYPE = torch.bits8
"""Marks a tensor as such codes. No gradient from autograd has it."""

LARGEST = 126
CUBE = float(LARGEST**3)
NAN_CODE = -128
HEADER_BYTES = 8

COUNT_PER_WRITE = 0x510E527F
"""What the dither adds to the step count for each micro-batch, which makes their noise unrelated.

An even sequence would cut the error of a long sum by a quarter. But each rounding depends on the one before,
so gradients that repeat could drift over three times as far as under random rounding.
"""


def count_bytes(size: int) -> int:
    """The memory for so many elements. The headers are padded, to keep the codes aligned."""
    return -(-size // (BLOCK * 64 // HEADER_BYTES)) * 64 + size


def codes_in(memory: Tensor, shape: Sequence[int]) -> Tensor:
    """The codes, as a view of `count_bytes` bytes."""
    return memory[len(memory) - math.prod(shape) :].view(DTYPE).view(shape)


def headers(codes: Tensor) -> Tensor:
    """A view with a row for each block, last block first."""
    length = -(-codes.numel() // BLOCK) * HEADER_BYTES
    before = codes.view(torch.int8).as_strided((length,), (1,), codes.storage_offset() - length)
    return before.view(torch.float32).view(-1, 2)


def _rows(codes: Tensor, span: slice) -> Tensor:
    all_rows = headers(codes)
    return all_rows[len(all_rows) + span.stop // -BLOCK : len(all_rows) - span.start // BLOCK]


def _blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _fractions(codes: Tensor) -> Tensor:
    """From codes as floats to values over their peak."""
    special = codes * (codes - NAN_CODE) * math.inf
    return torch.where(codes.abs() > LARGEST, special, codes * codes * codes * (1 / CUBE))


def read(codes: Tensor, span: slice) -> Tensor:
    """Decode a span that starts at a block, to flat float32."""
    own = codes.view(torch.int8).view(-1)[span]
    return (_fractions(_blocks(own.float())) * _rows(codes, span).flip(0)[:, :1]).view(-1)[: len(own)]


def _encode(blocks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The codes as floats, and the peaks."""
    sizes = blocks.abs().nan_to_num(0.0, 0.0)
    peaks = sizes.amax(1, keepdim=True)
    peaks = torch.where(peaks < TINY, 1.0, peaks)
    cubes = sizes * peaks.reciprocal() * CUBE
    below = cubes.pow(1 / 3).floor().clamp(max=LARGEST - 1)
    gaps = 3 * below * (below + 1) + 1
    rounded = below + ((noise >> 8) * 2.0**-24 * gaps < cubes - below * below * below)
    signed = torch.where(blocks.isinf(), LARGEST + 1, rounded).copysign(blocks)
    return torch.where(blocks.isnan(), NAN_CODE, signed), peaks


def round_trip(blocks: Tensor, noise: Tensor) -> Tensor:
    """What blocks of float32 read as, once they are written."""
    signed, peaks = _encode(blocks, noise)
    return _fractions(signed) * peaks


def write(codes: Tensor, span: slice, values: Tensor, noise: Tensor) -> None:
    """Encode flat float32 values, with stochastic rounding by 32 bits of noise for each."""
    signed, peaks = _encode(_blocks(values), _blocks(noise))
    norms = _fractions(signed).square().sum(1, keepdim=True).sqrt() * peaks
    _rows(codes, span).copy_(torch.cat([peaks, norms], 1).flip(0))
    codes.view(torch.int8).view(-1)[span] = signed.view(-1)[: len(values)]
