"""Lion, with its paper's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.rule import parsers
from leanstep.rules import lion
from leanstep.rules.base import NoOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lion(FusedOptimizer):
    """Steps of one size, lr, in the direction of a momentum: 1.02 bytes of state per parameter.

    With gradient g and weight decay λ::

        p ← p·(1 − lr·λ) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    Args:
        lr: The paper advises 3 to 10 times less than for AdamW, with that much more `weight_decay`.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(3))
        >>> weight.grad = torch.tensor([-7.0, 0.0, 1e-9])
        >>> leanstep.Lion([weight], lr=0.5).step()
        >>> weight.tolist()
        [0.5, 0.0, -0.5]

    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    """

    _rule = lion.LION
    _bnb_format = bnb_formats.LION
    _settings = HyperparamSpec({"betas": parsers.fractions(2), **parsers.SHARED})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params, dict(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize), common
        )

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], NoOptions]:
        return (group["lr"], *map(float, group["betas"]), group["weight_decay"]), NoOptions()
