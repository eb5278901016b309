"""What the 4-bit codecs measure a first moment against."""

import torch
from torch import Tensor

from leanstep.codecs.base import LIMIT
from leanstep.codecs.relative import MAX_RATIO

INVERSE_ROOT = 190
"""The biased exponent of 1 / root(square) is this, less half that of the square."""


def root(square: Tensor) -> Tensor:
    """A power of two within a factor of two of √square, and 2⁻⁶³ for zero."""
    return (((square.view(torch.int32) >> 24) + 64) << 23).view(torch.float32)


def ratios(values: Tensor, reference: Tensor) -> Tensor:
    return (values.clamp(-LIMIT, LIMIT).float() / root(reference)).clamp(-MAX_RATIO, MAX_RATIO)
