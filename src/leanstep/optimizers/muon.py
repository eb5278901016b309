"""Muon, with torch.optim's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint.dialect import Dialect, Entries
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers import adam, cautious, newton_schulz
from leanstep.optimizers.newton_schulz import NewtonSchulz
from leanstep.rule import (
    Flag,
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
from leanstep.rule.hyperparams import Hyperparam
from leanstep.rule.kinds import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack


def is_muon(hp: Hyperparams) -> bool:
    return hp.use_muon and hp.is_matrix


def state_of(hp: Hyperparams) -> dict[str, Kind]:
    if is_muon(hp):
        return dict(momentum_buffer=Momentum(starts_count=True))
    moments = adam.moments(hp)
    return {name: moments[name] for name in ("exp_avg", "exp_avg_sq")}


def _check(group: Options) -> None:
    if group["state_bits"] == 4 and group["use_muon"]:
        raise ValueError(
            "Muon has no 4-bit code: its iteration raises rounding noise to the size of the update. Use 8 "
            "bits, and 4 only in groups with use_muon=False."
        )
    if group["state_bits"] == 4 and not adam.is_bounded(group):
        raise ValueError("state_bits=4 has no code for betas with β₁² ≥ β₂. Use 8.")


def _refuses(flags: Options, shape: Sequence[int]) -> str | None:
    if flags["use_muon"] and flags["flatten"] is None and len(shape) == 3:
        return (
            "it has three axes. Give its group flatten=True if it is a Conv1d's weight, or flatten=False if "
            "it is a stack of matrices. parameter_groups(model, use_muon=True) does that"
        )
    return None


def _iteration(group: Options) -> NewtonSchulz:
    return NewtonSchulz(newton_schulz.schedule(group["ns_coefficients"], group["ns_steps"]), group["eps"])


def adamw_direction(g: Value, state: State, hp: Hyperparams) -> Value:
    adam.update_moments(g, state, hp)
    root = ops.sqrt(state.exp_avg_sq)
    if hp.clamp_momentum:
        adam.clamp_momentum(state, hp, root)
    first, second = adam.bias_corrections(state, hp)
    return state.exp_avg / (root / second + hp.eps) / first


def orthogonalized_momentum(g: Value, state: State, hp: Hyperparams) -> Value:
    state.momentum_buffer = ops.ema(state.momentum_buffer, g, hp.momentum)
    u = ops.ema(state.momentum_buffer, g, hp.momentum) if hp.nesterov else state.momentum_buffer
    return ops.on_matrix(hp.iteration, u, torch.bfloat16)


def scale(hp: Hyperparams) -> Value | float:
    """The factor on the learning rate for a matrix of this shape."""
    rows, columns = ops.matrix_shape()
    if hp.scaling in ("match_rms_adamw", "rms_norm"):
        return 0.2 * ops.sqrt(ops.maximum(rows, columns))
    if hp.scaling == "original":
        return ops.sqrt(ops.maximum(1, rows / columns))
    return ops.sqrt(rows / columns) if hp.scaling == "spectral_norm" else 1.0


HYPERPARAMS: dict[str, Hyperparam] = dict(
    weight_decay=NonNegative(),
    momentum=Fraction(),
    nesterov=Flag(),
    eps=NonNegative(),
    betas=Fraction(length=2),
    use_muon=Flag(),
)


@built_in_rule(
    state=state_of,
    hyperparams={**HYPERPARAMS, **cautious.OPTIONS},
    flags=dict(
        iteration=_iteration,
        scaling=lambda group: group["adjust_lr_fn"] or "original",
        flatten=lambda group: group["flatten"],
        **adam.MOMENT_FLAGS,
        clamp_momentum=lambda group: group["state_bits"] == 4,
    ),
    check=_check,
    flattens=lambda flags: flags["flatten"] is not False,
    refuses=_refuses,
    min_bits=4,
)
def muon(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    u = orthogonalized_momentum(g, state, hp) if is_muon(hp) else adamw_direction(g, state, hp)
    if hp.cautious:
        u = cautious.masked(u, u, g)
    lr = hp.lr * scale(hp) if is_muon(hp) else hp.lr
    return cautious.decayed(p, u, hp, hp.cautious_decay) - lr * u


HINTS: dict[str, parsers.Parser] = {
    "ns_coefficients": newton_schulz.parse_coefficients,
    "ns_steps": newton_schulz.parse_steps,
    "flatten": parsers.optional(parsers.flag),
}


def with_use_muon(group: Entries) -> dict[str, Any]:
    """dion marks a group with `algorithm`, and gives its betas apart."""
    own = {key: value for key, value in group.items() if key not in ("algorithm", "beta1", "beta2")}
    if "algorithm" in group:
        own["use_muon"] = (
            parsers.one_of("muon", "normuon", "adamw")("algorithm", group["algorithm"]) != "adamw"
        )
    if "beta1" in group or "beta2" in group:
        own["betas"] = group.get("beta1"), group.get("beta2")
    return own


class MuonDialect(Dialect):
    def read_group(self, group: Entries) -> Entries:
        if group.keys().isdisjoint(("ns_steps", "use_muon", "algorithm")):  # SGD has a momentum_buffer too
            raise ValueError("nothing shows that it is Muon's. Load a checkpoint of Muon.")
        return {"use_muon": True, **with_use_muon(group)}


class MuonBase(Optimizer):
    _dialect = MuonDialect()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            translated = with_use_muon(param_group)
            param_group.clear()
            param_group.update(translated)
        super().add_param_group(param_group)


_ADJUSTMENTS = parsers.optional(parsers.one_of("original", "match_rms_adamw"))


class Muon(MuonBase, rule=muon, hints={**HINTS, "adjust_lr_fn": _ADJUSTMENTS}, if_on=cautious.OPTIONS):
    """torch.optim.Muon with 1.02 bytes of state per parameter, and AdamW for what is no hidden matrix.

    For a matrix of R rows and C columns, with momentum μ and weight decay λ::

        m ← μ·m + (1 − μ)·g
        O ← the Newton–Schulz iteration of μ·m + (1 − μ)·g      (of m, without nesterov)
        p ← p·(1 − lr·λ) − lr·s·O

    Args:
        ns_coefficients: One triple, or a list with one for each step, as Polar Express has.
        eps: The least norm that a matrix is divided by. It is also AdamW's eps.
        adjust_lr_fn: None or "original" has s = √max(1, R/C). "match_rms_adamw" has s = 0.2·√max(R, C), which
            lets Muon share AdamW's learning rate.
        use_muon: Groups with False step as AdamW, and so does any tensor with fewer than two axes.
            `parameter_groups(model, use_muon=True)` sets it for embeddings and heads.
        betas: AdamW's.
        flatten: True takes a tensor as one matrix, as suits a convolution. False takes it as a stack of
            matrices, as suits experts. None flattens four or more axes, and refuses three.
        state_bits: 8, 16 or 32. Only groups with `use_muon=False` take 4.
        cautious: As for `AdamW`, with O in place of m.
        cautious_decay, maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> model = torch.nn.Sequential(torch.nn.Embedding(99, 64), torch.nn.Linear(64, 64))
        >>> groups = leanstep.parameter_groups(model, 0.1, use_muon=True)
        >>> optimizer = leanstep.Muon(groups, adjust_lr_fn="match_rms_adamw")
        >>> [group["use_muon"] for group in optimizer.param_groups]
        [False, True, False]

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = newton_schulz.COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        betas: Sequence[float] = (0.9, 0.95),
        flatten: bool | None = None,
        maximize: bool = False,
        cautious: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: dict[str, Any] = dict(weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, eps=eps)
        own.update(ns_coefficients=ns_coefficients, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        own.update(cautious=cautious, cautious_decay=cautious_decay)
        super().__init__(
            params, lr, use_muon=use_muon, betas=betas, flatten=flatten, maximize=maximize, **own, **common
        )
