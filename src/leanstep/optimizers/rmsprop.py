"""RMSprop, with torch.optim's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.sgd import has_momentum
from leanstep.rule import Flag, Fraction, Hyperparams, Momentum, NonNegative, Square, State, Value, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import OtherForm
from leanstep.rule.parsers import torch_hints

if TYPE_CHECKING:
    from typing_extensions import Unpack

# torch's square_avg − grad_avg² would go negative once both are rounded, so we keep that difference.
_FROM_SQUARE = OtherForm("square_avg", lambda x, slots: (x - slots["grad_avg"].square()).clamp(min=0), True)
_FROM_VARIANCE = OtherForm("variance", lambda x, slots: x + slots["grad_avg"].square(), False)
_VARIANCE = dict(variance=Square(other_form=_FROM_SQUARE))
_SQUARE = dict(square_avg=Square(other_form=_FROM_VARIANCE))


@built_in_rule(
    state=lambda hp: dict(
        momentum_buffer=Momentum(), **_VARIANCE if hp.centered else _SQUARE, grad_avg=Momentum()
    ),
    hyperparams=dict(
        alpha=Fraction(),
        eps=NonNegative(),
        weight_decay=NonNegative(),
        momentum=NonNegative(),
        centered=Flag(),
    ),
    flags=dict(has_momentum=has_momentum),
)
def rmsprop(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    g = g + hp.weight_decay * p
    if hp.centered:
        surprise = g - state.grad_avg
        state.variance = hp.alpha * (state.variance + (1 - hp.alpha) * surprise * surprise)
        state.grad_avg += (1 - hp.alpha) * surprise
    else:
        state.square_avg = hp.alpha * state.square_avg + (1 - hp.alpha) * g * g
    u = g / (ops.sqrt(state.variance if hp.centered else state.square_avg) + hp.eps)
    if hp.has_momentum:
        state.momentum_buffer = hp.momentum * state.momentum_buffer + u
        u = state.momentum_buffer
    return p - hp.lr * u


def _add_square(variance: Tensor, mean: Tensor) -> Tensor:
    """torch's optimizers treat a complex number as two reals."""
    if mean.is_complex():
        return torch.view_as_complex(_add_square(torch.view_as_real(variance), torch.view_as_real(mean)))
    return variance + mean.square()


class RMSprop(Optimizer, rule=rmsprop, hints=torch_hints("foreach", "capturable")):
    """torch.optim.RMSprop with 1.02 bytes of state per parameter, and as much for each of its two options.

    With g the gradient plus weight_decay·p::

        v ← alpha·v + (1 − alpha)·g²
        b ← momentum·b + g / (√v + eps)
        p ← p − lr·b

    With `centered`, v is the running variance of g. The other options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> weight.grad = torch.tensor(3.0)
        >>> leanstep.RMSprop([weight], lr=1, alpha=0.75).step()
        >>> weight.item()
        -2.0

    Graves, "Generating Sequences With Recurrent Neural Networks", 2013, after a lecture by Hinton.
    """

    _bnb_format = bnb_formats.RMSPROP

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
        hints = dict(foreach=foreach, differentiable=differentiable, capturable=capturable)
        super().__init__(params, lr, maximize=maximize, **own, **hints, **common)

    @staticmethod
    def _to_torch(state: dict[str, Any]) -> dict[str, Any]:
        if "variance" in state and "square_avg" not in state:
            state["square_avg"] = _add_square(state.pop("variance"), state["grad_avg"])
        return state
