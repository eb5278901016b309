"""Runs of a tensor's elements, for steps that touch only some of them and for blocks that end with rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import dither
from leanstep.codecs.base import BLOCK


def count_blocks(length: int) -> int:
    return -(-length // BLOCK)


def dither_count(start: Any, step: Any) -> Any:
    """What a segment's dither takes for the step count: a hash, as tensors or as values in a kernel.

    With the count itself, a row that comes at a fixed period could beat against the dither.
    """
    mixed = start * 0x2545F4914F6CDD1D + step * 0x5851F42D4C957F2D
    return ((mixed ^ (mixed >> 32)) * 0x369DEA0F31A53F85 >> 32) & 0x7FFFFFFF


class Segments(NamedTuple):
    """The tensor is cut into rows, and each row into segments of `length`, the last of them shorter.

    `length` is the whole row or BLOCK. Blocks start anew in each row.
    """

    numbers: Tensor
    """Those of the segments that are meant, in rising order."""
    row: int
    length: int

    @property
    def per_row(self) -> int:
        return -(-self.row // self.length)

    def starts(self) -> Tensor:
        return self.numbers // self.per_row * self.row + self.numbers % self.per_row * self.length

    def sizes(self) -> Tensor:
        return (self.row - self.numbers % self.per_row * self.length).clamp_(max=self.length)

    def first_scales(self) -> Tensor:
        return self.numbers * count_blocks(self.length)


class Places:
    """Reads and writes some segments, as blocks that are padded with zeros."""

    def __init__(self, segments: Segments) -> None:
        blocks = count_blocks(segments.length)
        width = blocks * BLOCK if blocks > 1 else segments.length
        device = segments.numbers.device
        self._offsets = torch.arange(width, device=device)
        self.shape = len(segments.numbers) * blocks, width // blocks
        self.exists = (self._offsets < segments.sizes()[:, None]).view(self.shape)
        self._starts = segments.starts()[:, None]
        self._indices = (self._starts + self._offsets).view(self.shape)[self.exists]
        self.scales = (segments.first_scales()[:, None] + torch.arange(blocks, device=device)).view(-1)

    def padded(self, values: Tensor) -> Tensor:
        """The blocks of `values`, which are those of the segments, end to end."""
        return values.new_zeros(self.shape).masked_scatter_(self.exists, values)

    def noise(self, step: Tensor, stream: dither.Stream) -> Tensor:
        counts = dither_count(self._starts, step.to(self._starts.device))
        return dither.noise_at(self._offsets, counts, stream).view(self.shape)

    def take(self, tensor: Tensor) -> Tensor:
        return self.padded(tensor.take(self._indices.to(tensor.device)).to(self.exists.device))

    def put(self, tensor: Tensor, blocks: Tensor) -> None:
        values = blocks[self.exists].to(tensor.device, tensor.dtype)
        tensor.data.put_(self._indices.to(tensor.device), values)


def block_start(index: int, row: int) -> int:
    """The first element of the block that holds this one."""
    return index - index % row % BLOCK


def covering(span: slice, row: int, device: torch.device) -> Places:
    """The blocks that hold the elements of `span`."""
    first, last = (i // row * count_blocks(row) + i % row // BLOCK for i in (span.start, span.stop - 1))
    return Places(Segments(torch.arange(first, last + 1, device=device), row, min(row, BLOCK)))
