"""LARS, with its paper's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.sgd import check_nesterov, has_momentum
from leanstep.rule import Flag, Hyperparams, Momentum, NonNegative, State, Value, ops
from leanstep.rule.define import built_in_rule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=dict(velocity=Momentum()),  # it holds the learning rate, so it is not SGD's momentum_buffer
    hyperparams=dict(
        momentum=NonNegative(),
        weight_decay=NonNegative(),
        trust_coefficient=NonNegative(),
        nesterov=Flag(),
        adaptive=Flag(),
    ),
    flags=dict(has_momentum=has_momentum),
    check=check_nesterov,
)
def lars(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    lr = hp.lr
    if hp.adaptive:
        local = hp.trust_coefficient * ops.norm(p) / (ops.norm(g) + hp.weight_decay * ops.norm(p))
        lr = ops.where(ops.norm(p) * ops.norm(g) > 0, lr * local, lr)
    u = lr * (g + hp.weight_decay * p)
    if hp.has_momentum:
        state.velocity = hp.momentum * state.velocity + u
        u = u + hp.momentum * state.velocity if hp.nesterov else state.velocity
    return p - u


class LARS(Optimizer, rule=lars):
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
        own = dict(momentum=momentum, weight_decay=weight_decay, trust_coefficient=trust_coefficient)
        super().__init__(params, lr, nesterov=nesterov, adaptive=adaptive, maximize=maximize, **own, **common)
