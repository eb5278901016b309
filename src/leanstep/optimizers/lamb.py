"""LAMB, with its paper's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.adam import MOMENT_FLAGS, bias_corrections, moments, update_moments
from leanstep.rule import Flag, Fraction, Hyperparams, NonNegative, State, Value, ops
from leanstep.rule.define import built_in_rule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=moments,
    hyperparams=dict(
        betas=Fraction(length=2), eps=NonNegative(), weight_decay=NonNegative(), adaptive=Flag()
    ),
    flags=MOMENT_FLAGS,
)
def lamb(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    update_moments(g, state, hp)
    first, second = bias_corrections(state, hp)
    u = state.exp_avg / (ops.sqrt(state.exp_avg_sq) / second + hp.eps) / first + hp.weight_decay * p
    ratio = ops.where(ops.norm(p) * ops.norm(u) > 0, ops.norm(p) / ops.norm(u), 1) if hp.adaptive else 1
    return p - hp.lr * ratio * u


class LAMB(Optimizer, rule=lamb):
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
        own = dict(betas=betas, eps=eps, weight_decay=weight_decay, adaptive=adaptive, maximize=maximize)
        super().__init__(params, lr, **own, **common)
