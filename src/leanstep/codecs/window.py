"""The window code: a few bits for a non-negative value."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from leanstep.codecs.base import Codec, flush

STALL_SLOPE = 13
STALL_OFFSET = 24
"""1.625 in eighths, and 0.75 in thirty-seconds: see `stalls`."""


def stalls(noise: Any, shift: Any) -> Any:
    """Whether this is one of the rare steps at which a block's values cannot fall by under half a gap.

    A value that decays would otherwise fall too fast: it leaves each code at that code's rate, and not at the
    mean rate on the way to the next. With n codes to a binade, one step in 1.625·n + 0.75 stalls. That was
    fitted to keep the mean of 1 / √v right. The arguments are tensors, or values in a kernel.
    """
    return (noise & 0xFFFF) * ((STALL_SLOPE << (25 - shift)) + STALL_OFFSET) < 1 << 21


def least_offset(noise: Tensor, shift: Tensor) -> Tensor:
    """What each block adds to the bits at least, before the lowest `shift` of them are dropped."""
    return stalls(noise[:, :1].int(), shift).int() << (shift - 1)


@dataclass(eq=False)
class Window(Codec):
    """Exact zero, and evenly spaced points of the float32 bit pattern, which is nearly a logarithm.

    A positive code stands for the bits `(code << shift) + base`. Each block takes the finest shift that
    spans its positive values, and its scale is the int32 `base | shift`. What lies below the coarsest
    window is raised to code 1: a second moment that became zero would give a huge step.
    """

    bits: int
    finest: int
    coarsest: int

    dtype = torch.uint8
    scale_dtype = torch.int32

    @property
    def span_bias(self) -> int:
        """The biased exponent of a span of bit patterns, less this, is the right shift or one too fine."""
        return 126 + self.bits

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        bits, points = flush(values).view(torch.int32), (1 << self.bits) - 1
        top = bits.amax(1, keepdim=True)
        low = torch.where(bits > 0, bits, top).amin(1, keepdim=True)
        trials = torch.arange(self.finest, self.coarsest, dtype=torch.int32, device=top.device)
        too_fine = -(-top >> trials) - (low >> trials) >= points
        shift = too_fine.sum(1, keepdim=True, dtype=torch.int32) + self.finest
        base = (-(-top >> shift) - points).clamp(min=0) << shift
        offsets = (noise >> (32 - shift)).int().clamp_(min=least_offset(noise, shift))
        codes = (bits - base + offsets) >> shift
        return torch.where(bits > 0, codes.clamp(min=1), 0).to(torch.uint8), base | shift

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        bits = (codes.int() << (scales & 31)) + (scales & ~31)
        return torch.where(codes > 0, bits, 0).view(torch.float32)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For each block, whether encoding can give it, also after some of its codes were zeroed."""
        shift = scales & 31
        base = scales & ~31
        is_scale = (
            (scales > 0)
            & (shift >= self.finest)
            & (shift <= self.coarsest)
            & (base >> shift << shift == base)
        )
        least, most = codes.aminmax(dim=1, keepdim=True)
        has_peak = (most >= (1 << self.bits) - 2) | (least == 0) | (base == 0)  # the window ends at the peak
        return torch.where(scales == 0, most == 0, is_scale & has_peak)
