"""The minifloat code: 8 bits for a momentum that has no second moment beside it."""

import torch
from torch import Tensor

from leanstep.codes.base import LIMIT

MIN_EXPONENT = 5
"""Biased exponent of the smallest scale. A sixteenth of it, the smallest code, is still a normal float."""

ONE = 127 << 23


class Minifloat:
    """A sign, 3 exponent bits and 4 mantissa bits with subnormals, times a power of two for the block.

    Sizes run from 1/16 to 124 scales. The map y = max(size + 1, 2·size) lifts the subnormals into a binade
    of their own, after which a code is just the upper bits of y. The scale is stored as its float32 bits.
    """

    name = "minifloat8"
    dtype = torch.int8
    scale_dtype = torch.int32

    def encode(self, values: Tensor, noise: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        values = values.clamp(-LIMIT, LIMIT).float()
        peak = values.abs().amax(1, keepdim=True).view(torch.int32)
        # The least power of two with peak / scale <= 124: the sum carries if the mantissa is past 124/64.
        scales = (((peak + 0x7FFFF) >> 23) - 6).clamp(min=MIN_EXPONENT) << 23
        size = values.abs() / scales.view(torch.float32)
        codes = (torch.maximum(size + 1, 2 * size).view(torch.int32) - ONE + (noise >> 13).int()) >> 19
        return torch.where(values < 0, -codes, codes).to(torch.int8), scales

    def decode(self, codes: Tensor, scales: Tensor | None, anchor: Tensor) -> Tensor:
        assert scales is not None
        lifted = ((codes.int().abs() << 19) + ONE).view(torch.float32)
        size = torch.minimum(lifted - 1, lifted / 2) * scales.view(torch.float32)
        return torch.where(codes < 0, -size, size)


MINIFLOAT = Minifloat()
