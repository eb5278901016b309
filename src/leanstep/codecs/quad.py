"""The quad codec, an older form of 4-bit state. Its checkpoints go on in it, on the torch back end.

Four neighbours, a *quad*, share one 8-bit second moment, which leaves 6 bits for each first moment.
"""

import torch
from torch import Tensor

from leanstep.codecs.base import BLOCK, LIMIT, TINY, Codec
from leanstep.codecs.ratios import ratios
from leanstep.codecs.relative import RELATIVE, SMOOTH
from leanstep.codecs.window import Window

QUADS = BLOCK // 4

WINDOW = Window(bits=8, finest=16, coarsest=21)

MIN_EXPONENT = 64
"""Biased exponent of the smallest scale, 2⁻⁶³. Times the smallest root, that is still a normal float."""


def _merge(values: Tensor) -> Tensor:
    """The mean of each pair. A zero, such as the padding, does not count."""
    a, b = values[:, ::2], values[:, 1::2]
    return torch.where(torch.minimum(a, b) < TINY, a + b, (a + b) / 2)


def _exponents(peak: Tensor) -> Tensor:
    """Biased, of the least power of two under which the peak's code is at most 124."""
    return ((peak.view(torch.int32) + ((1 << 19) - 1)) >> 23) - 6


class QuadWindow(Codec):
    """The window code of each quad's mean, with the dither of its first element."""

    name = "window8-quad"
    dtype = torch.int8
    scale_dtype = torch.int32
    codes_per_block = QUADS
    is_padded = True
    is_retired = True

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = WINDOW.encode(
            _merge(_merge(values.clamp(max=LIMIT).float())), noise[:, ::4], reference
        )
        return codes.view(torch.int8), scales

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        return WINDOW.decode(codes.view(torch.uint8), scales, reference).repeat_interleave(4, 1)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        return WINDOW.are_possible(codes.view(torch.uint8), scales)


class QuadRelative(Codec):
    """The relative code with powers of two for its units and roots, and without its two lowest bits.

    A block has three planes with a byte for each quad. Plane k holds the quad's k-th code, and in the spare
    bits the k-th pair of bits, from the top, of its last code.
    """

    name = "relative6"
    dtype = torch.uint8
    scale_dtype = torch.int32
    codes_per_block = 3 * QUADS
    is_relative = True
    is_padded = True
    is_retired = True

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        ratio = ratios(values, reference)
        scales = _exponents(ratio.abs().amax(1, keepdim=True)).clamp(min=MIN_EXPONENT) << 23
        fixed_point = (ratio / scales.view(torch.float32) * 65536).int()
        codes = (((fixed_point + (noise >> 14).int()) >> 16) & -4).to(torch.int8)
        *first, last = codes.view(torch.uint8).view(-1, QUADS, 4).unbind(2)
        planes = [code | ((last >> (6 - 2 * k)) & 3) for k, code in enumerate(first)]
        return torch.cat(planes, 1), scales

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        a, b, c = codes.split(QUADS, 1)
        last = (a << 6) | ((b & 3) << 4) | ((c & 3) << 2)
        whole = (torch.stack([a, b, c, last], 2) & 0xFC).view(-1, BLOCK)
        return RELATIVE.decode(whole.view(torch.int8), scales.view(torch.float32), reference)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        return RELATIVE.are_possible(codes, scales) & (scales & SMOOTH == 0)


QUAD_WINDOW, QUAD_RELATIVE = QuadWindow(), QuadRelative()
