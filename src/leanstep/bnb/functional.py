"""The quantizers of `bitsandbytes.functional`, in plain torch on any device.

A `code` is a code book of 256 numbers, and None means the signed dynamic one. The result is written to `out`
if given. No other argument is changed unless its description says so.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from leanstep.bnb.rules import NORM_HISTORY, limit_to_percentile
from leanstep.codecs import books
from leanstep.codecs.books import create_dynamic_map, create_linear_map

__all__ = [
    "QuantState",
    "create_dynamic_map",
    "create_linear_map",
    "dequantize",
    "dequantize_blockwise",
    "dequantize_no_absmax",
    "estimate_quantiles",
    "histogram_scatter_add_2d",
    "percentile_clipping",
    "quantize",
    "quantize_blockwise",
    "quantize_no_absmax",
]


@dataclass
class QuantState:
    """What `dequantize_blockwise` needs. If `nested`, `absmax` − `offset` is quantized, with `state2`."""

    absmax: Tensor
    code: Tensor
    blocksize: int
    dtype: torch.dtype
    offset: Tensor | None = None
    state2: QuantState | None = None

    @property
    def nested(self) -> bool:
        return self.state2 is not None


def _code_book(code: Tensor | None, device: torch.device) -> Tensor:
    if code is None:
        return books.dynamic(True, False).entries.to(device, copy=True)
    if code.shape != (256,):
        shape = tuple(code.shape)
        raise ValueError(f"code must hold 256 numbers, not shape {shape}. See create_dynamic_map.")
    return code.to(device, torch.float32)


def _write_to(result: Tensor, out: Tensor | None, name: str = "out") -> Tensor:
    if out is None:
        return result
    if out.numel() != result.numel() or out.is_floating_point() != result.is_floating_point():
        raise ValueError(
            f"{name} must hold {result.numel()} of {result.dtype}, not {out.numel()} of {out.dtype}."
        )
    return out.copy_(result.reshape(out.shape))


def _floats(A: Tensor) -> Tensor:
    if not A.is_floating_point():
        raise ValueError(f"Only floats can be quantized, not {A.dtype}. Call .float() first.")
    return A.detach().float()


def _blocks(A: Tensor, blocksize: int) -> Tensor:
    if not isinstance(blocksize, int) or not 0 < blocksize <= 1 << 24:
        raise ValueError(f"blocksize must be a whole number from 1 to 2**24, not {blocksize!r}.")
    return torch.nn.functional.pad(A.reshape(-1), (0, -A.numel() % blocksize)).view(-1, blocksize)


def _absmax(blocks: Tensor) -> Tensor:
    """Each row's largest finite magnitude, so that one infinity does not ruin its neighbours."""
    return blocks.nan_to_num(0.0, 0.0, 0.0).abs().amax(1, keepdim=True)


def estimate_quantiles(
    A: Tensor, out: Tensor | None = None, offset: float = 1 / 512, num_quantiles: int = 256
) -> Tensor:
    """Evenly spaced quantiles from `offset` to 1 − `offset`, averaged over whole chunks of 4096 elements."""
    if A.numel() < 256 or not 0 < num_quantiles <= 256:
        raise NotImplementedError(
            f"This needs at least 256 elements and 1 to 256 quantiles, not {A.numel()} and {num_quantiles}."
        )
    if not 0 <= offset <= 0.5:
        raise ValueError(f"offset must be from 0 to 0.5, not {offset}.")
    if num_quantiles < 256 and offset == 1 / 512:
        offset = 1 / (2 * num_quantiles)
    return _write_to(books.quantiles(_floats(A), offset, num_quantiles), out)


def quantize_no_absmax(A: Tensor, code: Tensor | None, out: Tensor | None = None) -> Tensor:
    """The index of each value's nearest entry in the code book, as uint8."""
    return _write_to(books.nearest(_floats(A), _code_book(code, A.device)), out)


def dequantize_no_absmax(A: Tensor, code: Tensor | None, out: Tensor | None = None) -> Tensor:
    """The code book's entries at these indices, as float32."""
    if A.dtype != torch.uint8:
        raise ValueError(f"Codes are uint8, not {A.dtype}. Pass what a quantize function returned.")
    return _write_to(_code_book(code, A.device)[A.long()], out)


def quantize(
    A: Tensor, code: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Quantize with one scale for the whole tensor. Return the codes and the state (absmax, code)."""
    values = _floats(A)
    book = _code_book(code, A.device)
    absmax = _absmax(values.reshape(1, -1)).reshape(()) if A.numel() else values.new_zeros(())
    return quantize_no_absmax(books.normalize(values, absmax), book, out), (absmax, book)


def dequantize(
    A: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Reverse `quantize`, from its `state` or else from `absmax` and `code`."""
    if state is not None:
        absmax, code = state
    if absmax is None:
        raise ValueError("dequantize needs the state that quantize returned, or absmax.")
    return _write_to(dequantize_no_absmax(A, code) * torch.as_tensor(absmax).to(A.device).reshape(()), out)


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """Quantize with one scale per block. Return the codes and their state. `absmax` receives the scales."""
    blocks = _blocks(_floats(A), blocksize)
    book = _code_book(code, A.device)
    scales = _absmax(blocks)
    codes = books.nearest(books.normalize(blocks, scales), book).view(-1)[: A.numel()].view(A.shape)
    state = QuantState(_write_to(scales.view(-1), absmax, "absmax"), book, blocksize, A.dtype)
    if nested:
        state.offset = state.absmax.mean()
        state.absmax, state.state2 = quantize_blockwise(state.absmax - state.offset, blocksize=blocksize)
    return _write_to(codes, out), state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """Reverse `quantize_blockwise`: from `quant_state` in its dtype, or else from `absmax` in float32.

    `nested` has no effect, since `quant_state` says whether the scales are quantized.
    """
    dtype = torch.float32
    if quant_state is not None:
        absmax = quant_state.absmax
        code = quant_state.code
        blocksize = quant_state.blocksize
        dtype = quant_state.dtype
        if quant_state.state2 is not None and quant_state.offset is not None:
            absmax = dequantize_blockwise(absmax, quant_state.state2) + quant_state.offset
    blocks = _blocks(dequantize_no_absmax(A, code), blocksize)
    if absmax is None or absmax.numel() != len(blocks) or not absmax.is_floating_point():
        raise ValueError(
            f"{A.numel()} codes in blocks of {blocksize} need {len(blocks)} float scales. Pass the state "
            "that quantize_blockwise returned, or its absmax and blocksize."
        )
    values = blocks * absmax.to(A.device).reshape(-1, 1)
    return _write_to(values.view(-1)[: A.numel()].view(A.shape).to(dtype), out)


def percentile_clipping(
    grad: Tensor, gnorm_vec: Tensor, step: int, percentile: int = 5
) -> tuple[Tensor, Tensor, Tensor]:
    """Record the gradient's squared norm in `gnorm_vec`, and return its norm, the limit and the factor."""
    if gnorm_vec.shape != (NORM_HISTORY,) or percentile not in range(NORM_HISTORY):
        raise ValueError("gnorm_vec must hold 100 squared norms, and percentile must be from 0 to 99.")
    squares = _floats(grad).nan_to_num(0.0, 0.0, 0.0).square().sum().view(1)
    steps = torch.as_tensor(step, device=grad.device).view(1)
    ranks = torch.full_like(steps, int(percentile))
    norms, limits, factors = limit_to_percentile(squares, gnorm_vec[None], steps, ranks)
    gnorm_vec.copy_(norms[0])
    return squares[0].sqrt(), limits[0], factors[0]


def histogram_scatter_add_2d(histogram: Tensor, index1: Tensor, index2: Tensor, source: Tensor) -> None:
    """Add each `source[i]` to `histogram[index1[i], index2[i]]`, in place. Repeats accumulate."""
    if histogram.dim() != 2 or not index1.numel() == index2.numel() == source.numel():
        raise ValueError("histogram must be a matrix, and index1, index2 and source equally long.")
    indices = index1.reshape(-1).long(), index2.reshape(-1).long()
    if any(((index < 0) | (index >= n)).any() for index, n in zip(indices, histogram.shape, strict=True)):
        raise IndexError(f"An index lies outside the histogram, whose shape is {tuple(histogram.shape)}.")
    histogram.index_put_(indices, source.reshape(-1).to(histogram.dtype), accumulate=True)
