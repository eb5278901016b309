"""The codes of one parameter's slots, and chunked access to state stored in them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from leanstep.codecs import dither
from leanstep.codecs.base import BLOCK, Codec, flush
from leanstep.codecs.books import Book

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


def to_blocks(flat: Tensor, length: int = BLOCK) -> Tensor:
    """`flat` as rows of this length, the last row padded with zeros."""
    short = -len(flat) % length
    return (torch.nn.functional.pad(flat, (0, short)) if short else flat).view(-1, length)


def _blocks_of(span: slice) -> slice:
    return slice(span.start // BLOCK, -(-span.stop // BLOCK))


def _per_tensor(code: Codec | None) -> TypeGuard[Book]:
    return isinstance(code, Book) and code.per_tensor


def count_scales(code: Codec, size: int) -> int:
    """How many scales `code` has for so many elements."""
    return 1 if _per_tensor(code) else -(-size // BLOCK)


def pitch(code: Codec) -> int:
    """How many codes a block has."""
    return getattr(code, "pitch", BLOCK)


def is_padded(code: Codec) -> bool:
    """Whether the codes fill their last block."""
    return getattr(code, "padded", False)


def code_shape(code: Codec, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the codes: the weights' own, unless several elements share a byte."""
    if is_padded(code):
        return -(-math.prod(shape) // BLOCK), pitch(code)
    return tuple(shape) if pitch(code) == BLOCK else (-(-math.prod(shape) * pitch(code) // BLOCK),)


def _part(codes: Tensor, code: Codec, span: slice) -> Tensor:
    """A view of the codes of `span`."""
    blocks = _blocks_of(span)
    return codes.view(-1)[blocks.start * pitch(code) : blocks.stop * pitch(code)]


def _stored(
    state: Mapping[str, Tensor], name: str, code: Codec, span: slice, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """The blocks of codes in `span`, and their scales."""
    codes = to_blocks(_part(state[name], code, span).to(device), pitch(code))
    blocks = slice(1) if _per_tensor(code) else _blocks_of(span)
    return codes, state[scale_key(name)][blocks, None].to(device) if code.scale_dtype else None


class Layout(NamedTuple):
    """Each slot's name and code: a rule's three, and the weights' residual. An unused slot has no code."""

    names: tuple[str, ...]
    codes: tuple[Codec | None, ...]

    def tensors(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each state tensor, for weights of this shape."""
        tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for name, code in zip(self.names, self.codes, strict=True):
            if code:
                tensors[name] = code_shape(code, shape), code.dtype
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
            values.append(code.decode(*_stored(state, name, code, span, device), values[-1]))
            if isinstance(code, Book) or pitch(code) != BLOCK:  # padding need not decode to zero
                values[-1].view(-1)[size:] = 0
        return values[:0:-1]

    def find_impossible(self, state: Mapping[str, Tensor], span: slice) -> str | None:
        """The name of a slot whose codes and scales in `span` cannot have come from its encoder."""
        for name, code in zip(self.names, self.codes, strict=True):
            are_possible = getattr(code, "are_possible", None)
            if (
                code
                and are_possible
                and not are_possible(*_stored(state, name, code, span, state[name].device)).all()
            ):
                return name
        return None

    def write(
        self,
        state: Mapping[str, Tensor],
        chunks: Chunks,
        rehearsal: Chunks,
        step: Tensor,
        loading: bool = False,
    ) -> None:
        """Encode finite values into `state`, with the dither of `step`.

        `rehearsal` must give the same values as `chunks`. It is read, first, only to find a scale for a whole
        tensor. Either may be reading `state` as it goes, so such a scale is stored last. With `loading`,
        values that these codes can hold are kept exactly.

        Like a kernel, it writes through `.data`, so that a tensor's version counts only other people's edits.
        """
        whole = [index for index, code in enumerate(self.codes) if _per_tensor(code)]
        peaks: dict[int, Tensor] = {}
        for _, values in rehearsal if whole else ():
            for index in whole:
                peak = flush(values[index]).abs().max()
                peaks[index] = torch.maximum(peaks.get(index, peak), peak)
        for span, values in chunks:
            self._write_span(state, span, values, step, peaks, loading)
        for index, peak in peaks.items():
            state[scale_key(self.names[index])].data.copy_(peak)

    def _write_span(
        self,
        state: Mapping[str, Tensor],
        span: slice,
        values: Sequence[Tensor],
        step: Tensor,
        peaks: dict[int, Tensor],
        loading: bool,
    ) -> None:
        reference = values[-1]
        for index in reversed(range(len(self.names))):
            name, code = self.names[index], self.codes[index]
            if code is None:
                continue
            if _per_tensor(code):
                codes = code.encode_under(values[index], peaks[index])
            else:
                noise = dither.noise(values[index], span.start, step, dither.DITHER_PER_STEP[index])
                encode = getattr(code, "restore", code.encode) if loading else code.encode
                codes, scales = encode(values[index], noise, reference)
                reference = code.decode(codes, scales, reference)
                if scales is not None:
                    state[scale_key(name)].data[_blocks_of(span)] = scales.view(-1)
            part = _part(state[name].data, code, span)
            part.copy_(codes.view(-1)[: len(part)])
