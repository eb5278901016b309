"""What every codec provides."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK = 256
"""Consecutive elements, in row-major order, that share a scale."""

LIMIT = 2.0**126
"""The largest state that a step may produce. It is on every codec's grid, so rounding cannot overflow."""

TINY = 2.0**-126
"""The smallest normal float32. State below it is stored as zero: denormals are slow on many CPUs."""

TINY_BITS = 1 << 23
LIMIT_BITS = (127 + 126) << 23

SMALL_SUM = 2.0**-80
"""A float32 sum below this may have lost squares that underflowed."""


class Codec:
    """A way to store floats. Values and noise have the shape (blocks, BLOCK), and scales (blocks, 1).

    `noise` holds 32 uniform bits for each value, as int64. `reference` is the decoded second moment, for a
    relative codec. Codes and scales that are all zero must decode to zero.
    """

    name: str
    dtype: torch.dtype
    scale_dtype: torch.dtype | None = None
    codes_per_block = BLOCK
    is_padded = False
    """The codes fill their last block."""
    is_relative = False
    is_retired = False
    """Old checkpoints hold it. It has no kernels."""
    per_tensor = False
    """The whole tensor has one scale."""

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        raise NotImplementedError

    def restore(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `encode`, but exact for values that were decoded."""
        return self.encode(values, noise, reference)

    def first_exact(
        self, values: Tensor, reference: Tensor, encodings: Iterator[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """For each block, the first of these codes and scales that decodes to `values`, or else the first."""
        codes, scales = next(encodings)
        is_off = (self.decode(codes, scales, reference) != values).any(1, keepdim=True)
        for other_codes, other_scales in encodings:
            is_exact = (self.decode(other_codes, other_scales, reference) == values).all(1, keepdim=True)
            codes = torch.where(is_off & is_exact, other_codes, codes)
            scales = torch.where(is_off & is_exact, other_scales, scales)
            is_off &= ~is_exact
        return codes, scales

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For each block of a codec with scales, whether encoding can give it."""
        raise NotImplementedError


def flush(values: Tensor) -> Tensor:
    """Finite `values` as float32, within LIMIT and without denormals."""
    values = values.clamp(-LIMIT, LIMIT).float()
    return values.masked_fill(values.abs() < TINY, 0.0)
