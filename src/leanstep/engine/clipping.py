"""Clipping factors. The kernels apply them, so gradients are never rewritten, and nothing here waits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep.backends.base import State
from leanstep.state.schema import NORM_HISTORY_KEY, NORMS


def total(squares: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of each batch's squared norms: where the first batch lives, or on `device` if there is none."""
    if not squares:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.cat([square.to(squares[0].device) for square in squares]).sum()


def global_factor(square: Tensor, max_norm: float) -> Tensor:
    """The factor of torch.nn.utils.clip_grad_norm_."""
    return (max_norm / (square.sqrt() + 1e-6)).clamp(max=1.0)


def limit_to_percentile(
    squares: Tensor, norms: Tensor, steps: Tensor, percentile: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Record each tensor's squared norm in its row of `norms`. Return the new rows, limits and factors.

    The first norm fills its row. One that is not finite is left out, and a limit of zero does not clip.
    """
    places = torch.arange(NORMS, device=norms.device) == steps[:, None] % NORMS
    empty = (steps == 1) | (norms.amax(1) == 0)
    recorded = squares.to(norms.dtype)[:, None]
    norms = torch.where((places | empty[:, None]) & recorded.isfinite(), recorded, norms)
    limits, sizes = norms.topk(percentile + 1, largest=False).values[:, -1].sqrt(), squares.sqrt()
    return norms, limits, torch.where((sizes > limits) & (limits > 0), limits / sizes, 1.0)


def percentile_factors(squares: Tensor, states: Sequence[State], percentile: int) -> Tensor:
    """Each tensor's factor under percentile clipping. Its norm joins the record in its state."""
    records = [state[NORM_HISTORY_KEY] for state in states]
    steps = torch.stack([state["step"] for state in states]) + 1
    norms, _, factors = limit_to_percentile(
        squares.to(steps.device), torch.cat(records).view(-1, NORMS).to(steps.device), steps, percentile
    )
    torch.split_with_sizes_copy(norms.view(-1).to(records[0].device), [NORMS] * len(records), out=records)
    return factors
