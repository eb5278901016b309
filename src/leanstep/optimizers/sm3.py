"""SM3, with the arguments and numbers of torch-optimizer's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT, StateDict
from leanstep.codecs.base import TINY
from leanstep.engine.hyperparams import AS_ORIGINAL, CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.sgd import has_momentum
from leanstep.rule import AxisMaxima, Fraction, Hyperparams, Momentum, NonNegative, State, Value, ops
from leanstep.rule.define import built_in_rule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=dict(momentum_buffer=Momentum(), accumulator=AxisMaxima()),
    hyperparams=dict(momentum=Fraction(), beta=Fraction(), eps=NonNegative(), weight_decay=NonNegative()),
    flags=dict(has_momentum=has_momentum),
    sparse=True,
    tiny_eps=TINY,  # its eps stands under the root
)
def sm3(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    state.accumulator = ops.where(hp.beta > 0, hp.beta, 1) * state.accumulator + (1 - hp.beta) * g * g
    u = ops.where(g == 0, g, g / ops.sqrt(state.accumulator + hp.eps))  # 0 / 0 otherwise, at eps = 0
    if hp.has_momentum and not hp.is_sparse:
        state.momentum_buffer = ops.ema(state.momentum_buffer, u, hp.momentum)
        u = state.momentum_buffer
    return p * (1 - hp.lr * hp.weight_decay) - hp.lr * u


class SM3(Optimizer, rule=sm3, omit=["maximize"]):
    """Adaptive steps from one fp32 accumulator for each row, column and further axis: almost no state.

    With γ = beta, or 1 if beta is 0, and an element's accumulators aᵢ::

        ν ← γ·min(aᵢ) + (1 − beta)·g²
        aᵢ ← max(aᵢ, ν)
        b ← momentum·b + (1 − momentum)·g / √(ν + eps)
        p ← p·(1 − lr·weight_decay) − lr·b

    A tensor whose first gradient is sparse keeps only the accumulator of its rows, and no momentum. A sparse
    step then touches only the stored entries, with its weight decay too.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate. It needs a warm-up: the first step moves every weight by all of it.
        momentum: Above 0 it costs 4 bytes per parameter, or 1.02 with `state_bits=8`.
        beta: 0 sums the squared gradients, as Adagrad does. Above 0 it averages them.
        eps: Added under the root.
        weight_decay: Decoupled, as in AdamW.
        common: As for `AdamW`, but `state_bits` defaults to 32 and `weight_rounding` to "nearest".

    Example:
        >>> import torch, leanstep
        >>> layer = torch.nn.Linear(1024, 1024, bias=False)
        >>> optimizer = leanstep.SM3(layer.parameters())
        >>> layer(torch.ones(1024)).sum().backward()
        >>> optimizer.step()
        >>> round(optimizer.memory()["total"] / layer.weight.numel(), 3)
        0.008

    Anil, Gupta, Koren and Singer, "Memory-Efficient Adaptive Optimization", 2019.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 0.0,
        beta: float = 0.0,
        eps: float = 1e-30,
        *,
        weight_decay: float = 0.0,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(momentum=momentum, beta=beta, eps=eps, weight_decay=weight_decay)
        super().__init__(params, lr, **own, **{**AS_ORIGINAL, **common})

    def export_state_dict(self, format: str) -> StateDict:
        """With "torch", a checkpoint for the SM3 of torch-optimizer, with its state on the CPU."""
        exported = super().export_state_dict(format)
        for key in (key for group in exported["param_groups"] for key in group["params"]):
            if "step" in exported["state"].get(key, ()):
                exported["state"][key].setdefault("momentum_buffer", 0.0)
        return exported
