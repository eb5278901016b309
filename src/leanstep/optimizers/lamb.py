"""LAMB, with its paper's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.rule import parsers
from leanstep.rules import lamb
from leanstep.rules.base import NoOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LAMB(FusedOptimizer):
    """Adam for large batches, with 2.03 bytes of state per parameter. Each tensor moves by a share of itself.

    With AdamW's m and v, weight decay λ, and norms over the whole tensor::

        u ← m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps) + λ·p
        p ← p − lr · ‖p‖/‖u‖ · u

    The ratio is 1 where either norm is 0.

    Args:
        adaptive: False makes the ratio 1, which is AdamW. It is usual for the group of biases and norms.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.full((4,), 8.0))
        >>> weight.grad = torch.ones(4)
        >>> leanstep.LAMB([weight], lr=0.25).step()
        >>> round(weight[0].item(), 4)
        6.0

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020.
    """

    _rule = lamb.LAMB
    _settings = HyperparamSpec(
        {
            "betas": parsers.fractions(2),
            "eps": parsers.non_negative,
            "adaptive": parsers.flag,
            **parsers.SHARED,
        }
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        adaptive: bool = True,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        rule = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(rule, adaptive=adaptive, maximize=maximize), common)

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], NoOptions]:
        rest = group["eps"], group["weight_decay"], group["adaptive"]
        return (group["lr"], *map(float, group["betas"]), *rest), NoOptions()
