"""The codes of one parameter's slots, and chunked access to state stored in them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.codes import dither
from leanstep.codes.base import BLOCK, Code
from leanstep.codes.floats import BFLOAT16, FLOAT32, FLOAT64
from leanstep.codes.relative import RELATIVE
from leanstep.codes.window import WINDOW

CODES_BY_DTYPE: dict[torch.dtype, Code] = {
    code.dtype: code for code in (FLOAT64, FLOAT32, BFLOAT16, WINDOW, RELATIVE)
}
_EIGHT_BIT: dict[str, Code] = {"square": WINDOW, "bounded": RELATIVE, "delicate": BFLOAT16}


def choose_code(kind: str, bits: int, double: bool) -> Code | None:
    """The code for a kind of slot. At 32 bits, `double` weights keep state of their own precision."""
    if kind == "unused":
        return None
    if bits == 32:
        return FLOAT64 if double else FLOAT32
    return BFLOAT16 if bits == 16 else _EIGHT_BIT[kind]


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
                    tensors[scale_key(name)] = (-(-math.prod(shape) // BLOCK),), code.scale_dtype
        return tensors

    def read(self, state: Mapping[str, Tensor], span: slice, device: torch.device) -> list[Tensor]:
        """Decode `span` of each slot into blocks on `device`. An unused slot reads as zero."""
        zeros = to_blocks(torch.zeros(span.stop - span.start, dtype=torch.float32, device=device))
        values = [zeros]
        for name, code in zip(self.names[::-1], self.codes[::-1], strict=True):
            if code is None:
                values.append(zeros)
                continue
            codes = to_blocks(state[name].view(-1)[span].to(device))
            scales = state[scale_key(name)][_blocks_of(span), None].to(device) if code.scale_dtype else None
            values.append(code.decode(codes, scales, values[-1]))
        return values[:0:-1]

    def write(self, state: Mapping[str, Tensor], span: slice, values: Sequence[Tensor]) -> None:
        """Encode blocks of finite `values` into `span` of each slot, with the dither of `state["step"]`."""
        anchor = values[-1]
        for index in reversed(range(len(self.names))):
            name, code = self.names[index], self.codes[index]
            if code is None:
                continue
            noise = dither.noise(values[index], span.start, state["step"], dither.SLOT_WALKS[index])
            codes, scales = code.encode(values[index], noise, anchor)
            state[name].view(-1)[span] = codes.view(-1)[: span.stop - span.start]
            if scales is not None:
                state[scale_key(name)][_blocks_of(span)] = scales.view(-1)
            anchor = code.decode(codes, scales, anchor)
