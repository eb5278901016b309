"""Prodigy, with prodigyopt's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint.dialect import Dialect, Entries
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers import adam
from leanstep.rule import (
    Flag,
    Fraction,
    Hyperparams,
    Momentum,
    NonNegative,
    State,
    Statistic,
    Value,
    Weights,
    ops,
    parsers,
)
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _first_d(group: Options) -> float:
    return group["d0"]


def _state(hp: Hyperparams) -> dict[str, Kind]:
    moments = adam.moments(hp)
    return dict(
        exp_avg=moments["exp_avg"],
        exp_avg_sq=moments["exp_avg_sq"],
        s=Momentum(min_bits=16, every=int(hp.slice_p) or 1),  # it averages over thousands of steps
        p0=Weights(every=int(hp.slice_p) or 1),
        d=Statistic("optimizer", signed=False, init=_first_d),
        d_max=Statistic("optimizer", signed=False, init=_first_d),
        d_numerator=Statistic("optimizer"),
        k=Statistic("optimizer", signed=False),
    )


def _estimate_d(p: Value, g: Value, size: Value, state: State, hp: Hyperparams) -> Value:
    """Update s and the state of the whole optimizer. Return whether there has been any gradient."""

    def sampled(value: Value) -> Value:
        return ops.where(old == old, value, 0) if hp.slice_p > 1 else value

    old = state.s
    d = state.d
    beta3 = ops.sqrt(hp.betas[1]) if hp.beta3 is None else hp.beta3
    is_on = hp.lr > 0
    gain = d / hp.d0 * (d * is_on if hp.safeguard_warmup else size)
    state.s = sampled(ops.where(is_on, beta3, 1) * old + gain * g)
    progress = ops.sum(d / hp.d0 * size * ops.sum(sampled(g * (state.p0 - p))), per="optimizer")
    denominator = ops.sum(is_on * ops.sum(abs(state.s)), per="optimizer")

    moves = denominator > 0
    numerator = beta3 * state.d_numerator + progress
    estimate = hp.d_coef * numerator / denominator
    d_max = ops.maximum(state.d_max, estimate)
    grown = ops.where(d == hp.d0, ops.maximum(d, estimate), d) * hp.growth_rate
    state.d = ops.where(moves, ops.minimum(d_max, grown), d)
    state.d_max = ops.where(moves, d_max, state.d_max)
    state.d_numerator = ops.where(moves, numerator, state.d_numerator)
    state.k += moves
    return moves


@built_in_rule(
    state=_state,
    hyperparams=dict(
        betas=Fraction(length=2),
        beta3=Fraction(optional=True),
        **dict.fromkeys(("eps", "weight_decay", "d0", "d_coef", "growth_rate"), NonNegative()),
        **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), Flag()),
    ),
    flags=dict(
        **adam.MOMENT_FLAGS,
        has_momentum=lambda group: float(group["betas"][0]) > 0,
        slice_p=lambda group: group["slice_p"],
    ),
    tiny_eps=1e-10,
)
def prodigy(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    d = state.d
    size = d * hp.lr
    if hp.use_bias_correction:
        size = size * ops.sqrt(1 - hp.betas[1] ** (state.k + 1)) / (1 - hp.betas[0] ** (state.k + 1))
    if not hp.decouple:
        g = g + hp.weight_decay * p
    beta1, beta2 = (ops.where(hp.lr > 0, beta, 1) for beta in hp.betas)
    if hp.has_momentum:
        state.exp_avg = ops.ema(state.exp_avg, d * g, beta1)
    state.exp_avg_sq = ops.ema(state.exp_avg_sq, (d * g) ** 2, beta2)
    moves = _estimate_d(p, g, size, state, hp)
    u = (state.exp_avg if hp.has_momentum else state.d * g) / (
        ops.sqrt(state.exp_avg_sq) + abs(state.d) * hp.eps
    )
    return p - size * moves * (u + hp.weight_decay * p if hp.decouple else u)


class _Dialect(Dialect):
    """prodigyopt keeps s and p0 flat, and one zero for a p0 that is all zeros."""

    def read_group(self, group: Entries) -> Entries:
        return {key: x for key, x in group.items() if key not in ("d_hat", "d_denom")}

    def read_state(self, state: Entries, group: Entries) -> Entries:
        s, p0, v = map(state.get, ("s", "p0", "exp_avg_sq"))
        if not (isinstance(s, Tensor) and isinstance(p0, Tensor) and isinstance(v, Tensor)):
            return state
        flat = dict(s=s, p0=p0 if p0.dim() else p0.expand(s.shape))
        shaped = {key: x.view(v.shape) for key, x in flat.items() if x.shape == (v.numel(),)}
        return {**state, **flat, **(shaped if group.get("slice_p", 1) == 1 else {})}

    def write_group(self, group: Entries, step: int) -> Entries:
        return {**group, **{key: float(group[key]) for key in prodigy.optimizer_state}, "k": int(group["k"])}

    def write_state(self, state: Entries, group: Entries) -> Entries:
        return {**state, "step": int(state["step"]), "s": state["s"].flatten(), "p0": state["p0"].flatten()}


def _parse_growth_rate(name: str, value: Any) -> float:
    return math.inf if str(value).strip().lower() in ("inf", ".inf") else parsers.above_zero(name, value)


def _parse_slice(name: str, value: Any) -> int:
    parsers.above_zero(name, value)
    return min(parsers.count(name, value), 2**30)


_HINTS: dict[str, parsers.Parser] = {
    "d0": parsers.above_zero,
    "growth_rate": _parse_growth_rate,
    "slice_p": _parse_slice,
    "fsdp_in_use": parsers.flag,
}


class Prodigy(Optimizer, rule=prodigy, hints=_HINTS):
    """Adam that finds its own step size d: 8.03 bytes of state per parameter, or 2.58 with `slice_p=11`.

    With η = d·lr, the first weights p₀, and sums over all parameters::

        m ← β₁·m + (1 − β₁)·d·g
        v ← β₂·v + (1 − β₂)·(d·g)²
        s ← β₃·s + (d/d0)·η·g
        N ← β₃·N + (d/d0)·η·Σ g·(p₀ − p)
        d ← max(d, d_coef·N / Σ|s|)
        p ← p·(1 − η·λ) − η·m / (√v + d·eps)

    Every group holds "d", as a tensor on the device. A group with `lr=0` rests.

    Args:
        lr: A factor on d. Leave it at 1, and let a schedule lower it.
        beta3: β₃, which is √β₂ by default.
        decouple: With False, λ·p is added to the gradient.
        use_bias_correction: Multiply η by √(1 − β₂ᵗ)/(1 − β₁ᵗ).
        safeguard_warmup: Use d for η in s. Without it, a warm-up inflates d.
        d0: The first d.
        growth_rate: The most that d may grow by in a step, as a factor.
        fsdp_in_use: A harmless hint. Each parameter says how it is sharded.
        slice_p: Keep s and p₀ for only one element in so many. Sharded parameters need 1.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> optimizer = leanstep.Prodigy([weight])
        >>> for _ in range(300):
        ...     weight.grad = weight.detach() - 5
        ...     optimizer.step()
        >>> round(weight.item(), 2), bool(optimizer.param_groups[0]["d"] > 0.01)
        (5.0, True)

    Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", 2024.
    """

    _dialect = _Dialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Sequence[float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: dict[str, Any] = dict(
            betas=betas, beta3=beta3, eps=eps, weight_decay=weight_decay, decouple=decouple
        )
        own.update(
            use_bias_correction=use_bias_correction, safeguard_warmup=safeguard_warmup, slice_p=slice_p
        )
        own.update(d0=d0, d_coef=d_coef, growth_rate=growth_rate, fsdp_in_use=fsdp_in_use, maximize=maximize)
        super().__init__(params, lr, **own, **common)
