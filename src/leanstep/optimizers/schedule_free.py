"""Schedule-free AdamW, with the arguments of the package schedulefree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.optimizers.averaging import AveragingOptimizer
from leanstep.rule import (
    Count,
    Fraction,
    Hyperparams,
    NonNegative,
    Real,
    Square,
    State,
    Statistic,
    Value,
    ops,
    parsers,
)
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import SensitiveMomentum

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _check(group: Options) -> None:
    if float(group["betas"][0]) == 0:
        raise ValueError("betas[0] must be above 0, or the averaged weights cannot be recovered. Try 0.9.")


@built_in_rule(
    state=dict(
        z_offset=SensitiveMomentum(),  # z − y. Rounding z itself would swamp small steps
        exp_avg_sq=Square(),
        weight_sum=Statistic("tensor", signed=False, is_float64=True),
        lr_max=Statistic("tensor", signed=False, is_float64=True),
    ),
    hyperparams=dict(
        betas=Fraction(length=2),
        eps=NonNegative(),
        weight_decay=NonNegative(),
        warmup_steps=Count(),
        r=Real(),
        weight_lr_power=Real(),
    ),
    check=_check,
)
def adamw_schedule_free(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    beta1, beta2 = hp.betas
    lr = hp.lr * state.step / ops.maximum(state.step, hp.warmup_steps)
    state.lr_max = ops.maximum(state.lr_max, lr)
    weight = state.step**hp.r * state.lr_max**hp.weight_lr_power
    state.weight_sum += weight
    c = ops.where(state.weight_sum > 0, weight / state.weight_sum, 0)

    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
    u = g / (ops.sqrt(state.exp_avg_sq) / ops.sqrt(1 - beta2**state.step) + hp.eps) + hp.weight_decay * p
    offset = state.z_offset
    state.z_offset = offset - c * offset - (1 - c) * beta1 * lr * u
    return p + (c * offset - lr * (1 - beta1 * (1 - c)) * u)


_HINTS = {"foreach": parsers.optional(parsers.flag), "train_mode": parsers.flag}


class AdamWScheduleFree(AveragingOptimizer, rule=adamw_schedule_free, hints=_HINTS):
    """AdamW that averages its weights, and so needs no decaying schedule: 2.03 bytes of state per parameter.

    In training the weights are y. Call `eval()` before you evaluate or save them, which makes them the
    average x, and `train()` before you go on. With η the learning rate after warm-up::

        u ← g / (√(v/(1 − β₂ᵗ)) + eps) + λ·y
        z ← z − η·u
        x ← (1 − c)·x + c·z            c = w / Σw, with w = tʳ·(the largest η so far)^weight_lr_power
        y ← β₁·x + (1 − β₁)·z

    Args:
        lr: The paper advises 1 to 10 times as much as for AdamW with a schedule.
        warmup_steps: η rises to `lr` over so many steps.
        foreach: A harmless hint.
        maximize, common: As for `AdamW`. z − y is a sum, so its rounding errors grow as the root of the step
            count. Beyond some 10,000 steps, prefer `state_bits=16` or 32.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> optimizer, weight.grad = leanstep.AdamWScheduleFree([weight], lr=1), torch.ones(())
        >>> optimizer.step(); optimizer.step(); optimizer.eval()
        >>> round(weight.item(), 4)  # the mean of -1 and -2
        -1.5

    Defazio et al., "The Road Less Scheduled", 2024.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: dict[str, Any] = dict(betas=betas, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps)
        own.update(r=r, weight_lr_power=weight_lr_power, foreach=foreach, maximize=maximize, train_mode=True)
        super().__init__(params, lr, **{**own, **common})
