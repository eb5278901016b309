"""The nibble code: 4 bits for each of Adam's moments.

Each quarter of a block has a 16-bit scale, and the block's four lie in one int64. A byte holds the codes of
two neighbours, the first in its lower half.
"""

import torch
from torch import Tensor

from leanstep.codecs.base import BLOCK, LIMIT, Codec
from leanstep.codecs.minifloat import ONE
from leanstep.codecs.ratios import ratios, root
from leanstep.codecs.relative import MAX_RATIO
from leanstep.codecs.window import Window

QUARTER = BLOCK // 4

WINDOW = Window(bits=4, finest=19, coarsest=24)
"""From 1 to 28 binades. The finest shift leaves three spare bits in the upper half of a base."""

HIGHEST = LIMIT / 2
"""The largest second moment. LIMIT itself is not on the coarsest grid."""

LEAST_SCALE = 65 << 7
"""The bfloat16 bits of 2⁻⁶². Half of it, times the smallest root, is still a normal float."""

HALF_OFFSET = 32
"""Half of what the noise's least bit adds to a float32. With it, a quotient's error moves no exact value."""

_TWO = 128 << 23
"""The bits of 2.0. They add 256 to a code, so kernels, which keep only its lowest 4 bits, leave them in."""


def _quarters(values: Tensor) -> Tensor:
    return values.reshape(-1, QUARTER)


def _pack(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    even, odd = codes.to(torch.uint8).view(-1, BLOCK // 2, 2).unbind(2)
    return (even & 15) | (odd << 4), scales.short().view(-1, 4).view(torch.int64)


def _unpack(codes: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    assert scales is not None
    return _quarters(torch.stack([codes & 15, codes >> 4], 2)), scales.view(torch.int16).view(-1, 1).int()


class Nibbles(Codec):
    dtype = torch.uint8
    scale_dtype = torch.int64
    codes_per_block = BLOCK // 2


class NibbleWindow(Nibbles):
    """The window code with 15 points. A scale is the upper half of the base, plus `shift - finest`."""

    name = "window4"

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = WINDOW.encode(_quarters(values.clamp(max=HIGHEST)), _quarters(noise), reference)
        return _pack(codes, (scales >> 16) + (scales & 31) - WINDOW.finest)

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        codes, scales = _unpack(codes, scales)
        return WINDOW.decode(codes, _window_scales(scales), reference).view(-1, BLOCK)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        codes, scales = _unpack(codes, scales)
        return WINDOW.are_possible(codes, _window_scales(scales))


def _window_scales(scales: Tensor) -> Tensor:
    return ((scales & ~7) << 16) + (scales & 7) + WINDOW.finest


def _round(ratio: Tensor, noise: Tensor, scales: Tensor) -> Tensor:
    """Signed codes. The product comes last, so that no back end can fuse it into a sum."""
    unit = (scales << 16).view(torch.float32)
    lifted = ((ratio.abs() + torch.maximum(ratio.abs(), unit)) * (2 / unit)).view(torch.int32) - _TWO
    offsets = (_quarters(noise) >> 16 << 6).int() + HALF_OFFSET
    return (torch.where(ratio < 0, -lifted, lifted) + offsets) >> 22


def _expand(codes: Tensor, scales: Tensor) -> Tensor:
    lifted = ((codes.abs() << 22) + ONE).view(torch.float32)
    return (torch.minimum(lifted - 1, lifted / 2) * (scales << 16).view(torch.float32)).copysign(codes)


def _scales(ratio: Tensor, peak_level: int) -> Tensor:
    """Rounded up to 5 mantissa bits: then a level's 2 significant bits make a bfloat16 number."""
    bits = (ratio.abs().amax(1, keepdim=True) * (1 / peak_level)).view(torch.int32)
    return ((bits + (1 << 18) - 1) >> 18 << 2).clamp(min=LEAST_SCALE)


class NibbleRelative(Nibbles):
    """0, ½, 1, 1½, 2, 3, 4 or 6 times `scale * root(reference)`, in two's complement. A scale is a bfloat16.

    Most values lie far below their peak, so these levels lose less than even ones. The peak is never clipped:
    that would shorten the steps under a steady gradient.
    """

    name = "relative4"
    is_relative = True

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        scales = _scales(ratio := _quarters(ratios(values, reference)), 6)
        return _pack(_round(ratio, noise, scales), scales)

    def restore(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """As `encode`, but exact for values that were decoded. Their peak may have been rounded down to 4."""
        trial = _scales(ratio := _quarters(ratios(values, reference)), 4)
        exact = (_expand(_round(ratio, noise, trial), trial) == ratio).all(1, keepdim=True)
        scales = torch.where(exact, trial, _scales(ratio, 6))
        return _pack(_round(ratio, noise, scales), scales)

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        codes, scales = _unpack(codes, scales)
        return _expand((codes.int() ^ 8) - 8, scales).view(-1, BLOCK) * root(reference)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        codes, scales = _unpack(codes, scales)
        is_scale = (
            (scales >= LEAST_SCALE) & (scales & 3 == 0) & ((scales << 16).view(torch.float32) < MAX_RATIO)
        )
        return torch.where(scales == 0, (codes == 0).all(1, keepdim=True), is_scale)


NIBBLE_WINDOW, NIBBLE_RELATIVE = NibbleWindow(), NibbleRelative()
