"""Code books: a byte picks one of 256 numbers, which a scale multiplies. bitsandbytes stores state so."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from leanstep.codecs.base import Codec, flush


def _midpoints(count: int) -> Tensor:
    points = torch.linspace(0.1, 1, count + 1, dtype=torch.float32, device="cpu")
    return (points[:-1] + points[1:]) / 2


def _padded(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(256 - len(values))]).sort().values


def _check_bits(total_bits: int) -> None:
    if total_bits not in range(2, 9):
        raise ValueError(f"total_bits must be from 2 to 8, not {total_bits!r}.")


def create_dynamic_map(signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8) -> Tensor:
    """256 ascending numbers up to 1, in decades that hold fewer numbers the smaller they are."""
    _check_bits(total_bits)
    decades, spare = max_exponent_bits, total_bits - 1 - max_exponent_bits
    if decades < 0 or spare < 0 or (spare > 0 and not signed):
        raise ValueError(
            f"max_exponent_bits={decades} does not give a book of {2**total_bits} numbers. "
            f"Use {'at most ' if signed else ''}{total_bits - 1}."
        )
    parts = [10 ** (d - decades + 1) * _midpoints(2 ** (d + spare + (not signed))) for d in range(decades)]
    sizes = torch.cat([*parts, _midpoints(2**spare - 1)])
    return _padded(torch.cat([sizes, -sizes if signed else sizes[:0], sizes.new_tensor([0, 1])]))


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> Tensor:
    """256 ascending numbers: even steps from -1, or 0, to 1, filled up with zeros."""
    _check_bits(total_bits)
    count = 2**total_bits - bool(signed and (add_zero or total_bits < 8))
    points = torch.linspace(-1 if signed else 0, 1, count, dtype=torch.float32, device="cpu")
    if count == 255:  # the middle point is zero only up to rounding, and the exact one stands before it
        return torch.cat([points[:127], points.new_zeros(1), points[127:]])
    return _padded(points)


def quantiles(values: Tensor, offset: float, count: int) -> Tensor:
    """`count` of the 256 evenly spaced quantiles from `offset` on, averaged over whole chunks of 4096."""
    length = min(values.numel(), 4096)
    chunks = values.reshape(-1)[: values.numel() // length * length].view(-1, length)
    levels = torch.linspace(offset, 1 - offset, 256, dtype=torch.float64, device="cpu")
    chosen = torch.linspace(0, 255, count, dtype=torch.float32, device="cpu").long()
    ranks = (levels[chosen] * (length - 1) + 0.5).long().to(values.device)
    return chunks.sort().values[:, ranks].mean(0)


def nearest(values: Tensor, book: Tensor) -> Tensor:
    """The index of the entry nearest to each value, as uint8."""
    entries, order = book.sort(stable=True)
    places = torch.bucketize(values.contiguous(), (entries[:-1] + entries[1:]) / 2)
    return order[places].to(torch.uint8)


def normalize(values: Tensor, scales: Tensor) -> Tensor:
    """`values / scales`, where a scale of zero leaves zeros as they are."""
    return values / torch.where(scales > 0, scales, 1.0)


@dataclass(eq=False)
class Book(Codec):
    """The nearest entry, times the largest magnitude in the block or, with `per_tensor`, in the tensor."""

    name: str
    entries: Tensor
    signed: bool
    per_tensor: bool = False
    dtype = torch.uint8
    scale_dtype = torch.float32
    _copies: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def _on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self.entries.to(device)
        return self._copies[device]

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        values = flush(values)
        scales = values.abs().amax(1, keepdim=True)
        return self.encode_under(values, scales), scales

    def encode_under(self, values: Tensor, scales: Tensor) -> Tensor:
        codes = nearest(normalize(flush(values), scales), self._on(values.device))
        # A second moment that became zero beside its first would give a huge step.
        least = 128 if self.entries[0] < 0 else 1  # the smallest positive entry
        return codes if self.signed else torch.where(values > 0, codes.clamp(min=least), codes)

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        return self._on(codes.device)[codes.int()] * scales

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        return scales >= 0


@functools.cache
def dynamic(signed: bool, per_tensor: bool, squares: bool = False) -> Book:
    """The code of bitsandbytes' optimizers. `squares` says that a signed book holds no negative values."""
    name = "dynamic8-per-tensor" if per_tensor else "dynamic8"
    return Book(name, create_dynamic_map(signed), signed and not squares, per_tensor)
