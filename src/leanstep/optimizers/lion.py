"""Lion, with its paper's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers import cautious
from leanstep.rule import Fraction, Hyperparams, NonNegative, State, Value, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import SensitiveMomentum

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=dict(exp_avg=SensitiveMomentum()),
    hyperparams=dict(betas=Fraction(length=2), weight_decay=NonNegative(), **cautious.OPTIONS),
)
def lion(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    beta1, beta2 = hp.betas
    direction = ops.sign(beta1 * state.exp_avg + (1 - beta1) * g)
    state.exp_avg = ops.ema(state.exp_avg, g, beta2)
    if hp.cautious:
        direction = cautious.masked(direction, direction, g)
    return cautious.decayed(p, direction, hp, hp.cautious_decay) - hp.lr * direction


class Lion(Optimizer, rule=lion, if_on=cautious.OPTIONS):
    """Steps of one size, lr, in the direction of a momentum: 1.02 bytes of state per parameter.

    With gradient g and weight decay λ::

        p ← p·(1 − lr·λ) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    Args:
        lr: The paper advises 3 to 10 times less than for AdamW, with that much more `weight_decay`.
        cautious: As for `AdamW`, with the update's sign in place of m's.
        cautious_decay, maximize, common: As for `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(3))
        >>> weight.grad = torch.tensor([-7.0, 0.0, 1e-9])
        >>> leanstep.Lion([weight], lr=0.5).step()
        >>> weight.tolist()
        [0.5, 0.0, -0.5]

    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    """

    _bnb_format = bnb_formats.LION
    _dialect = cautious.TimmDialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        cautious: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(betas=betas, weight_decay=weight_decay, cautious=cautious, cautious_decay=cautious_decay)
        super().__init__(params, lr, maximize=maximize, **own, **common)
