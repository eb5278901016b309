"""bitsandbytes' RMSprop."""

from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.arguments import warn_if_betas_replace
from leanstep.bnb.optim.optimizer import Optimizer1State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = ["RMSprop", "RMSprop8bit", "RMSprop32bit"]


class RMSprop(Optimizer1State, Variants):
    """`leanstep.RMSprop` with the arguments of bitsandbytes. Groups hold `alpha` and `momentum` as "betas".

    `Optimizer1State` describes the other arguments.
    """

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size)
        options.update(percentile_clipping=percentile_clipping, block_wise=block_wise, centered=centered)
        options.setdefault("betas", (alpha, momentum))
        super().__init__("rmsprop", params, lr, eps=eps, weight_decay=weight_decay, **options)
        warn_if_betas_replace(type(self), self.defaults["betas"], alpha=alpha, momentum=momentum)


class RMSprop8bit(RMSprop, bits=8, without="optim_bits"):
    """`RMSprop` with 8-bit state."""


class RMSprop32bit(RMSprop, bits=32, without="optim_bits"):
    """`RMSprop` with 32-bit state."""
