"""How a GPU reaches state in host memory, and the way through a small buffer where it cannot."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanstep.backends.base import FIRST, State, column_of
from leanstep.backends.triton.tiling import PIECE
from leanstep.codecs import BLOCK
from leanstep.state.layout import Layout, scale_key

CHUNK = 1 << 23
"""Elements of state that are on the GPU at a time. A multiple of the piece."""

Access = Literal["direct", "translated", "none"]
"""A device has pinned memory at the host's addresses, at addresses of its own, or not at all."""

known_access: dict[torch.device, Access] = {}


class Hosted(NamedTuple):
    """A state tensor in host memory, and the place of its address in the table."""

    tensor: Tensor
    row: int
    column: int


@triton.jit(do_not_specialize=["place"])
def _address_of(pointer: tl.tensor, result: tl.tensor, place: tl.tensor) -> None:
    """Triton asks the driver for the device's address of each argument."""
    tl.store(result + place, pointer.to(tl.int64))


def _probe(tensor: Tensor, device: torch.device) -> Access:
    result = torch.zeros(1, dtype=torch.int64, device=device)
    try:
        _address_of[(1,)](tensor, result, 0)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # ValueError for memory that it cannot address. A compiler may raise anything
        return "none"
    return "direct" if result.item() == tensor.data_ptr() else "translated"


def is_remote(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device != device


def _columns(layout: Layout) -> Iterator[tuple[int, str, int]]:
    """The column in the table, the key and the length of a block, for each tensor that a kernel reads."""
    for k, slot in enumerate(layout):
        yield column_of(k), slot.name, slot.codec.codes_per_block
        if slot.codec.scale_dtype:
            yield column_of(k) + 1, scale_key(slot.name), 1


def hosted_state(states: Sequence[State], layout: Layout, device: torch.device) -> Iterator[Hosted]:
    for column, key, _ in _columns(layout):
        for row, state in enumerate(states):
            if is_remote(state[key], device):
                yield Hosted(state[key], row, column)


def access(hosted: Tensor, device: torch.device) -> Access:
    """How kernels on `device`, which must be the current one, reach tensors like this one."""
    if device not in known_access:
        known_access[device] = _probe(hosted, device)
        if known_access[device] == "none":
            warnings.warn(
                f"{device} cannot address pinned host memory, so offloaded optimizer state is copied "
                "to it and back in chunks, which is slower.",
                RuntimeWarning,
                stacklevel=2,
            )
    return known_access[device]


def translate(table: Tensor, hosted: Sequence[Hosted]) -> None:
    """Put the device's addresses into the table, in place of the host's."""
    for tensor, row, column in hosted:
        _address_of[(1,)](tensor, table, row * table.shape[1] + column)


@contextmanager
def chunk(
    row: list[int], state: State, layout: Layout, first: int, device: torch.device
) -> Iterator[list[int]]:
    """Copy a chunk of state to `device` and back. In between, give a table row that finds it there.

    The row's addresses are shifted, so every element keeps its index, and with it its dither.
    """
    row, pairs = row.copy(), []
    row[FIRST] = -(first // PIECE)
    for column, key, per_block in _columns(layout):
        start = first // BLOCK * per_block
        part = state[key].data.view(-1)[start : start + CHUNK // BLOCK * per_block]
        pairs.append((part, part.to(device, non_blocking=True, copy=True)))
        row[column] = pairs[-1][1].data_ptr() - start * part.itemsize
    yield row
    for part, copy in pairs:
        part.copy_(copy, non_blocking=True)
