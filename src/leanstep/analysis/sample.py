"""Simulate Adam's moments on a fixed sample of blocks, in fp32 and in each candidate storage format."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep.analysis.codings import Coding
from leanstep.analysis.hyperparameters import Hyperparameters, Table
from leanstep.analysis.roster import Followed
from leanstep.codecs import BLOCK
from leanstep.codecs.relative import QUICK_BETA
from leanstep.state.config import HALVES
from leanstep.state.schema import local_real_view
from leanstep.state.segments import count_blocks

MEASURES = "error", "bias", "largest", "frozen", "zeroed"
"""For each tensor and format, over the steps since the last record. u is the update, and u₃₂ the fp32 update.

error: ‖u − u₃₂‖ / ‖u₃₂‖. bias: how much longer u is along u₃₂. largest: max |u| / max |u₃₂|.
frozen: the share of second moments that are stuck. Each time the fp32 value doubles or halves, the quantized
    value counts as stuck if it moved less than half as far, on a log scale.
zeroed: the share of second moments that are zero where the fp32 value is not.
"""


def choose_blocks(size: int, wanted: int | None, seed: int) -> Tensor:
    """The indices of a tensor's sampled elements, as whole blocks: one at random from each equal range."""
    blocks = count_blocks(size)
    count = min(blocks, wanted or min(max(blocks // 256, 32), 256))
    bounds = torch.arange(count + 1, device="cpu") * blocks // count
    draws = torch.randint(1 << 40, (count,), generator=torch.Generator().manual_seed(seed), device="cpu")
    return (bounds[:-1] + draws % bounds.diff())[:, None] * BLOCK + torch.arange(BLOCK, device="cpu")


def _elements(tensor: Tensor, index: Tensor) -> Tensor:
    """The elements at these row-major positions. torch lists no MPS kernel for `Tensor.take`."""
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, index)
    coordinates: list[Tensor] = []  # flattening would copy the whole tensor
    for length in reversed(tensor.shape):
        coordinates.insert(0, index % length)
        index = index // length
    return tensor[tuple(coordinates)]


def _clamp_momentum(m: Tensor, v: Tensor, hyper: Hyperparameters) -> None:
    """As Adam does at 4 bits. Betas that give no bound are refused there, and leave no update here."""
    bound = (1 - hyper.beta1) / ((1 - hyper.beta2) * (1 - hyper.beta1**2 / hyper.beta2)).sqrt()
    most = torch.where(hyper.active > 0, v.sqrt() * bound.nan_to_num(0.0, 0.0), torch.inf)
    m.clamp_(-most, most)


class Sample:
    """The sampled blocks of some tensors on one device, stacked. Run 0 is fp32, and the formats follow."""

    def __init__(
        self, followed: Mapping[Tensor, Followed], codings: Iterable[Coding], blocks: int | None
    ) -> None:
        entries = list(followed.values())
        device = entries[0].device
        indices = [choose_blocks(entry.size, blocks, entry.number) for entry in entries]
        lengths = [len(index) for index in indices]
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        self.params = list(followed)
        self.rows = {entry.number: slice(*pair) for entry, pair in zip(entries, bounds, strict=True)}
        """The blocks of each tensor, by its number."""
        self._codings = list(codings)
        self._table = Table(device)
        self._by_value: Tensor | None = None
        """The blocks whose momentum the latest hyperparameters round by value, if there may be any."""
        self._owner = torch.repeat_interleave(torch.tensor(lengths, device="cpu")).to(device)

        sizes = self._by_block([entry.size for entry in entries])
        index = torch.cat(indices).to(device)
        self._in_tensor = index < sizes  # False for the padding of a last block
        self._index = index.clamp(max=sizes - 1)
        self._indices = [part.view(-1) for part in self._index.split(lengths)]
        self._quantized = [
            self._by_block([param.numel() >= coding.min_numel for param in followed])
            for coding in self._codings
        ]
        self.halves = {
            dtype: self._by_block([entry.dtype == dtype for entry in entries])
            for dtype in HALVES
            if any(entry.dtype == dtype for entry in entries)
        }
        """Which blocks hold weights of each 16-bit dtype."""

        self._nan = torch.full((), torch.nan, dtype=torch.float32, device=device)
        shape = 1 + len(self._codings), len(index), BLOCK
        self._steps = torch.zeros_like(sizes)
        self._m = self._nan.new_zeros(shape)
        self._v = self._nan.new_zeros(shape)
        self._v_at_check = self._nan.new_zeros(shape)
        self._frozen = torch.zeros_like(self._m, dtype=torch.bool)
        # Since the last record, by run and block: the sums of (u − u₃₂)² and u·u₃₂, and the largest |u|.
        self._squared_error = self._nan.new_zeros(shape[:2])
        self._dot = self._nan.new_zeros(shape[:2])
        self._peak = self._nan.new_zeros(shape[:2])
        # For each block: how many weights were to change, and how many of those changes were lost.
        self._changes = self._nan.new_zeros(2, len(index))

    def _by_block(self, values: Sequence[int]) -> Tensor:
        """A column with each tensor's value in the rows of its blocks."""
        return torch.tensor(values, device=self._owner.device)[self._owner, None]

    def _totals(self) -> list[Tensor]:
        return [self._squared_error, self._dot, self._peak, self._changes]

    def _moments(self) -> list[Tensor]:
        return [self._steps[None], self._m, self._v, self._v_at_check, self._frozen]

    def take(self, tensors: Iterable[Tensor | None]) -> Tensor:
        """The sampled elements of `tensors`, which has one tensor for each parameter. None gives NaN."""
        parts = [
            self._nan.expand(index.shape) if tensor is None else _elements(local_real_view(tensor), index)
            for tensor, index in zip(tensors, self._indices, strict=True)
        ]
        return torch.cat(parts).float().view(-1, BLOCK)

    def start_from(self, m: Tensor, v: Tensor, steps: Sequence[int]) -> None:
        """Start from the optimizer's own moments and step counts."""
        self._steps.copy_(self._by_block(steps))
        self._m[:] = torch.where(self._in_tensor, m.nan_to_num(0.0, 0.0, 0.0), 0.0)
        self._v[:] = torch.where(self._in_tensor, v.nan_to_num(0.0, 0.0, 0.0), 0.0)
        self._quantize(self._in_tensor)
        self._v_at_check.copy_(self._v)

    def take_over(self, old: "Sample", number: int, moments: bool) -> None:
        """Copy one tensor's totals, and optionally its moments, from an older sample."""
        pairs = list(zip(self._totals(), old._totals(), strict=True))
        if moments:
            pairs += zip(self._moments(), old._moments(), strict=True)
        for ours, theirs in pairs:
            ours[:, self.rows[number]].copy_(theirs[:, old.rows[number]])

    def step_count(self, number: int) -> int:
        return int(self._steps[self.rows[number].start])

    def hyperparameters(self, groups: Sequence[Mapping[str, Any] | None]) -> Hyperparameters:
        """Each block's hyperparameters. `groups` has each tensor's group, or None if it does not step."""
        hyper = Hyperparameters(*self._table.read(groups).index_select(0, self._owner).split(1, 1))
        betas = (group["betas"][0] for group in groups if group)
        may_be_high = any(isinstance(beta, Tensor) or float(beta) > QUICK_BETA for beta in betas)
        self._by_value = hyper.beta1 > QUICK_BETA if may_be_high else None
        return hyper

    def _quantize(self, written: Tensor) -> None:
        """Quantize the `written` moments of each run in its format, and dequantize them."""
        for run, (coding, quantized) in enumerate(zip(self._codings, self._quantized, strict=True), 1):
            m = self._m[run]
            v = self._v[run]
            first, second = coding.round_trip(m, v, self._index, self._steps, self._by_value)
            chosen = written & quantized
            torch.where(chosen, first.values, m, out=m)
            torch.where(chosen, second.values, v, out=v)

    def step(self, g: Tensor, hyper: Hyperparameters) -> Tensor:
        """Advance every run, and return u₃₂."""
        written = self._in_tensor & (hyper.active > 0)
        is_valid = written & (g * g).isfinite()
        g = torch.where(is_valid, g, 0.0)
        g = torch.stack([g, *(coding.read_gradient(g, self._index, self._steps) for coding in self._codings)])
        self._steps += hyper.active.long()
        steps = self._steps.clamp(min=1)
        self._m.lerp_(g, is_valid * (1 - hyper.beta1))
        self._v.lerp_(g * g, is_valid * (1 - hyper.beta2))
        for run, coding in enumerate(self._codings, 1):
            if coding.clamps_momentum:
                _clamp_momentum(self._m[run], self._v[run], hyper)
        root = (self._v / (1 - hyper.beta2**steps)).sqrt_().add_(hyper.eps)
        u = torch.div(self._m, root, out=root).mul_(is_valid / (1 - hyper.beta1**steps))
        u.nan_to_num_(0.0, 0.0, 0.0)
        self._squared_error += (u - u[0]).square_().sum(2)
        self._dot += (u * u[0]).sum(2)
        self._peak = torch.maximum(self._peak, u.abs().amax(2))
        self._quantize(written)
        return u[0]

    def count_lost(self, weights: Tensor, change: Tensor) -> None:
        """Count the changes that rounding to nearest would lose in 16-bit weights."""
        for dtype, blocks in self.halves.items():
            moving = blocks & (change != 0)
            lost = moving & ((weights - change).to(dtype).float() == weights)
            self._changes += torch.stack([moving, lost]).sum(2)

    def _by_tensor(self, values: Tensor, how: str = "sum") -> Tensor:
        values = values.cpu().double()
        totals = values.new_zeros(*values.shape[:-1], len(self.rows))
        return totals.scatter_reduce_(-1, self._owner.cpu().expand_as(values), values, how)

    def record(self) -> dict[str, Tensor]:
        """Return the measures by format and tensor, and "lost" and "weight" by tensor. Reset the totals."""
        log_change = (self._v / self._v_at_check).log()
        is_checked = log_change[0].abs() > 0.693  # ln 2. A change from zero is infinite, and never stuck
        is_stuck = log_change * log_change[0].sign() < log_change[0].abs() / 2
        self._frozen = torch.where(is_checked, is_stuck, self._frozen) & log_change[0].isfinite()
        self._v_at_check = torch.where(is_checked, self._v, self._v_at_check)
        elements = self._by_tensor(self._in_tensor.sum(1))
        dot = self._by_tensor(self._dot)
        peak = self._by_tensor(self._peak, "amax")
        moving, lost = self._by_tensor(self._changes)
        measures = {
            "error": (self._by_tensor(self._squared_error) / dot[0]).sqrt(),
            "bias": dot / dot[0] - 1,
            "largest": peak / peak[0],
            "frozen": self._by_tensor(self._frozen.sum(2)) / elements,
            "zeroed": self._by_tensor(((self._v == 0) & (self._v[0] > 1e-37)).sum(2)) / elements,
        }
        others = {"lost": lost / moving, "weight": dot[0] / elements}
        for total in self._totals():
            total.zero_()
        return {name: values[1:] for name, values in measures.items()} | others
