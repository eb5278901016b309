"""The storage formats for Adam's two moments that an analysis can compare."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep.codecs import BLOCK, books, dither, gradient
from leanstep.codecs.core_window import CORE_WINDOW
from leanstep.codecs.floats import BFLOAT16, FLOAT32
from leanstep.codecs.minifloat import MINIFLOAT
from leanstep.codecs.nibble import NIBBLE_RELATIVE, NIBBLE_WINDOW
from leanstep.codecs.relative import RELATIVE, UNBIASED, keeps_ratio


class Code(Protocol):
    """A way to store floats. Values, codes and noise have the shape (blocks, 256), and scales (blocks, 1).

    `noise` holds 32 uniform bits for each value, as int64, for stochastic rounding. For the first moment,
    `reference` is the second moment as it is stored.
    """

    @property
    def dtype(self) -> torch.dtype: ...

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor | None]: ...

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor: ...


class Stored(NamedTuple):
    codes: Tensor
    values: Tensor


class Coding(NamedTuple):
    """A codec for each moment."""

    first: Code
    second: Code

    @property
    def min_numel(self) -> int:
        """Smaller tensors keep their moments in fp32."""
        return 0

    @property
    def clamps_momentum(self) -> bool:
        """Whether the step holds m within the bound that exact moments obey."""
        return self.first is NIBBLE_RELATIVE

    def read_gradient(self, g: Tensor, index: Tensor, step: Tensor) -> Tensor:
        """The gradient as the step gets it."""
        return g

    def round_trip(
        self, m: Tensor, v: Tensor, index: Tensor, step: Tensor, by_value: Tensor | None = None
    ) -> tuple[Stored, Stored]:
        """Store blocks of both moments, whose elements have these indices, and read them back.

        `by_value` marks the blocks whose β₁ is too high for the relative codec's quick rounding.
        """
        noise = dither.noise_at(index, step, dither.Stream.of_slot(1, signed=False))
        codes, scales = self.second.encode(v, noise, v)
        second = Stored(codes, self.second.decode(codes, scales, v))
        noise = dither.noise_at(index, step, dither.Stream.of_slot(0, signed=True))
        if keeps_ratio(self.first, self.second):
            codes, scales = RELATIVE.encode_ratio(m, noise, v)
            if by_value is not None:  # the scales are the same
                codes = torch.where(by_value, RELATIVE.encode_ratio(m, noise, v, UNBIASED)[0], codes)
        else:
            codes, scales = self.first.encode(m, noise, second.values)
        return Stored(codes, self.first.decode(codes, scales, second.values)), second


class _PackedGradients(Coding):
    def read_gradient(self, g: Tensor, index: Tensor, step: Tensor) -> Tensor:
        return gradient.round_trip(g, dither.noise_at(index, step, dither.GRADIENTS))


PACKED_GRADIENTS = _PackedGradients(FLOAT32, FLOAT32)
FOUR_BIT = Coding(NIBBLE_RELATIVE, NIBBLE_WINDOW)
EIGHT_BIT = Coding(RELATIVE, CORE_WINDOW)
SIXTEEN_BIT = Coding(BFLOAT16, BFLOAT16)
MINIFLOATS = Coding(MINIFLOAT, CORE_WINDOW)


class NearestEntry(NamedTuple):
    """A code book as the original AnalysisAdam uses it, with no guard against zero.

    `block` elements share their largest magnitude as a scale, unless the `scale` is given.
    """

    entries: Tensor
    block: int = BLOCK
    scale: Tensor | None = None
    name: str = "book"
    dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype = torch.float32

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        scales = self.scale
        if scales is None:
            rows = self.block // BLOCK
            absmax = torch.nn.functional.pad(values.abs().amax(1), (0, -len(values) % rows))
            scales = absmax.view(-1, rows).amax(1).repeat_interleave(rows)[: len(values), None]
        return books.nearest(books.normalize(values, scales), self.entries.to(values.device)), scales

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        return self.entries.to(codes.device)[codes.int()] * scales


def dynamic(block: int) -> Coding:
    """The nearest entries of bitsandbytes' dynamic code books, in blocks of this size."""
    return Coding(*(NearestEntry(books.dynamic(signed, False).entries, block) for signed in (True, False)))


def from_user(name: str, value: Any) -> Coding:
    """A user's code for both moments, or a pair of codes. It is tried once, so that it fails early."""
    pair = value if isinstance(value, tuple | list) and not hasattr(value, "encode") else (value, value)
    if len(pair) != 2 or not all(hasattr(x, "decode") and not isinstance(x, type | bytes) for x in pair):
        raise ValueError(
            f"{name} must be an object with encode() and decode(), or a pair of them, not {value!r:.60}."
        )
    coding = Coding(*pair)
    index = torch.arange(2 * BLOCK, device="cpu").view(2, BLOCK)
    for stored in coding.round_trip(index / 100 - 1, index / 10, index, index[0, 1]):
        shapes_match = stored.codes.shape == stored.values.shape == index.shape
        if not shapes_match or stored.values.dtype != torch.float32:
            raise ValueError(
                f"{name} must give one code for each value, and decode them to float32 of that shape."
            )
    return coding
