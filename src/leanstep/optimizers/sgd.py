"""SGD, with torch.optim's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import Flag, Hyperparams, Momentum, NonNegative, Real, State, Value, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.parsers import torch_hints

if TYPE_CHECKING:
    from typing_extensions import Unpack


def has_momentum(group: Options) -> bool:
    return group["momentum"] > 0


def check_nesterov(group: Options) -> None:
    if group["nesterov"] and (group["momentum"] == 0 or group.get("dampening")):
        raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")


def direction(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    u = g + hp.weight_decay * p
    if not hp.has_momentum:
        return u
    gain = ops.where(state.step == 1, 1, 1 - hp.dampening)
    state.momentum_buffer = hp.momentum * state.momentum_buffer + gain * u
    return u + hp.momentum * state.momentum_buffer if hp.nesterov else state.momentum_buffer


@built_in_rule(
    state=dict(momentum_buffer=Momentum(starts_count=True)),
    hyperparams=dict(momentum=NonNegative(), dampening=Real(), weight_decay=NonNegative(), nesterov=Flag()),
    flags=dict(
        has_momentum=has_momentum, is_lazy=lambda group: group["momentum"] == group["weight_decay"] == 0
    ),
    check=check_nesterov,
    sparse=True,
)
def sgd(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    return p - hp.lr * direction(p, g, state, hp)


HINTS = torch_hints("foreach", "fused")


class SGD(Optimizer, rule=sgd, hints=HINTS):
    """torch.optim.SGD, whose momentum takes 1.02 bytes per parameter.

    With g the gradient plus weight_decay·p::

        b ← momentum·b + (1 − dampening)·g      (b ← g at the first step)
        p ← p − lr·b                            (p − lr·(g + momentum·b) with nesterov)

    A sparse step costs only what it touches, unless there is momentum or weight decay, which move every row.
    The other options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> optimizer, weight.grad = leanstep.SGD([weight], lr=1, momentum=0.5), torch.ones(())
        >>> optimizer.step(); optimizer.step()
        >>> weight.item()
        -2.5

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """

    _bnb_format = bnb_formats.SGD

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
        own = dict(momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        hints = dict(foreach=foreach, differentiable=differentiable, fused=fused)
        super().__init__(params, lr, maximize=maximize, **own, **hints, **common)
