"""The codes of one parameter's slots, and chunked access to state stored in them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from leanstep.codes import dither
from leanstep.codes.base import BLOCK, Code, flush
from leanstep.codes.books import Book

Chunks = Iterable[tuple[slice, Sequence[Tensor]]]
"""Spans of a tensor, each with the blocks of every slot."""


def scale_key(name: str) -> str:
    """The state key of a slot's block scales."""
    return f"{name}_scale"


def spans(tensor: Tensor) -> Iterator[slice]:
    """Runs of whole blocks that cover `tensor`, short enough to keep temporaries small."""
    # A CPU wants them to fit its cache; an accelerator wants few launches.
    length = 1 << 17 if tensor.is_cpu else 1 << 21
    size = tensor.numel()
    return (slice(first, min(first + length, size)) for first in range(0, size, length))


def to_blocks(flat: Tensor) -> Tensor:
    """`flat` as rows of BLOCK elements, the last row padded with zeros."""
    short = -len(flat) % BLOCK
    return (torch.nn.functional.pad(flat, (0, short)) if short else flat).view(-1, BLOCK)


def _blocks_of(span: slice) -> slice:
    return slice(span.start // BLOCK, -(-span.stop // BLOCK))


def _per_tensor(code: Code | None) -> TypeGuard[Book]:
    return isinstance(code, Book) and code.per_tensor


def count_scales(code: Code, size: int) -> int:
    """How many scales `code` has for so many elements."""
    return 1 if _per_tensor(code) else -(-size // BLOCK)


class Layout(NamedTuple):
    """Each slot's name and code. An unused slot has the code None."""

    names: tuple[str, ...]
    codes: tuple[Code | None, ...]

    def tensors(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each state tensor, for weights of this shape."""
        tensors = {}
        for name, code in zip(self.names, self.codes, strict=True):
            if code:
                tensors[name] = tuple(shape), code.dtype
                if code.scale_dtype:
                    tensors[scale_key(name)] = (count_scales(code, math.prod(shape)),), code.scale_dtype
        return tensors

    def read(self, state: Mapping[str, Tensor], span: slice, device: torch.device) -> list[Tensor]:
        """Decode `span` of each slot into blocks on `device`. An unused slot, and padding, read as zero."""
        size = span.stop - span.start
        zeros = to_blocks(torch.zeros(size, dtype=torch.float32, device=device))
        values = [zeros]
        for name, code in zip(self.names[::-1], self.codes[::-1], strict=True):
            if code is None:
                values.append(zeros)
                continue
            codes = to_blocks(state[name].view(-1)[span].to(device))
            blocks = slice(1) if _per_tensor(code) else _blocks_of(span)
            scales = state[scale_key(name)][blocks, None].to(device) if code.scale_dtype else None
            values.append(code.decode(codes, scales, values[-1]))
            if isinstance(code, Book):  # its code 0 need not mean zero
                values[-1].view(-1)[size:] = 0
        return values[:0:-1]

    def write(self, state: Mapping[str, Tensor], chunks: Chunks, rehearsal: Chunks, step: Tensor) -> None:
        """Encode finite values into `state`, with the dither of `step`.

        `rehearsal` must give the same values as `chunks`. It is read, first, only to find a scale for a whole
        tensor. Either may be reading `state` as it goes, so such a scale is stored last.
        """
        whole = [index for index, code in enumerate(self.codes) if _per_tensor(code)]
        peaks: dict[int, Tensor] = {}
        for _, values in rehearsal if whole else ():
            for index in whole:
                peak = flush(values[index]).abs().max()
                peaks[index] = torch.maximum(peaks.get(index, peak), peak)
        for span, values in chunks:
            self._write_span(state, span, values, step, peaks)
        for index, peak in peaks.items():
            state[scale_key(self.names[index])].copy_(peak)

    def _write_span(
        self,
        state: Mapping[str, Tensor],
        span: slice,
        values: Sequence[Tensor],
        step: Tensor,
        peaks: dict[int, Tensor],
    ) -> None:
        anchor = values[-1]
        for index in reversed(range(len(self.names))):
            name, code = self.names[index], self.codes[index]
            if code is None:
                continue
            if _per_tensor(code):
                codes = code.encode_under(values[index], peaks[index])
            else:
                noise = dither.noise(values[index], span.start, step, dither.SLOT_WALKS[index])
                codes, scales = code.encode(values[index], noise, anchor)
                anchor = code.decode(codes, scales, anchor)
                if scales is not None:
                    state[scale_key(name)][_blocks_of(span)] = scales.view(-1)
            state[name].view(-1)[span] = codes.view(-1)[: span.stop - span.start]
