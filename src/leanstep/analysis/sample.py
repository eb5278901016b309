"""Adam's moments on a fixed sample of blocks, carried through time in fp32 and in each candidate coding."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from leanstep.analysis.codings import Coding
from leanstep.codes import BLOCK

MEASURES = "error", "bias", "largest", "frozen", "zeroed"
"""For each tensor and coding, over the steps since the last record.

error: ‖u − u₃₂‖ / ‖u₃₂‖. bias: how much longer u is along u₃₂.
largest: the largest |u| over the largest |u₃₂|.
frozen: the share of second moments that went under half the way when fp32's last doubled or halved.
zeroed: the share that are zero where fp32's are not.
"""


def choose_blocks(size: int, wanted: int | None, seed: int) -> Tensor:
    """The indices of a tensor's sampled elements, as whole blocks: one at random from each equal stretch."""
    blocks = -(-size // BLOCK)
    count = min(blocks, wanted or min(max(blocks // 256, 32), 256))
    bounds = torch.arange(count + 1, device="cpu") * blocks // count
    draws = torch.randint(1 << 40, (count,), generator=torch.Generator().manual_seed(seed), device="cpu")
    return (bounds[:-1] + draws % bounds.diff())[:, None] * BLOCK + torch.arange(BLOCK, device="cpu")


class Sample:
    """The sampled blocks of some tensors, stacked. Run 0 is fp32, and the codings follow."""

    def __init__(
        self,
        indices: Sequence[Tensor],
        sizes: Sequence[int],
        codings: Mapping[str, Coding],
        device: torch.device,
    ) -> None:
        self.codings, self.lengths = list(codings.values()), [len(index) for index in indices]
        self.owner = torch.repeat_interleave(torch.tensor(self.lengths, device="cpu")).to(device)
        self.index = torch.cat(list(indices)).to(device)
        ends = torch.tensor(sizes, device=device)[self.owner, None]
        self.live = self.index < ends
        self.index = self.index.clamp(max=ends - 1)
        self.sizes = ends
        runs, blocks = 1 + len(codings), len(self.index)
        self.m, self.v, self.v_then = (
            torch.zeros(runs, blocks, BLOCK, device=device, dtype=torch.float32) for _ in range(3)
        )
        self.frozen = torch.zeros_like(self.m, dtype=torch.bool)
        self.steps = torch.zeros_like(self.owner)[:, None]
        # For each run and block: the sums of (u − u₃₂)² and u·u₃₂, and the largest |u|.
        self.wrong, self.along, self.peak = (self.m.new_zeros(runs, blocks) for _ in range(3))
        self.moving, self.lost = (self.m.new_zeros(blocks) for _ in range(2))

    def take(self, tensors: Iterable[Tensor | None]) -> Tensor:
        """The sampled elements of one tensor for each. None reads as NaN."""
        parts = zip(tensors, self.index.split(self.lengths), strict=True)
        nothing = self.m.new_full((), torch.nan)
        return torch.cat([nothing.expand(i.shape) if x is None else x.take(i).float() for x, i in parts])

    def start_from(self, m: Tensor, v: Tensor, steps: Tensor) -> None:
        """Begin where the optimizer stands."""
        self.steps.copy_(steps[self.owner, None])
        m, v = (torch.where(self.live, x.nan_to_num(0.0, 0.0, 0.0), 0.0) for x in (m, v))
        for run in range(len(self.m)):
            self._store(run, m, v, self.live)
        self.v_then.copy_(self.v)

    def _store(self, run: int, m: Tensor, v: Tensor, written: Tensor) -> None:
        if run:
            coding = self.codings[run - 1]
            first, second = coding.round_trip(m, v, self.index, self.steps)
            quantized = written & (self.sizes >= coding.min_numel)
            m = torch.where(quantized, first.values, m)
            v = torch.where(quantized, second.values, v)
        self.m[run], self.v[run] = m, v

    def step(self, g: Tensor, settings: Tensor) -> Tensor:
        """Advance every run. Each tensor's `settings` are β₁, β₂, eps and whether it steps. Return u₃₂."""
        beta1, beta2, eps, active = settings[self.owner, :, None].unbind(1)
        sound = self.live & (g * g).isfinite() & (active > 0)
        self.steps += active.long()
        first, second = (1 - beta ** self.steps.clamp(min=1) for beta in (beta1, beta2))
        g, gain1, gain2 = torch.where(sound, g, 0.0), sound * (1 - beta1), sound * (1 - beta2)
        for run in range(len(self.m)):
            m, v = self.m[run].lerp(g, gain1), self.v[run].lerp(g * g, gain2)
            u = (sound * m / (first * ((v / second).sqrt() + eps))).nan_to_num(0.0, 0.0, 0.0)
            if run == 0:
                exact = u
            self.wrong[run] += (u - exact).square().sum(1)
            self.along[run] += (u * exact).sum(1)
            self.peak[run] = torch.maximum(self.peak[run], u.abs().amax(1))
            self._store(run, m, v, self.live & (active > 0))
        return exact

    def count_lost(self, weights: Tensor, change: Tensor, dtypes: Sequence[torch.dtype]) -> None:
        """Count the changes that rounding to nearest would lose in weights of these dtypes."""
        moved = [
            x.to(dtype).float()
            for x, dtype in zip((weights - change).split(self.lengths), dtypes, strict=True)
        ]
        self.moving += (change != 0).sum(1)
        self.lost += ((torch.cat(moved) == weights) & (change != 0)).sum(1)

    def _by_tensor(self, values: Tensor, how: str = "sum") -> Tensor:
        values = values.cpu().double()
        totals = values.new_zeros(*values.shape[:-1], len(self.lengths))
        return totals.scatter_reduce_(-1, self.owner.cpu().expand_as(values), values, how)

    def record(self) -> dict[str, Tensor]:
        """The measures, of shape (codings, tensors), and "lost" and "weight" by tensor. Then start anew."""
        way = (self.v / self.v_then).log()
        due = way[0].abs() > 0.693  # from zero, the way is infinite and nothing counts as frozen
        self.frozen = (
            torch.where(due, way * way[0].sign() < way[0].abs() / 2, self.frozen) & way[0].isfinite()
        )
        self.v_then = torch.where(due, self.v, self.v_then)
        live, along, peak = (
            self._by_tensor(self.live.sum(1)),
            self._by_tensor(self.along),
            self._by_tensor(self.peak, "amax"),
        )
        measures = {
            "error": (self._by_tensor(self.wrong) / along[0]).sqrt(),
            "bias": along / along[0] - 1,
            "largest": peak / peak[0],
            "frozen": self._by_tensor(self.frozen.sum(2)) / live,
            "zeroed": self._by_tensor(((self.v == 0) & (self.v[0] > 1e-37)).sum(2)) / live,
        }
        others = {
            "lost": self._by_tensor(self.lost) / self._by_tensor(self.moving),
            "weight": along[0] / live,
        }
        for total in (self.wrong, self.along, self.peak, self.moving, self.lost):
            total.zero_()
        return {name: values[1:] for name, values in measures.items()} | others
