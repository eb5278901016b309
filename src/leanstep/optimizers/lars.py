"""LARS, with its paper's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.optimizers.sgd import momentum_options
from leanstep.rule import parsers
from leanstep.rules import lars, sgd

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LARS(FusedOptimizer):
    """SGD for large batches, with 1.02 bytes of state per parameter. Each tensor has a rate of its own.

    With weight decay λ, η = trust_coefficient, and norms over the whole tensor::

        b ← momentum·b + lr · η·‖p‖/(‖g‖ + λ·‖p‖) · (g + λ·p)
        p ← p − b

    The local rate η·‖p‖/(…) is 1 where either norm is 0. As in the paper, lr is inside the momentum.

    Args:
        adaptive: False makes the local rate 1. It is usual for the group of biases and norms.
        nesterov: Look ahead, as in `SGD`.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.full((4,), 1000.0))
        >>> weight.grad = torch.full((4,), 1e-6)
        >>> leanstep.LARS([weight], lr=2).step()
        >>> round(weight[0].item(), 2)
        998.0

    You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", 2017.
    """

    _rule = lars.LARS
    _settings = HyperparamSpec(
        {
            **dict.fromkeys(("momentum", "trust_coefficient"), parsers.non_negative),
            **dict.fromkeys(("nesterov", "adaptive"), parsers.flag),
            **parsers.SHARED,
        }
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust_coefficient: float = 1e-3,
        *,
        nesterov: bool = False,
        adaptive: bool = True,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        rule = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, trust_coefficient=trust_coefficient)
        super().__init__(params, dict(rule, nesterov=nesterov, adaptive=adaptive, maximize=maximize), common)

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], sgd.Options]:
        names = "lr", "momentum", "weight_decay", "trust_coefficient", "adaptive"
        return tuple(group[name] for name in names), momentum_options(group)
