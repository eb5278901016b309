"""Whether a GPU can step host state in place, and the way through a small buffer where it cannot."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanstep.backends.base import CODES, FIRST, SCALES, State
from leanstep.backends.triton.tiles import TILE
from leanstep.codes import BLOCK, Layout
from leanstep.codes.layout import pitch, scale_key

CHUNK = 1 << 23
"""Elements of state that are on the GPU at a time. A multiple of the tile."""

_reachable: dict[torch.device, bool] = {}


@triton.jit
def _address_of(pointer: tl.tensor, result: tl.tensor) -> None:
    tl.store(result, pointer.to(tl.int64))


def _probe(tensor: Tensor, device: torch.device) -> bool:
    """Triton asks the driver for the device's address of each argument. Our tables hold the host's."""
    result = torch.zeros(1, dtype=torch.int64, device=device)
    try:
        _address_of[(1,)](tensor, result)
    except ValueError:
        return False
    return result.item() == tensor.data_ptr()


def is_remote(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device != device


def reaches(device: torch.device, states: list[State], layout: Layout) -> bool:
    """Whether kernels on `device`, which must be the current one, can address all of this state."""
    slots = (state[name] for state in states for name in layout.names if name in state)
    hosted = next((tensor for tensor in slots if is_remote(tensor, device)), None)
    if hosted is None:
        return True
    if device not in _reachable:
        _reachable[device] = _probe(hosted, device)
        if not _reachable[device]:
            warnings.warn(
                f"{device} cannot address pinned host memory, so offloaded optimizer state is copied "
                "to it and back in chunks, which is slower.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _reachable[device]


@contextmanager
def chunk(
    row: list[int], state: State, layout: Layout, first: int, device: torch.device
) -> Iterator[list[int]]:
    """Copy a chunk of state to `device` and back. In between, give a table row that finds it there.

    The row's addresses are shifted, so every element keeps its index, and with it its dither.
    """
    row, pairs = row.copy(), []
    row[FIRST] = -(first // TILE.value)
    for slot, (name, code) in enumerate(zip(*layout, strict=True)):
        parts = ((CODES + slot, name, pitch(code)), (SCALES + slot, scale_key(name), 1)) if code else ()
        for column, key, per_block in parts:
            if key in state:
                start = first // BLOCK * per_block
                part = state[key].view(-1)[start : start + CHUNK // BLOCK * per_block]
                pairs.append((part, part.to(device, non_blocking=True, copy=True)))
                row[column] = pairs[-1][1].data_ptr() - start * part.itemsize
    yield row
    for part, copy in pairs:
        part.copy_(copy, non_blocking=True)
