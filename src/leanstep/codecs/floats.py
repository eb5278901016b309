"""State kept as ordinary floats."""

import torch
from torch import Tensor

from leanstep.codecs.base import Codec, flush
from leanstep.codecs.dither import round_dithered


class Float(Codec):
    """One float per element, with no scales. bfloat16 is rounded stochastically."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.dtype = dtype

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, None]:
        if self.dtype == torch.bfloat16:
            return round_dithered(flush(values), noise, self.dtype), None
        return (values.double() if self.dtype == torch.float64 else flush(values)), None

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        return codes.to(torch.promote_types(self.dtype, torch.float32))


FLOAT64 = Float("float64", torch.float64)
FLOAT32 = Float("float32", torch.float32)
BFLOAT16 = Float("bfloat16", torch.bfloat16)
