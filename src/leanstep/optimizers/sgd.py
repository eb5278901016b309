"""SGD, with torch.optim's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.rule import parsers
from leanstep.rules import sgd

if TYPE_CHECKING:
    from typing_extensions import Unpack


def momentum_options(group: Options) -> sgd.Options:
    if group["nesterov"] and (group["momentum"] == 0 or group.get("dampening")):
        raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")
    return sgd.Options(group["momentum"] > 0, group["nesterov"])


class SGD(FusedOptimizer):
    """torch.optim.SGD, whose momentum takes 1.02 bytes per parameter.

    With g the gradient plus weight_decay·p::

        b ← momentum·b + (1 − dampening)·g      (b ← g at the first step)
        p ← p − lr·b                            (p − lr·(g + momentum·b) with nesterov)

    A sparse gradient is made dense. The other options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> optimizer, weight.grad = leanstep.SGD([weight], lr=1, momentum=0.5), torch.ones(())
        >>> optimizer.step(); optimizer.step()
        >>> weight.item()
        -2.5

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """

    _rule = sgd.SGD
    _bnb_format = bnb_formats.SGD
    _settings = HyperparamSpec(
        {
            "momentum": parsers.non_negative,
            "dampening": parsers.finite,
            "nesterov": parsers.flag,
            **parsers.SHARED,
            **parsers.torch_hints("foreach", "fused"),
        }
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        rule = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )
        hints = dict(foreach=foreach, differentiable=differentiable, fused=fused)
        super().__init__(params, dict(rule, maximize=maximize, **hints), common)

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], sgd.Options]:
        settings = group["lr"], group["momentum"], group["dampening"], group["weight_decay"]
        return settings, momentum_options(group)
