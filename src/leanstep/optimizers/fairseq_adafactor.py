"""Adafactor, with the arguments of transformers and fairseq."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import FORMAT_KEY
from leanstep.checkpoint.dialect import Entries, FactoredDialect
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.factored import clipped_update, second_moments
from leanstep.rule import (
    Flag,
    Fraction,
    Hyperparams,
    Momentum,
    NonNegative,
    Real,
    State,
    Value,
    ops,
    parsers,
)
from leanstep.rule.define import built_in_rule

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _check(group: Options) -> None:
    if group["warmup_init"] and not group["relative_step"]:
        raise ValueError("warmup_init=True needs relative_step=True.")
    if group["decay_rate"] > 0:
        raise ValueError(f"decay_rate must be 0 or less, not {group['decay_rate']}.")
    parsers.positive("clip_threshold", group["clip_threshold"])


@built_in_rule(
    state=lambda hp: dict(exp_avg=Momentum(), **second_moments(hp)),
    hyperparams=dict(
        eps=NonNegative(length=2),
        clip_threshold=NonNegative(),
        decay_rate=Real(),
        beta1=Fraction(optional=True),
        weight_decay=NonNegative(),
        scale_parameter=Flag(),
        relative_step=Flag(),
        warmup_init=Flag(),
    ),
    check=_check,
)
def fairseq_adafactor(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    size = hp.lr
    if hp.relative_step:
        size = size * ops.minimum(1e-6 * state.step if hp.warmup_init else 1e-2, state.step**-0.5)
    if hp.scale_parameter:
        size = size * ops.maximum(hp.eps[1], ops.rms(p))
    update = size * clipped_update(g, state, hp, 1 - state.step ** -abs(hp.decay_rate))
    if hp.beta1 is not None:
        state.exp_avg = ops.ema(state.exp_avg, update, hp.beta1)
        update = state.exp_avg
    return p - (size * hp.weight_decay * p + update)


class _Dialect(FactoredDialect):
    def read_group(self, group: Entries) -> Entries:
        return (
            {**group, "lr": 1.0} if group.get("relative_step") is True and FORMAT_KEY not in group else group
        )

    def write_group(self, group: Entries, step: int) -> Entries:
        return {**group, "lr": None} if group["relative_step"] else group


def _rate(lr: Any, relative_step: Any) -> Any:
    """The `lr` that a group holds."""
    lr = parsers.optional(parsers.rate)("lr", lr)
    if not parsers.flag("relative_step", relative_step):
        if lr is None:
            raise ValueError("relative_step=False needs an lr. Pass one.")
        return lr
    if lr is not None and lr != 1:
        raise ValueError(
            "relative_step=True chooses the learning rate. Remove lr, or pass relative_step=False."
        )
    return 1.0 if lr is None else lr


class FairseqAdafactor(Optimizer, rule=fairseq_adafactor):
    """transformers' and fairseq's Adafactor. A matrix has one float32 of state for each row and each column.

    At a parameter's step t, with β = 1 − t^decay_rate and weight decay λ::

        r ← β·r + (1 − β)·mean of (g² + eps₁) in each row,    and c likewise in each column
        u ← g / √(r·c / mean(r)),    then u ← u / max(1, rms(u)/clip_threshold)
        α ← lr, times min(0.01, 1/√t) with relative_step, times max(eps₂, rms(p)) with scale_parameter
        p ← p·(1 − α·λ) − α·u

    Args:
        lr: Leave it out with `relative_step`. Groups then hold 1, which a scheduler may scale.
        beta1: Step by an average of α·u. It takes 1.02 bytes per parameter at `state_bits=8`.
        warmup_init: Put 10⁻⁶·t in place of 0.01.
        maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(8, 8))
        >>> weight.grad = torch.ones(8, 8)
        >>> leanstep.FairseqAdafactor([weight], lr=0.5, scale_parameter=False, relative_step=False).step()
        >>> weight.mean().item()
        -0.5
    """

    _dialect = _Dialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: Sequence[float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: dict[str, Any] = dict(eps=eps, clip_threshold=clip_threshold, decay_rate=decay_rate, beta1=beta1)
        own.update(scale_parameter=scale_parameter, relative_step=relative_step, warmup_init=warmup_init)
        super().__init__(
            params, _rate(lr, relative_step), weight_decay=weight_decay, maximize=maximize, **own, **common
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.keys().isdisjoint(("lr", "relative_step")):
            inherited = None if self.defaults["relative_step"] else self.defaults["lr"]
            relative_step = param_group.get("relative_step", self.defaults["relative_step"])
            param_group["lr"] = _rate(param_group.get("lr", inherited), relative_step)
        super().add_param_group(param_group)
