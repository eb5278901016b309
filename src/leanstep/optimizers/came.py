"""CAME, with came-pytorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint.dialect import FactoredDialect
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.factored import (
    clipped_update,
    factors,
    inverse_roots,
    second_moments,
)
from leanstep.rule import (
    Fraction,
    Hyperparams,
    Momentum,
    NonNegative,
    State,
    Value,
    ops,
    parsers,
)
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _state(hp: Hyperparams) -> dict[str, Kind]:
    return dict(exp_avg=Momentum(), **second_moments(hp), **(factors("exp_avg_res") if hp.is_matrix else {}))


def _check(group: Options) -> None:
    parsers.positive("clip_threshold", group["clip_threshold"])


@built_in_rule(
    state=_state,
    hyperparams=dict(
        eps=NonNegative(length=2),
        clip_threshold=NonNegative(),
        betas=Fraction(length=3),
        weight_decay=NonNegative(),
    ),
    check=_check,
)
def came(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    beta1, beta2, beta3 = hp.betas
    u = clipped_update(g, state, hp, beta2)
    state.exp_avg = ops.ema(state.exp_avg, u, beta1)
    update = state.exp_avg
    if hp.is_matrix:
        by_row, by_column = inverse_roots(state, "exp_avg_res", u - state.exp_avg, beta3, hp.eps[1])
        update = update * by_row * by_column
    return p - hp.lr * (update + hp.weight_decay * p)


class CAME(Optimizer, rule=came):
    """Adafactor with a momentum, which it trusts less where the updates scatter: 1.02 bytes per parameter.

    With F an average that is kept by row and by column, as in `FairseqAdafactor`, and weight decay λ::

        u ← g / √F(g² + eps₁, β₂),    then u ← u / max(1, rms(u)/clip_threshold)
        m ← β₁·m + (1 − β₁)·u
        p ← p·(1 − lr·λ) − lr · m / √F((u − m)² + eps₂, β₃)

    A vector is not divided by the second root. Nothing is corrected for bias, so the first steps are about
    ten times `lr`. Use a warm-up, and a lower rate than for AdamW. The other options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(8, 8))
        >>> weight.grad = torch.ones(8, 8)
        >>> leanstep.CAME([weight], lr=0.009).step()
        >>> round(weight.mean().item(), 4)
        -0.1

    Luo et al., "CAME: Confidence-guided Adaptive Memory Efficient Optimization", 2023.
    """

    _dialect = FactoredDialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        eps: Sequence[float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(eps=eps, clip_threshold=clip_threshold, betas=betas, weight_decay=weight_decay)
        super().__init__(params, lr, maximize=maximize, **own, **common)
