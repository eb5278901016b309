"""Dithered rounding: unbiased, yet a function of only the element's index and the step count.

A step changes a second moment, or a bfloat16 weight, by much less than the gap between two stored values,
so rounding to nearest would freeze it. Noise without a generator agrees across replicas and resumes.
"""

import math

import torch
from torch import Tensor

DITHER_PER_ELEMENT = 0xC13FA9A9
"""Advance of the noise per element: 2³² over the plastic number."""

WEIGHT_DITHER_PER_STEP = 0xBB67AE85
"""Advance per step for the weight: the fraction of √3."""

HALF_TINY = 2.0**-14
"""The smallest normal float16. Subnormals have the same gaps as the binade that starts here."""


def dither_per_step(position: int) -> int:
    """Advance per step for a rule's slot: the fractions of √2, the golden ratio, √7, √15, √23 and so on."""
    if position < 2:
        return (0x6A09E667, 0x9E3779B9)[position]
    return math.isqrt((8 * position - 9) << 64) & 0xFFFFFFFF


def noise(like: Tensor, first: int, step: Tensor, per_step: int) -> Tensor:
    """32 uniform bits, as int64, for each element of `like`, whose first has the index `first`."""
    index = torch.arange(first, first + like.numel(), device=like.device)
    return noise_at(index.view(like.shape), step, per_step)


def noise_at(index: Tensor, step: Tensor, per_step: int) -> Tensor:
    """The noise of the elements with these indices."""
    return (index * DITHER_PER_ELEMENT + step * per_step) & 0xFFFFFFFF


def _drop_bits(values: Tensor, noise: Tensor, count: int) -> Tensor:
    bits = values.view(torch.int32) + (noise >> (32 - count)).int()
    return (bits & -(1 << count)).view(torch.float32)


def round_dithered(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 `values`, which must lie in the finite range of `dtype`, to bfloat16 or float16."""
    if dtype == torch.bfloat16:
        return _drop_bits(values, noise, 16).to(dtype)
    size = values.abs()
    lift = torch.where(size < HALF_TINY, HALF_TINY, 0.0).to(size.dtype)
    return (_drop_bits(size + lift, noise, 13) - lift).copysign(values).to(dtype)
