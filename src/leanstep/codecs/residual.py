"""Compensated weights: a byte beside each half-precision weight holds 8 more bits of its mantissa.

The bit patterns of floats of one sign count up in order. So the weight's pattern times 256, plus the signed
residual, is the pattern of a finer format, and the weight is the nearest half-precision number to it.
"""

import torch
from torch import Tensor

from leanstep.codecs.base import Codec
from leanstep.codecs.dither import HALF_TINY

KEY = "weight_residual"

REBIAS = 112 << 18
"""What turns the exponent of float16 into that of float32, in the finer pattern."""


def join(weights: Tensor, residual: Tensor) -> Tensor:
    """The float32 that bfloat16 or float16 `weights` and their residuals stand for."""
    # Someone may have zeroed a weight and left its residual.
    fine = (((weights.view(torch.int16).int() & 0x7FFF) << 8) + residual.int()).clamp(min=0)
    if weights.dtype == torch.bfloat16:
        size = (fine << 8).view(torch.float32)
    else:  # subnormals have the gaps of the first normal binade
        small = fine < 1 << 18
        size = ((fine + REBIAS + (small.int() << 18)) << 5).view(torch.float32) - small.float() * HALF_TINY
    return torch.where(weights.isfinite(), size.copysign(weights), weights)


def split(values: Tensor, noise: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Dither float32 `values`, which must lie in the finite range of `dtype`, into weights and residuals."""
    size = values.abs()
    if dtype == torch.bfloat16:
        fine = (size.view(torch.int32) + (noise >> 24).int()) >> 8
    else:
        small = size < HALF_TINY
        lifted = (size + small.float() * HALF_TINY).view(torch.int32)
        fine = ((lifted + (noise >> 27).int()) >> 5) - REBIAS - (small.int() << 18)
    pattern = ((fine + 128) >> 8) | (values.view(torch.int32) >> 31 << 15)
    return pattern.short().view(dtype), fine.to(torch.int8)


class Residual(Codec):
    """The residuals as a slot, whose values are the integers themselves."""

    name = "residual8"
    dtype = torch.int8

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, None]:
        return values.clamp(-128, 127).to(torch.int8), None

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        return codes.float()


RESIDUAL = Residual()
