"""What every code provides."""

from typing import Protocol

import torch
from torch import Tensor

BLOCK = 256
"""Consecutive elements, in row-major order, that share a scale."""

LIMIT = 2.0**126
"""The largest state that a step may produce. It is on every code's grid, so rounding cannot overflow."""

TINY = 2.0**-126
"""The smallest normal float32. State below it is stored as zero: denormals are slow on many CPUs."""


class Codec(Protocol):
    """A way to store floats. Values, codes and noise have the shape (blocks, BLOCK), scales (blocks, 1).

    `noise` holds 32 uniform bits for each value, as int64, for a code that dithers. `reference` is a slot
    as it is stored, for a code that measures one against another: the second moment, for Adam's first.
    All-zero codes and scales must decode to zero.
    """

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def scale_dtype(self) -> torch.dtype | None: ...

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor | None]: ...

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor: ...


def flush(values: Tensor) -> Tensor:
    """Finite `values` as float32, within LIMIT and without denormals."""
    values = values.clamp(-LIMIT, LIMIT).float()
    return torch.where(values.abs() < TINY, 0.0, values)
