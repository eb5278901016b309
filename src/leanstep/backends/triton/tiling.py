"""Choose how a kernel divides its elements among threads."""

from typing import NamedTuple

import torch

from leanstep.backends.base import KernelSpec
from leanstep.codecs import BLOCK

PIECE = 8 * BLOCK
"""Elements that one program takes, a tile at a time."""

_WARP = 32

_REGISTERS = 168
"""The most with which twelve warps fit a multiprocessor."""


class Path(NamedTuple):
    """How a kernel's fast or careful path takes a tile.

    On the fast path, each thread has elements of one *group*, which are those that share a scale. So it works
    out only one scale. It has them in short *runs*, which alternate with those of its neighbours. So a warp's
    accesses have no gaps.
    """

    is_fast: bool
    blocks: int
    """In a tile."""
    groups: int = 1
    """In a block."""
    runs: int = 1
    """Of each thread."""
    run: int = 1
    """The elements in each."""
    has_one_warp: bool = False
    """A test of the whole tile needs no barrier."""


class Tiling(NamedTuple):
    fast: Path
    careful: Path
    """Its tile is small, or it would set the register count for the fast path too."""
    options: dict[str, int]
    """Of the launch."""


def _fast_path(warps: int, blocks: int, groups: int, dtype: torch.dtype) -> Path:
    run = 16 // dtype.itemsize  # the widest access
    return Path(True, blocks, groups, blocks * BLOCK // (warps * _WARP * run), run, warps == 1)


def whole_piece(dtype: torch.dtype, groups: int = 1) -> Tiling:
    """Four warps take the piece as one tile. `dtype` is that of the weights."""
    return Tiling(_fast_path(4, PIECE // BLOCK, groups, dtype), Path(False, 2), {"num_warps": 4})


def _one_warp(dtype: torch.dtype, groups: int) -> Tiling:
    """It needs no barriers, and each thread spreads the work on a scale over twice as many elements."""
    return Tiling(_fast_path(1, 4, groups, dtype), Path(False, 1), {"num_warps": 1, "maxnreg": _REGISTERS})


def choose(spec: KernelSpec, is_for_nvidia: bool) -> Tiling:
    """One warp takes a step of quantized state, unless the rule would need more registers than it has."""
    pass_ = spec.pass_
    groups = 4 if any(codec.codes_per_block != BLOCK for codec in spec.layout.codecs.values()) else 1
    quantizes = pass_.writes and any(slot.codec.scale_dtype for slot in spec.layout)
    is_small = len(spec.slots) <= 2 and not (pass_.accumulator or pass_.uses_shape)
    return (_one_warp if is_for_nvidia and quantizes and is_small else whole_piece)(spec.weights, groups)
