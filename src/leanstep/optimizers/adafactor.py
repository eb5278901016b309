"""Adafactor, with torch.optim's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import (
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
from leanstep.rule.kinds import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack


FLOAT32_EPS = torch.finfo(torch.float32).eps


def _eps(name: str, value: Any) -> Any:
    """None stands for float32's epsilon, whatever the weights' dtype. bfloat16's would swamp gradients."""
    items = value.strip("()[] ").split(",") if isinstance(value, str) else value
    if (
        isinstance(items, list | tuple)
        and items
        and parsers.optional(parsers.non_negative)(name, items[0]) is None
    ):
        value = [FLOAT32_EPS, *items[1:]]
    return parsers.several(2, parsers.non_negative)(name, value)


def _check(group: Options) -> None:
    if group["d"] < 1:
        raise ValueError(f"d must be 1 or more, not {group['d']}.")
    if group["beta2_decay"] > 0:
        raise ValueError(f"beta2_decay must be 0 or less, not {group['beta2_decay']}.")


def _state(hp: Hyperparams) -> dict[str, Kind]:
    if hp.is_matrix:
        return dict(row_var=Statistic("row", signed=False), col_var=Statistic("column", signed=False))
    return dict(variance=Square(min_bits=32))


@built_in_rule(
    state=_state,
    hyperparams=dict(
        beta2_decay=Real(), eps=NonNegative(length=2), d=NonNegative(), weight_decay=NonNegative()
    ),
    check=_check,
)
def adafactor(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    beta = 1 - state.step ** -abs(hp.beta2_decay)
    eps1, eps2 = hp.eps
    if hp.is_matrix:
        state.row_var = ops.ema(state.row_var, ops.mean(g * g, per="row"), beta)
        state.col_var = ops.ema(state.col_var, ops.mean(g * g, per="column"), beta)
        # The product of the two variances could underflow, so the roots come first.
        share = state.row_var / ops.maximum(ops.mean(state.row_var, per="matrix"), eps1)
        u = g * ops.minimum(share**-0.5 * state.col_var**-0.5, 1 / eps1)
    else:
        state.variance = ops.ema(state.variance, g * g, beta)
        u = g / ops.maximum(ops.sqrt(state.variance), eps1)
    size = ops.minimum(hp.lr, state.step**-0.5) * ops.maximum(eps2, ops.rms(p))
    return p * (1 - hp.lr * hp.weight_decay) - size / ops.maximum(1, ops.rms(u) / hp.d) * u


class Adafactor(Optimizer, rule=adafactor, hints={"eps": _eps, "foreach": parsers.optional(parsers.flag)}):
    """torch.optim.Adafactor. A matrix has one float32 of state for each row and each column.

    At a parameter's step t, with β = 1 − t^beta2_decay and weight decay λ::

        r ← β·r + (1 − β)·mean of g² in each row,    and c likewise in each column
        u ← g / max(√(r·c / mean(r)), eps₁)
        p ← p·(1 − lr·λ) − min(lr, 1/√t) · max(eps₂, rms(p)) · u / max(1, rms(u)/d)

    The last two axes are the rows and columns. A vector keeps the average of g² for each element.

    Args:
        eps: None for eps₁ means float32's epsilon, also for half-precision weights.
        foreach: A harmless hint.
        state_bits: A harmless hint, since all state is float32.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.ones(1000, 1000))
        >>> optimizer, weight.grad = leanstep.Adafactor([weight]), torch.ones(1000, 1000)
        >>> optimizer.step()
        >>> round(weight.mean().item(), 4), optimizer.memory()["total"]
        (0.99, 8008)

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: Sequence[float | None] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay)
        super().__init__(params, lr, foreach=foreach, maximize=maximize, **own, **common)
