"""Simulate how the 8-bit Adam of bitsandbytes 0.50 quantizes its moments.

Its CPU and CUDA kernels round differently. The CPU rounding is tested against the library. The CUDA rounding
follows the kernel's source, and has not been compared with the kernel on a GPU.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.analysis.codings import Coding
from leanstep.codecs import books

NAME = "bitsandbytes"
_GRID_INTERVALS = 65535


def kernel(device: torch.device) -> str:
    """Which kernel is simulated for tensors on this device."""
    return "cpu" if device.type == "cpu" else "cuda"


@functools.cache
def _code_book(signed: bool, device: torch.device) -> Tensor:
    return books.create_dynamic_map(signed).to(device)


@functools.cache
def _midpoints(signed: bool, device: torch.device) -> Tensor:
    entries = _code_book(signed, device)
    return (entries[:-1] + entries[1:]) / 2


@functools.cache
def _grid_codes(signed: bool) -> Tensor:
    points = torch.arange(_GRID_INTERVALS + 1, dtype=torch.float32, device="cpu") * 2 / _GRID_INTERVALS - 1
    return torch.bucketize(points, _midpoints(signed, points.device)).to(torch.uint8)


def encode_as_cpu(values: Tensor, scales: Tensor, signed: bool) -> Tensor:
    """Round to an even grid from −1 to 1, and from there to the nearest entry of the code book.

    The grid has no zero. So a small second moment rises to 1.6e-5 of its block's largest, which shortens
    its steps. Rounding straight to the nearest entry would give zero, and much longer steps.
    """
    ratios = (values * scales.reciprocal()).nan_to_num_(0.0).clamp_(-1, 1)
    points = ratios.add_(1).mul_(_GRID_INTERVALS / 2).add_(0.5).int()
    return _grid_codes(signed).index_select(0, points.view(-1)).view(values.shape)


def encode_as_cuda(values: Tensor, scales: Tensor, signed: bool) -> Tensor:
    """The nearest entry of the code book, except that a negative value never becomes zero."""
    codes = torch.bucketize(books.normalize(values, scales), _midpoints(signed, values.device))
    if signed:
        codes = torch.where(values < 0, codes.clamp(max=126), codes)  # zero is entry 127
    return codes.to(torch.uint8)


class _MomentCodec(NamedTuple):
    signed: bool
    name: str = NAME
    dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype = torch.float32

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        scales = values.abs().amax(1, keepdim=True)
        encode = encode_as_cpu if kernel(values.device) == "cpu" else encode_as_cuda
        return encode(values, scales, self.signed), scales

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        entries = _code_book(self.signed, codes.device)
        return entries.index_select(0, codes.int().view(-1)).view(codes.shape) * scales


class _Coding(Coding):
    min_numel = 4096  # the default of min_8bit_size


CODING = _Coding(_MomentCodec(signed=True), _MomentCodec(signed=False))
