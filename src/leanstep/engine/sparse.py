"""Find the segments of a tensor that a sparse gradient touches."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep import backends
from leanstep._compat.torch_private import sparse_indices, sparse_values
from leanstep.backends.base import Entries
from leanstep.codecs import BLOCK
from leanstep.state.layout import Layout
from leanstep.state.segments import Segments, count_blocks
from leanstep.state.tensors import ordinary


def _numbered(grad: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The number of each entry of a coalesced gradient, and its values."""
    indices = sparse_indices(grad)
    values = ordinary(sparse_values(grad))
    if len(indices) == 0:  # one entry is the whole tensor, and it is cut into rows
        rows = values.flatten(0, 1) if values.dim() > 1 else values
        return torch.arange(len(rows), device=grad.device), rows
    numbers = indices[0]
    for axis in range(1, len(indices)):
        numbers = numbers * shape[axis] + indices[axis]
    return numbers.contiguous(), values


def _in_blocks(starts: Tensor, values: Tensor, row: int) -> Entries:
    """Spread entries over the blocks that hold them. The rest of those is NaN, which a step skips."""
    width = values[0].numel()
    starts = starts + starts // row * (-row % BLOCK)  # as if each row were padded to whole blocks
    ahead = torch.arange(count_blocks(width) + 1, device=starts.device)
    blocks = torch.minimum(starts[:, None] // BLOCK + ahead, (starts[:, None] + (width - 1)) // BLOCK)
    numbers, ranks = blocks.unique_consecutive(return_inverse=True)
    spread = values.new_full((len(numbers), BLOCK), math.nan)
    firsts = ranks[:, :1] * BLOCK + starts[:, None] % BLOCK
    spread.put_(firsts + torch.arange(width, device=starts.device), values)
    segments = Segments(numbers, row, BLOCK)
    return Entries(segments, spread, int(segments.sizes().sum()) - values.numel())


def _check_range(low: int, high: int, param: Tensor, axis: int = 0) -> None:
    if low < 0 or high >= param.shape[axis]:
        raise RuntimeError(
            f"A sparse gradient has indices outside its shape {tuple(param.shape)}. Nothing was changed. "
            "Build it with check_invariants=True to find the cause."
        )


def _row_of_blocks(layout: Layout, param: Tensor, width: int) -> int:
    """After how many elements blocks start anew. Where the state has no blocks, any length will do."""
    is_quantized = any(slot.codec.scale_dtype for slot in layout)
    return layout.row or (param.numel() if is_quantized and width % BLOCK else width)


def entries_of(grad: Tensor, param: Tensor, layout: Layout, backend: str) -> Entries:
    """Sum the repeated indices. That waits for the device, as it does in torch."""
    values = sparse_values(grad)
    if not values.numel():
        return Entries(Segments(values.new_empty(0, dtype=torch.int64), 1, 1), values, 0)
    if backend == "numba" and values.dtype == torch.float32 and grad.sparse_dim() == 1:
        return _natively(sparse_indices(grad).contiguous().numpy()[0], ordinary(values), param, layout)
    for axis, (low, high) in enumerate(torch.stack(sparse_indices(grad).aminmax(dim=1), 1).tolist()):
        _check_range(low, high, param, axis)  # coalesce() would write outside its memory
    numbers, values = _numbered(grad.coalesce(), param.shape)
    width = values.numel() // numbers.numel()
    row = _row_of_blocks(layout, param, width)
    if row == width:
        return Entries(Segments(numbers, row, row), values, 0)
    return _in_blocks(numbers * width, values, row)


def _natively(indices: np.ndarray, values: Tensor, param: Tensor, layout: Layout) -> Entries:
    order = indices.argsort(kind="stable")
    width = values.numel() // len(order)
    _check_range(indices.item(order[0]), indices.item(order[-1]), param)
    row = _row_of_blocks(layout, param, width)
    cpu: Any = backends.get("numba")
    return cpu.entries.find(indices, order, values, row, row if row == width else BLOCK)
