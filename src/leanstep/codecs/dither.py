"""Dithered rounding: unbiased, yet a function of only the element's index and the step count.

A step changes a second moment, or a bfloat16 weight, by much less than the gap between two stored values,
so rounding to nearest would freeze it. Noise without a generator agrees across replicas and resumes.

An element's noise advances by a fixed *rate* at each step, modulo 2³². That is more even than random numbers,
but any one rate resonates with data of some periods. So each place in a block has a rate of its own.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs.base import BLOCK

_UPPER_HALVES = """
    d40c a3a4 c563 9493 b3b9 cf1f 9dd1 baf9 8c43 5b0d 3992 6a08 4acf d069 9ea0 bc65
    8ecf 5049 c876 9701 47d4 d1d1 5eb5 3c90 6f6a b0ed c9c5 9baf 46e1 2c6c 5c92 3b91
    6ba7 b278 ce8d 9d0f bad8 74c9 5bb7 c5f4 9500 4b97 3041 9e2c 43d7 72fd a57a c82a
    6931 4a61 d101 a102 3d41 8fa4 4faa c98f 97cb b8ac d283 a246 c42b 6ec9 b22b 353d
    6349 ba8f 8aee 5bef 3a67 94c7 4c05 cf77 9de9 bb82 8c79 a539 c7b9 69c3 4a92 d0ad
    9f14 42ee 7084 b02f c8d1 6897 b873 2e0f a1ce c3f0 6f32 4e79 360e 9bf7 b9a8 d3fc
    5c7a 3ab4 6b8a 4d51 cf05 9d23 450c 73f4 a4ee 39a3 6a1d b500 d04b 9e97 bc54 8d8a
    505d 37bf 691d 4826 2eeb 5ebe 3cc3 907c b078 3641 9b84 46f6 2cd7 5d8e 3baa 93da
    b261 3515 9d09 bac3 74d7 a430 3a14 94e9 b440 307e 61f3 43e1 7313 5a8f 381e 699d
    b596 d0e4 5f20 bd20 8f88 4fb8 3699 6866 b8a0 d21f 5dce c41e 90fb b1e1 ca8e 6350
    4640 751c 5c45 3a7a 6b4d 4c2b 3099 9dd6 44a2 73ab a504 c7a9 9628 4acd 2f86 9ec1
    4339 8f33 5033 3743 975e b86b d1e0 a189 c376 6f64 4f0c c9e6 9bb1 b987 d3b8 5c8c
    c480 6b9a 4d76 cea9 9d1e badb 74be a455 c604 95d0 4b76 2fc5 61a7 43b5 7291 af97
    37d3 6920 b5bc 2ef7 5ee2 c2e4 7057 b06b c9a3 9b5b b8b9 2d65 5d95 c432 933a b24f
    cad5 9cc5 baa2 8b0c 5bd1 3a56 94dd 4bca 3084 61fc 43fa 7378 a54b c7c2 9655 4a82
    2f3a 9f40 bd15 7083 b03c 3720 686e 4784 d1f3 5e20 c40d 90e1 b1db ca4f 9cab b9ad
"""
"""`benchmarks/dither_rates.py` chooses them."""

LOWER_HALF = 40503
"""Of every rate: the golden ratio. So the lower half of the noise is one number for a whole block."""

RATES = [int(upper, 16) << 16 | LOWER_HALF for upper in _UPPER_HALVES.split()]

_SPREAD = [0x0E00 + 108 * (159 * place % BLOCK) for place in range(BLOCK)]
SPREAD_RATES = [
    (upper if place & 4 else 0xFFFF - upper) << 16 | LOWER_HALF for place, upper in enumerate(_SPREAD)
]
"""Evenly spaced from 0.05 to 0.48, or as far below 1. RATES keep 0.17 away from 0 and 1.

The further rates keep from there, the better one step's noise cancels the last one's. But where a value lies
between two codes also depends on the last noise, which biases its rounding if gradients repeat with a short
period. These rates keep that bias small, at the price of a little more error otherwise.
"""

TABLE = 2 * RATES + 2 * SPREAD_RATES
"""What kernels read. Each list is there twice, so that a block's rates need not wrap around."""

PER_BLOCK = 0xC13FA9A9
"""Advance of the noise from block to block: 2³² over the plastic number."""

ROTATION = 100
"""By so many places a stream's rates move on. As a multiple of 4, it keeps a GPU's loads of them aligned."""

HALF_TINY = 2.0**-14
"""The smallest normal float16. Subnormals have the same gaps as the binade that starts here."""


class Stream(NamedTuple):
    """Each array that is rounded has its own stream of noise."""

    number: int
    rotation_bits: int = 0
    """Unless it is 0, the elements trade their rates every 2^rotation_bits steps.

    Where a value swings by many gaps at each step, as a momentum does, each rate gives it a bias of its own
    under gradients that repeat. Values that creep gain more from keeping one rate.
    """
    table_offset: int = 0
    """Where its list of rates begins in TABLE."""

    @classmethod
    def of_slot(cls, position: int, signed: bool, is_spread: bool = False) -> "Stream":
        if not signed:
            return cls(2 + position)
        return cls(2 + position, rotation_bits=5, table_offset=2 * BLOCK if is_spread else 0)

    @property
    def first_count(self) -> int:
        """What is added to the step count. Without it, a block's elements would start with like noise."""
        return 0x3C6EF372 * (self.number + 1) % (1 << 30)

    def first_rate(self, step: Any) -> Any:
        """The place in TABLE for a block's first element. The others follow.

        `step` is a number, a tensor, or a value in a kernel.
        """
        rotation = (step >> self.rotation_bits) * ROTATION if self.rotation_bits else 0
        return self.table_offset + ((16 * self.number + rotation) & (BLOCK - 1))


GRADIENTS = Stream(0, rotation_bits=9)
WEIGHTS = Stream(1)


@functools.cache
def rates(device: torch.device) -> Tensor:
    """TABLE as int32."""
    table = torch.tensor(TABLE, device="cpu").int()
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device)


def noise(like: Tensor, first: int, step: Tensor, stream: Stream) -> Tensor:
    """32 uniform bits, as int64, for each element of `like`, whose first has the index `first`."""
    index = torch.arange(first, first + like.numel(), device=like.device)
    return noise_at(index.view(like.shape), step, stream)


def noise_at(index: Tensor, step: Tensor, stream: Stream) -> Tensor:
    """The noise of the elements with these indices."""
    return _noise(index // BLOCK, rates(index.device)[index % BLOCK + stream.first_rate(step)], step, stream)


def block_noise(numbers: Tensor, step: Tensor, stream: Stream) -> Tensor:
    """The noise of whole blocks, from a column of their numbers."""
    own_rates = rates(numbers.device).unfold(0, BLOCK, 1)[stream.first_rate(step.view(-1))]
    return _noise(numbers, own_rates, step, stream)


def _noise(blocks: Tensor, own_rates: Tensor, step: Tensor, stream: Stream) -> Tensor:
    return torch.addcmul(blocks * PER_BLOCK, own_rates.long(), step + stream.first_count).bitwise_and_(
        0xFFFFFFFF
    )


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
