"""The relative code: 8 bits for a first moment, measured against its second moment."""

import torch
from torch import Tensor

from leanstep.codecs.base import LIMIT, Codec

MIN_EXPONENT = 64
"""Biased exponent of the smallest scale, 2⁻⁶³. Times the smallest root, that is still a normal float."""

PEAK_CARRY = 1 << 17
"""Added to a peak's bits, less one, it carries into the exponent if the mantissa is past 127/64."""

INVERSE_ROOT = 2 * 127 - MIN_EXPONENT
"""The biased exponent of 1 / root(square) is this, less half that of the square."""

FIXED_POINT = 2 * 127 + 16
"""The biased exponent of 65536 / scale is this, less that of the scale."""

MAX_RATIO = 2.0**60
"""Keeps decoded values finite if imported moments contradict each other. No step comes near it."""


def root(square: Tensor) -> Tensor:
    """A power of two within a factor of two of √square, and 2⁻⁶³ for zero."""
    return (((square.view(torch.int32) >> 24) + 64) << 23).view(torch.float32)


def ratios(values: Tensor, reference: Tensor) -> Tensor:
    return (values.clamp(-LIMIT, LIMIT).float() / root(reference)).clamp(-MAX_RATIO, MAX_RATIO)


class Relative(Codec):
    """An int8 multiple of `scale * root(reference)`, where the block's scale is a power of two.

    The error is thus even in Adam's update m / √v, and a large gradient cannot drown its neighbours.
    """

    name = "relative8"
    dtype = torch.int8
    scale_dtype = torch.float32
    is_relative = True
    spare = 0
    """The low bits of each code that are left zero."""

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        ratio = ratios(values, reference)
        peak = ratio.abs().amax(1, keepdim=True).view(torch.int32)
        # The least power of two with peak / scale <= 127.
        exponent = (((peak + (PEAK_CARRY << self.spare) - 1) >> 23) - 6).clamp(min=MIN_EXPONENT)
        scales = (exponent << 23).view(torch.float32)
        fixed_point = (ratio / scales * 65536).int()
        codes = (fixed_point + (noise >> (16 - self.spare)).int()) >> 16
        return (codes & -(1 << self.spare)).to(torch.int8), scales

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        return codes * scales * root(reference)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For each block, whether its scale is a power of two that encoding can give."""
        bits = scales.view(torch.int32)
        is_scale = (
            (bits >= MIN_EXPONENT << 23)
            & (bits & 0x7FFFFF == 0)
            & (bits.view(torch.float32) < MAX_RATIO / 16)
        )
        return torch.where(bits == 0, (codes == 0).all(1, keepdim=True), is_scale)


RELATIVE = Relative()
