"""fairseq's Adam, with the arguments and numbers of funasr's FairseqAdam."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import AS_ORIGINAL, CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.adam import adam, bias_corrections, decay_and_average
from leanstep.rule import Hyperparams, State, Value, parsers

if TYPE_CHECKING:
    from typing_extensions import Unpack


@adam.extend
def fairseq_adam(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    p, m, root = decay_and_average(p, g, state, hp)
    first, second = bias_corrections(state, hp)
    return p - hp.lr / first * (m / (root / second + hp.eps / second))


FIXED = {"decoupled_weight_decay": True}
_ALIASES = {"adam_betas": "betas", "adam_eps": "eps"}


class FairseqAdam(Optimizer, rule=fairseq_adam, fixed=FIXED, aliases=_ALIASES):
    """fairseq's Adam. Its state is fp32 by default, 8 bytes per parameter, and 2.03 with `state_bits=8`.

    The moments are AdamW's, but eps is added before the bias correction::

        p ← p·(1 − lr·λ) − lr · √(1 − β₂ᵗ)/(1 − β₁ᵗ) · m / (√v + eps)

    Groups hold `adam_betas` and `adam_eps` as "betas" and "eps", and may be given either name. Weights are
    rounded to nearest by default. The other options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> weight.grad = torch.tensor(1e-8)
        >>> leanstep.FairseqAdam([weight], lr=1).step()
        >>> round(weight.item(), 4)  # torch's Adam moves by 0.5
        -0.0307
    """

    _bnb_format = bnb_formats.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        adam_betas: Sequence[float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(betas=adam_betas, eps=adam_eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, lr, **{**AS_ORIGINAL, **own, **common})
        self.optimizer_lr = self.defaults["lr"]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizer_lr": self.optimizer_lr}

    @property
    def supports_memory_efficient_fp16(self) -> bool:
        return True

    @property
    def supports_flat_params(self) -> bool:
        return True

    def set_lr(self, lr: float | Tensor) -> None:
        """Set the learning rate of every group, and `optimizer_lr`."""
        rate = parsers.rate("lr", lr)
        parsers.non_negative("lr", rate)
        self.optimizer_lr = rate
        for group in self.param_groups:
            group["lr"] = rate
