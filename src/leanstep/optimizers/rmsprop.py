"""RMSprop, with torch.optim's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.rule import parsers
from leanstep.rules import rmsprop

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _add_square(variance: Tensor, mean: Tensor) -> Tensor:
    """torch's optimizers treat a complex number as two reals."""
    if mean.is_complex():
        return torch.view_as_complex(_add_square(torch.view_as_real(variance), torch.view_as_real(mean)))
    return variance + mean.square()


class RMSprop(FusedOptimizer):
    """torch.optim.RMSprop with 1.02 bytes of state per parameter, and as much for each of its two options.

    With g the gradient plus weight_decay·p::

        v ← alpha·v + (1 − alpha)·g²
        b ← momentum·b + g / (√v + eps)
        p ← p − lr·b

    With `centered`, v is the running variance of g. The other options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> weight.grad = torch.tensor(3.0)
        >>> leanstep.RMSprop([weight], lr=1, alpha=0.75).step()
        >>> weight.item()
        -2.0

    Graves, "Generating Sequences With Recurrent Neural Networks", 2013, after a lecture by Hinton.
    """

    _rule = rmsprop.RMSPROP
    _bnb_format = bnb_formats.RMSPROP
    _settings = HyperparamSpec(
        {
            "alpha": parsers.fraction,
            "eps": parsers.non_negative,
            "momentum": parsers.non_negative,
            "centered": parsers.flag,
            **parsers.SHARED,
            **parsers.torch_hints("foreach", "capturable"),
        }
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        rule = dict(
            lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered
        )
        hints = dict(foreach=foreach, differentiable=differentiable, capturable=capturable)
        super().__init__(params, dict(rule, maximize=maximize, **hints), common)

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], rmsprop.Options]:
        settings = tuple(group[name] for name in ("lr", "alpha", "momentum", "eps", "weight_decay"))
        return settings, rmsprop.Options(group["momentum"] > 0, group["centered"])

    @staticmethod
    def _to_torch(state: dict[str, Any]) -> dict[str, Any]:
        if "variance" in state and "square_avg" not in state:
            state["square_avg"] = _add_square(state.pop("variance"), state["grad_avg"])
        return state
