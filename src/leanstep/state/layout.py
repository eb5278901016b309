"""The codec of each of a parameter's slots, and access to the slots a span at a time."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import dither
from leanstep.codecs.base import BLOCK, Codec, flush
from leanstep.codecs.books import Book
from leanstep.codecs.relative import QUICK, RELATIVE, Rounding, keeps_ratio
from leanstep.state.segments import Places, block_start, count_blocks, covering

Chunks = Iterable[tuple[slice, Mapping[str, Tensor]]]
"""Spans of a tensor, each with the blocks of every slot."""

Descriptions = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of a tensor, by its key."""

LONGEST_SPAN = 7 << 17
"""With so many elements, the temporaries of AdamW's step in torch stay under 64 MB."""


@functools.cache
def scale_key(name: str) -> str:
    """The state key of a slot's block scales."""
    return f"{name}_scale"


def span_length(tensor: Tensor) -> int:
    """A CPU wants temporaries to fit its cache; an accelerator wants few launches."""
    return 1 << 17 if tensor.is_cpu else LONGEST_SPAN


def spans(tensor: Tensor) -> Iterator[slice]:
    """Runs of whole blocks that cover `tensor`, short enough to keep temporaries small."""
    length = span_length(tensor)
    size = tensor.numel()
    return (slice(first, min(first + length, size)) for first in range(0, size, length))


def to_blocks(flat: Tensor, length: int = BLOCK) -> Tensor:
    """`flat` as rows of this length, the last row padded with zeros."""
    short = -len(flat) % length
    return (torch.nn.functional.pad(flat, (0, short)) if short else flat).view(-1, length)


def _blocks_of(span: slice) -> slice:
    return slice(span.start // BLOCK, count_blocks(span.stop))


def _noise(span: slice, step: Tensor, device: torch.device, stream: dither.Stream) -> Tensor:
    """For the whole blocks of `span`."""
    numbers = torch.arange(span.start // BLOCK, count_blocks(span.stop), device=device)
    return dither.block_noise(numbers[:, None], step.to(device), stream)


def code_shape(codec: Codec, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the codes: the weights' own, unless several elements share a byte."""
    if codec.is_padded:
        return count_blocks(math.prod(shape)), codec.codes_per_block
    if codec.codes_per_block == BLOCK:
        return tuple(shape)
    return (-(-math.prod(shape) * codec.codes_per_block // BLOCK),)


class StoredSlot(NamedTuple):
    """How one slot is stored."""

    name: str
    codec: Codec
    reference: str | None
    """The slot that a relative codec measures this one against."""
    stream: dither.Stream
    """Of the dither."""
    every: int = 1
    """Above 1, the slot is flat floats, and holds only the elements whose index is a multiple of this."""
    row: int = 0
    """If it is not 0, blocks end with each row of this length, and the scales have a row for each."""
    rounding: Rounding = QUICK
    """Of the relative codec."""

    def scale_shape(self, weights: Sequence[int]) -> tuple[int, ...]:
        if self.row:
            return weights[0], count_blocks(self.row)
        return (1 if self.codec.per_tensor else count_blocks(math.prod(weights)),)

    def shape(self, weights: Sequence[int]) -> tuple[int, ...]:
        return code_shape(self.codec, weights) if self.every == 1 else (-(-math.prod(weights) // self.every),)

    def held(self, span: slice) -> slice:
        """The places in the blocks of `span` that the slot holds."""
        return slice(-span.start % self.every, span.stop - span.start, self.every)

    def codes(self, state: Mapping[str, Tensor], span: slice) -> Tensor:
        """A view through `.data`, so that a tensor's version counts only other people's edits."""
        if self.every > 1:
            return state[self.name].data[-(-span.start // self.every) : -(-span.stop // self.every)]
        blocks = _blocks_of(span)
        length = self.codec.codes_per_block
        return state[self.name].data.view(-1)[blocks.start * length : blocks.stop * length]

    def load(self, state: Mapping[str, Tensor], span: slice, device: torch.device) -> tuple[Tensor, Tensor]:
        """The blocks of codes in `span`, and their scales. Without scales, the codes stand in."""
        if self.row:
            return self.load_at(state, covering(span, self.row, device))
        codes = self.codes(state, span).to(device)
        if self.every > 1:
            samples = codes
            codes = samples.new_zeros(span.stop - span.start)
            codes[self.held(span)] = samples
        codes = to_blocks(codes, self.codec.codes_per_block)
        if not self.codec.scale_dtype:
            return codes, codes
        blocks = slice(1) if self.codec.per_tensor else _blocks_of(span)
        return codes, state[scale_key(self.name)][blocks, None].to(device)

    def load_at(self, state: Mapping[str, Tensor], places: Places) -> tuple[Tensor, Tensor]:
        codes = places.take(state[self.name])
        if not self.codec.scale_dtype:
            return codes, codes
        scales = state[scale_key(self.name)]
        return codes, scales.take(places.scales.to(scales.device)).to(codes.device)[:, None]


class Layout(tuple[StoredSlot, ...]):
    """The slots that a parameter has, in the order of their declaration. The weights' residual is last."""

    @property
    def codecs(self) -> dict[str, Codec]:
        return {slot.name: slot.codec for slot in self}

    @property
    def row(self) -> int:
        return max((slot.row for slot in self), default=0)

    def references_first(self) -> list[StoredSlot]:
        return sorted(reversed(self), key=lambda slot: slot.reference is not None)

    def keeps_ratio(self, slot: StoredSlot) -> bool:
        """Whether a step measures this slot against its reference's unrounded values."""
        return keeps_ratio(slot.codec, self.codecs.get(slot.reference or ""))

    def tensors(self, shape: Sequence[int]) -> Descriptions:
        """The codes and scales for weights of this shape."""
        tensors = {}
        for slot in self:
            name, codec, *_ = slot
            tensors[name] = slot.shape(shape), codec.dtype
            if codec.scale_dtype:
                tensors[scale_key(name)] = slot.scale_shape(shape), codec.scale_dtype
        return tensors

    def read(self, state: Mapping[str, Tensor], span: slice, device: torch.device) -> dict[str, Tensor]:
        """Decode `span` of each slot into blocks on `device`. Any other slot, and padding, read as zero."""
        size = span.stop - span.start
        values = defaultdict[str, Tensor](
            lambda: to_blocks(torch.zeros(size, dtype=torch.float32, device=device))
        )
        if self.row:
            places = covering(span, self.row, device)
            first = span.start - block_start(span.start, self.row)
            for name, blocks in self.read_at(state, places).items():
                values[name] = to_blocks(blocks[places.exists][first : first + size])
            return values
        values |= self.decode(lambda slot: slot.load(state, span, device))
        for slot in (slot for slot in self if slot.codec.scale_dtype):  # padding need not decode to zero
            values[slot.name].view(-1)[size:] = 0
        return values

    def decode(self, load: Callable[[StoredSlot], tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """`load` gives a slot's codes and scales."""
        values: dict[str, Tensor] = {}
        for slot in self.references_first():
            codes, scales = load(slot)
            reference = values[slot.reference] if slot.reference else codes
            values[slot.name] = slot.codec.decode(codes, scales, reference)
        return values

    def encode(
        self,
        values: Mapping[str, Tensor],
        noise: Callable[[dither.Stream], Tensor],
        loading: bool = False,
        peaks: Mapping[str, Tensor] = {},
    ) -> Iterator[tuple[StoredSlot, Tensor, Tensor | None]]:
        """Each slot, with its codes and the scales of its blocks. `noise` takes a stream."""
        rounded: dict[str | None, Tensor] = {}
        needed = {slot.reference for slot in self if loading or not self.keeps_ratio(slot)}
        for slot in self.references_first():
            name, codec, reference_name, stream, *_ = slot
            if isinstance(codec, Book) and codec.per_tensor:
                yield slot, codec.encode_under(values[name], peaks[name]), None
                continue
            reference = rounded.get(reference_name, values[name])
            encode = codec.restore if loading else codec.encode
            if not loading and self.keeps_ratio(slot):
                reference = values[str(reference_name)]
                encode = functools.partial(RELATIVE.encode_ratio, rounding=slot.rounding)
            elif not loading and codec is RELATIVE:
                encode = functools.partial(RELATIVE.encode, rounding=slot.rounding)
            codes, scales = encode(values[name], noise(stream), reference)
            if name in needed:
                rounded[name] = codec.decode(codes, scales, reference)
            yield slot, codes, scales

    def read_at(self, state: Mapping[str, Tensor], places: Places) -> dict[str, Tensor]:
        return self.decode(lambda slot: slot.load_at(state, places))

    def write_at(
        self,
        state: Mapping[str, Tensor],
        places: Places,
        values: Mapping[str, Tensor],
        step: Tensor,
        loading: bool = False,
    ) -> None:
        """As `write`, for the blocks that `places` has."""
        for (name, *_), codes, scales in self.encode(values, functools.partial(places.noise, step), loading):
            places.put(state[name], codes)
            if scales is not None:
                stored = state[scale_key(name)].data
                stored.put_(places.scales.to(stored.device), scales.to(stored.device))

    def _write_rows(self, state: Mapping[str, Tensor], chunks: Chunks, step: Tensor, loading: bool) -> None:
        """The start of a block that a span cuts waits for the next span."""
        waiting: dict[str, Tensor] = {}
        for span, values in chunks:
            start, stop = (block_start(index, self.row) for index in (span.start, span.stop))
            for name in self.codecs:
                new = values[name].view(-1)[: span.stop - span.start]
                waiting[name] = torch.cat([waiting.get(name, new[:0]), new])
            places = covering(slice(start, stop), self.row, new.device)
            blocks = {name: places.padded(x[: stop - start]) for name, x in waiting.items()}
            self.write_at(state, places, blocks, step, loading)
            waiting = {name: x[stop - start :] for name, x in waiting.items()}

    def find_impossible(self, state: Mapping[str, Tensor], span: slice) -> str | None:
        """The name of a slot whose codes and scales in `span` cannot have come from its codec."""
        for slot in (slot for slot in self if slot.codec.scale_dtype):
            if not slot.codec.are_possible(*slot.load(state, span, state[slot.name].device)).all():
                return slot.name
        return None

    def find_peaks(self, chunks: Chunks) -> dict[str, Tensor]:
        """The scale of each slot that has only one. Without such a slot, `chunks` is not iterated."""
        names = [slot.name for slot in self if slot.codec.per_tensor]
        peaks: dict[str, Tensor] = {}
        for _, values in chunks if names else ():
            for name in names:
                peak = flush(values[name]).abs().max()
                peaks[name] = torch.maximum(peaks.get(name, peak), peak)
        return peaks

    def write(
        self,
        state: Mapping[str, Tensor],
        chunks: Chunks,
        step: Tensor,
        peaks: Mapping[str, Tensor],
        loading: bool = False,
    ) -> None:
        """Encode finite values into `state`. With `loading`, those that a codec can hold are kept exactly."""
        if self.row:
            self._write_rows(state, chunks, step, loading)
            return
        for span, values in chunks:
            device = values[self[0].name].device if self else step.device
            noise = functools.partial(_noise, span, step, device)
            for slot, codes, scales in self.encode(values, noise, loading, peaks):
                if scales is not None:
                    state[scale_key(slot.name)].data[_blocks_of(span)] = scales.view(-1)
                part = slot.codes(state, span)
                part.copy_(codes.view(-1)[slot.held(span) if slot.every > 1 else slice(len(part))])
        for name, peak in peaks.items():  # last, since `chunks` may have been decoding `state`
            state[scale_key(name)].data.copy_(peak)
