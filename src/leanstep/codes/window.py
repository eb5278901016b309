"""The window code: 8 bits for a non-negative value."""

import torch
from torch import Tensor

from leanstep.codes.base import flush

FINEST, COARSEST = 16, 21
"""The range of the shift. At 16 every stored value is still a bfloat16; at 21 a block spans 64 binades."""


class Window:
    """Exact zero, and 255 evenly spaced points of the float32 bit pattern, which is nearly a logarithm.

    A positive code stands for the bits `(code << shift) + base`. Each block takes the finest shift that
    spans its positive values, and its scale is the int32 `base | shift`. What lies below the coarsest
    window is raised to code 1: a second moment that became zero would give a huge step.
    """

    name = "window8"
    dtype = torch.uint8
    scale_dtype = torch.int32

    def encode(self, values: Tensor, noise: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        bits = flush(values).view(torch.int32)
        top = bits.amax(1, keepdim=True)
        low = torch.where(bits > 0, bits, top).amin(1, keepdim=True)
        shift = torch.full_like(top, FINEST)
        for trial in range(FINEST, COARSEST):
            shift += -(-top >> trial) - (low >> trial) > 254
        base = (-(-top >> shift) - 255).clamp(min=0) << shift
        codes = (bits - base + (noise >> (32 - shift)).int()) >> shift
        return torch.where(bits > 0, codes.clamp(min=1), 0).to(torch.uint8), base | shift

    def decode(self, codes: Tensor, scales: Tensor | None, anchor: Tensor) -> Tensor:
        assert scales is not None
        bits = (codes.int() << (scales & 31)) + (scales & ~31)
        return torch.where(codes > 0, bits, 0).view(torch.float32)


WINDOW = Window()
