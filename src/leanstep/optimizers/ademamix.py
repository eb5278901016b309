"""AdEMAMix, with its paper's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.rule import parsers
from leanstep.rules import ademamix
from leanstep.rules.base import NoOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AdEMAMix(FusedOptimizer):
    """AdamW with a second, slow momentum, which keeps 16 bits: 4.03 bytes of state per parameter.

    With AdamW's m and v, and weight decay λ::

        s ← β₃·s + (1 − β₃)·g
        p ← p·(1 − lr·λ) − lr · (m/(1 − β₁ᵗ) + α·s) / (√(v/(1 − β₂ᵗ)) + eps)

    Args:
        betas: β₁, β₂ and β₃.
        alpha: α, the weight of the slow momentum.
        t_alpha: α rises linearly from 0 over so many steps. The paper uses the length of the run.
        t_beta3: The half-life of s rises linearly, from that of m, over so many steps.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> layer = torch.nn.Linear(1024, 1024, bias=False)
        >>> optimizer = leanstep.AdEMAMix(layer.parameters(), t_alpha=10_000, t_beta3=10_000)
        >>> layer(torch.ones(1024)).sum().backward()
        >>> optimizer.step()
        >>> round(optimizer.memory()["total"] / layer.weight.numel(), 2)
        4.03

    Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older", 2024.
    """

    _rule = ademamix.ADEMAMIX
    _bnb_format = bnb_formats.ADEMAMIX
    _settings = HyperparamSpec(
        {
            "betas": parsers.fractions(3),
            "alpha": parsers.non_negative,
            "t_alpha": parsers.optional(parsers.count),
            "t_beta3": parsers.optional(parsers.count),
            "eps": parsers.non_negative,
            **parsers.SHARED,
        }
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        rule = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, dict(rule, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3), common)

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], NoOptions]:
        mix = group["alpha"], group["t_alpha"] or 0, group["t_beta3"] or 0
        return (
            group["lr"],
            *map(float, group["betas"]),
            *mix,
            group["eps"],
            group["weight_decay"],
        ), NoOptions()
