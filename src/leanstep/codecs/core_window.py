"""The 8-bit window code. It has fine gaps in a *core*, and coarse ones on either side.

In the float32 bit pattern, the gap is 2^coarse up to the code `start`, then 2^fine in the core, and then
2^coarse again. In a *usual* block, the codes that its range leaves over halve the gaps in the middle. A block
with outliers has a *deep* core instead: CORE much finer gaps around its mean. In a *plain* block, which older
releases wrote, all gaps are alike.

A scale holds, from its lowest bit up: `fine` in 5 bits, `coarse - fine` in 3, `start` in 8, and the upper
half of the pattern that code 0 would have. The arithmetic is on such upper halves, the *words*: a stored
value is a bfloat16, with no other bits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs.base import LIMIT_BITS, flush
from leanstep.codecs.window import Window, least_offset

FINEST = 1
"""A step leaves the lowest bit of a word zero, so that the relative code can halve it."""

HALF = 127
"""Half of the gaps between the codes 1 and 255. A usual core ends so many coarse gaps from either extreme."""

CORE = 192
TAILS = 255 - CORE
DEEPEST = 6
"""The largest `coarse - fine`. The core must be a whole number of coarse gaps."""

FEWEST_CELLS = TAILS - 1 + (CORE >> DEEPEST)
"""How many coarse gaps every window with a deep core spans, from code 1 up."""

HIGHEST_BITS = 252 << 23
"""The largest value where a gap is over a binade. LIMIT itself is not on those grids."""


class Grid(NamedTuple):
    """A block's codes. The fields are tensors, or values in a kernel. Shifts are those of words."""

    fine: Any
    coarse: Any
    start: Any
    base: Any

    @classmethod
    def of(cls, scale: Any) -> "Grid":
        fine = scale & 15
        return cls(fine, fine + ((scale >> 5) & 7), (scale >> 8) & 255, scale >> 16)

    @property
    def scale(self) -> Any:
        return (self.base << 16) + (self.start << 8) + ((self.coarse - self.fine) << 5) + self.fine + 16


class _Range(NamedTuple):
    """Of each block's positive values."""

    top: Tensor
    low: Tensor
    plain: Tensor
    """The finest shift at which a plain block spans them."""
    coarse: Tensor
    """The finest at which any block with a deep core does."""


def _trials(like: Tensor) -> Tensor:
    return torch.arange(10, dtype=torch.int32, device=like.device)


def _count(conditions: Tensor) -> Tensor:
    return conditions.sum(1, keepdim=True, dtype=torch.int32)


def _choose(condition: Tensor, first: Grid, second: Grid) -> Grid:
    return Grid(*(torch.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _core_length(grid: Grid) -> Tensor:
    """In codes. A usual core lies in the middle of them."""
    return (256 - 2 * grid.start).masked_fill_(grid.coarse - grid.fine != 1, CORE)


def _fit_usual(found: _Range) -> Grid:
    """At the finest shift, the core is empty."""
    coarse = found.plain.clamp(min=FINEST)
    highest = -(-found.top >> coarse)
    start = (highest - (found.low >> coarse) - (HALF - 1)).masked_fill_(coarse <= FINEST, HALF + 1)
    return Grid(coarse - 1, coarse, start, (highest - HALF - start).clamp(min=0) << coarse)


def _fit_plain(found: _Range) -> Grid:
    base = (-(-found.top >> found.plain) - 255).clamp(min=0) << found.plain
    return Grid(found.plain, found.plain, torch.zeros_like(base), base)


def _fit_deep(found: _Range, fine: Tensor, first: Tensor) -> Grid:
    """The core begins at the coarse point below the word `first`, or as near to that as it can."""
    coarse = found.coarse
    fine = fine.clamp(coarse - DEEPEST, coarse)
    base = (-(-found.top >> coarse) - (CORE >> (coarse - fine)) - TAILS).clamp(min=0)
    return Grid(fine, coarse, ((first >> coarse) - base).clamp(1, TAILS), base << coarse)


def _round(bits: Tensor, is_positive: Tensor, noise: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """It overwrites `bits`, and works in place where it can: this is where a step needs the most memory."""
    fine, coarse, start, base = grid
    first = base + (start << coarse)
    length = _core_length(grid) << fine
    bits.clamp_(max=torch.where(coarse > 7, HIGHEST_BITS, LIMIT_BITS).int())
    is_inside = (bits >> 16).sub_(first).bitwise_and_(0xFFFF) < length
    shift = torch.where(is_inside, fine, coarse)
    offsets = noise.int().bitwise_right_shift_(1).bitwise_and_(0x7FFFFFFF).bitwise_right_shift_(15 - shift)
    least = least_offset(noise, torch.cat([fine, coarse], 1) + 16)
    bits += offsets.clamp_(min=torch.where(is_inside, least[:, :1], least[:, 1:]))
    del offsets
    words = bits.bitwise_right_shift_(16).bitwise_and_(-1 << shift)
    inside = torch.sub(words, first, out=shift).clamp_(min=0).clamp_(max=length)
    codes = words.sub_(inside).sub_(base).bitwise_right_shift_(coarse).add_(inside >> fine)
    return codes.to(torch.uint8).mul_(is_positive), grid.scale


def _fit_mean(bits: Tensor, is_positive: Tensor, found: _Range) -> Grid:
    mean = _count(bits >> 16) // _count(is_positive).clamp(min=1)
    fine = _count(CORE // 2 << _trials(bits) < torch.minimum(found.top - mean, mean - found.low))
    fine.clamp_(min=FINEST)
    first = mean - (CORE // 2 << fine.clamp(min=found.coarse - DEEPEST)) + (1 << found.coarse >> 1)
    return _choose(fine + 2 <= found.plain, _fit_deep(found, fine, first), _fit_usual(found))


def _fit_exactly(bits: Tensor, is_positive: Tensor, found: _Range) -> Grid:
    """The grid that the values lie on, if they were decoded from a plain block or one with a deep core."""
    words = bits >> 16
    lowest_bit = torch.where(is_positive, words & -words, 1 << 16).amin(1, keepdim=True)
    fine = _count(2 << _trials(bits) <= lowest_bit)
    is_inside = words & ((1 << found.coarse) - 1) > 0
    first = torch.where(is_inside, words, found.top).amin(1, keepdim=True)
    return _choose(fine < found.plain, _fit_deep(found, fine, first), _fit_plain(found))


def _survey(values: Tensor) -> tuple[Tensor, Tensor, _Range]:
    """The bits, which of them are positive, and their range."""
    bits = flush(values).view(torch.int32).clamp_(min=0)
    is_positive = bits > 0
    top = bits.amax(1, keepdim=True)
    low = torch.where(is_positive, bits, top).amin(1, keepdim=True) >> 16
    top = (top + 0xFFFF) >> 16
    trials = _trials(bits)
    cells = -(-top >> trials) - (low >> trials)
    return bits, is_positive, _Range(top, low, _count(cells > 254), _count(cells > FEWEST_CELLS))


class CoreWindow(Window):
    """A core is deep if, with a quarter of the plain gap, it reaches from the mean to the nearer extreme.

    So a few tiny or huge values do not coarsen their neighbours. Every positive value is in the window.
    """

    name = "core_window8"

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        bits, is_positive, found = _survey(values)
        return _round(bits, is_positive, noise, _fit_mean(bits, is_positive, found))

    def restore(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """As `encode`, but exact for values that were decoded. Rounding may have moved their mean."""
        bits, is_positive, found = _survey(values)
        grids = _fit_mean(bits, is_positive, found), _fit_usual(found), _fit_exactly(bits, is_positive, found)
        encodings = (_round(bits.clone(), is_positive, noise, grid) for grid in grids)
        return self.first_exact(values, reference, encodings)

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        grid = Grid.of(scales)
        inside = (codes - grid.start).clamp_(min=0).clamp_(max=_core_length(grid))
        words = ((codes - inside) << grid.coarse).add_(inside << grid.fine).add_(grid.base)
        return (words << 16).mul_(codes > 0).view(torch.float32)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        fine, coarse, start, base = Grid.of(scales)
        is_usual = (coarse == fine + 1) & (coarse <= 7) & (start == start.clamp(2, HALF + 1))
        least, most = codes.aminmax(dim=1, keepdim=True)
        is_usual &= torch.where(coarse > FINEST, least <= 2, start == HALF + 1)
        is_usual &= (most >= 254) | (least == 0) | (base == 0)  # the window ends at the extremes
        is_deep = (coarse > fine + 1) & (coarse <= (fine + DEEPEST).clamp(max=9))
        is_deep &= start == start.clamp(1, TAILS)
        is_scale = (scales > 0) & (scales & 16 > 0) & (base >> coarse << coarse == base)
        return (is_scale & (is_usual | is_deep)) | super().are_possible(codes, scales)


CORE_WINDOW = CoreWindow(bits=8, finest=16, coarsest=23)
"""At a shift of 16 every stored value is still a bfloat16. At 23 a block spans all of float32."""
