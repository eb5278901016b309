"""The minifloat code: 8 bits for a momentum that has no second moment beside it."""

import torch
from torch import Tensor

from leanstep.codecs.base import LIMIT, Codec

ONE = 127 << 23

WIDEST = 5
DEPTHS = 26, 56, 112
"""A block gives up one mantissa bit for each of these that its mean logarithm lies below its peak, in
eighths of a binade."""


def _encode(values: Tensor, noise: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """Encode each block with `width` mantissa bits."""
    peak, shift = values.abs().amax(1, keepdim=True).view(torch.int32), 23 - width
    # The least power of two under which the peak has a code. The smallest code must be a normal float.
    exponent = ((peak + (1 << shift) - 1) >> 23) - (128 >> width) + 2
    scales = torch.maximum(exponent, width + 1) << 23
    size = values.abs() / scales.view(torch.float32)
    lifted = torch.maximum(size + 1, 2 * size).view(torch.int32) - ONE
    codes = (torch.where(values < 0, -lifted, lifted) + (noise >> (32 - shift)).int()) >> shift
    return codes.to(torch.int8), scales | (width & 3)


class Minifloat(Codec):
    """A sign and 7 bits with subnormals, times a power of two. A block's mantissas take 2 to 5 of them.

    The map y = max(size + 1, 2·size) lifts the subnormals into a binade of their own, after which a code is
    just the upper bits of y. A scale is the float32 bits of the power, plus the mantissa's width modulo 4.
    """

    name = "minifloat8"
    dtype = torch.int8
    scale_dtype = torch.int32

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        values = values.clamp(-LIMIT, LIMIT).float()
        bits = values.abs().view(torch.int32)
        logarithms, count = bits >> 20, (bits > 0).sum(1, keepdim=True)
        depth = count * logarithms.amax(1, keepdim=True) - logarithms.sum(1, keepdim=True)
        fewer = torch.stack([depth > limit * count for limit in DEPTHS]).sum(0, dtype=torch.int32)
        return _encode(values, noise, WIDEST - fewer)

    def restore(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """As `encode`, but exact for values that were decoded. Rounding may have moved their mean."""
        codes, scales = self.encode(values, noise, reference)
        for width in range(WIDEST - len(DEPTHS), WIDEST + 1):
            trial = _encode(values.clamp(-LIMIT, LIMIT).float(), noise, torch.full_like(scales, width))
            exact = (self.decode(*trial, reference) == values).all(1, keepdim=True)
            codes, scales = torch.where(exact, trial[0], codes), torch.where(exact, trial[1], scales)
        return codes, scales

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        lifted = ((codes.int().abs() << (21 - ((scales + 2) & 3))) + ONE).view(torch.float32)
        size = torch.minimum(lifted - 1, lifted / 2) * (scales & ~3).view(torch.float32)
        return torch.where(codes < 0, -size, size)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For each block, whether its scale is a power of two and a width, and no code is -128."""
        is_scale = (scales >= 1 << 23) & (scales & 0x7FFFFC == 0) & (codes.amin(1, keepdim=True) > -128)
        return torch.where(scales == 0, (codes == 0).all(1, keepdim=True), is_scale)


MINIFLOAT = Minifloat()
