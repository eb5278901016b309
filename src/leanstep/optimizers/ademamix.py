"""AdEMAMix, with its paper's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.adam import MOMENT_FLAGS, bias_corrections, moments, update_moments
from leanstep.rule import Count, Fraction, Hyperparams, Momentum, NonNegative, Square, State, Value, ops
from leanstep.rule.define import built_in_rule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=lambda hp: dict(
        exp_avg=moments(hp)["exp_avg"],
        exp_avg_sq=Square(),
        exp_avg_slow=Momentum(min_bits=16),  # a step changes it by 1e-4: 8 bits would leave mostly noise
    ),
    hyperparams=dict(
        betas=Fraction(length=3),
        alpha=NonNegative(),
        t_alpha=Count(None),
        t_beta3=Count(None),
        eps=NonNegative(),
        weight_decay=NonNegative(),
    ),
    flags=MOMENT_FLAGS,
)
def ademamix(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    beta1, _, beta3 = hp.betas
    alpha = hp.alpha
    if hp.t_alpha is not None:
        alpha = ops.where(state.step < hp.t_alpha, alpha * state.step / hp.t_alpha, alpha)
    if hp.t_beta3 is not None:
        progress = state.step / hp.t_beta3  # the half-life grows linearly, from that of β₁
        rising = ops.exp(1 / ((1 - progress) / ops.log(beta1) + progress / ops.log(beta3)))
        beta3 = ops.where(state.step < hp.t_beta3, ops.minimum(rising, beta3), beta3)
    update_moments(g, state, hp)
    state.exp_avg_slow += (1 - beta3) * (g - state.exp_avg_slow)
    first, second = bias_corrections(state, hp)
    mix = hp.lr / first * state.exp_avg + hp.lr * alpha * state.exp_avg_slow
    return p * (1 - hp.lr * hp.weight_decay) - mix / (ops.sqrt(state.exp_avg_sq) / second + hp.eps)


class AdEMAMix(Optimizer, rule=ademamix):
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

    _bnb_format = bnb_formats.ADEMAMIX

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
        own = dict(betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, lr, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3, **own, **common)
