"""bitsandbytes' SGD."""

from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.arguments import warn_if_betas_replace
from leanstep.bnb.optim.optimizer import Optimizer1State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = ["SGD", "SGD8bit", "SGD32bit"]


class SGD(Optimizer1State, Variants):
    """`leanstep.SGD` with the arguments of bitsandbytes. Groups hold `momentum` and `dampening` as "betas".

    `Optimizer1State` describes the other arguments.
    """

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size)
        options.update(percentile_clipping=percentile_clipping, block_wise=block_wise, nesterov=nesterov)
        options = {"betas": (momentum, dampening), "eps": 0.0, **options}
        super().__init__("momentum", params, lr, weight_decay=weight_decay, **options)
        warn_if_betas_replace(type(self), self.defaults["betas"], momentum=momentum, dampening=dampening)


class SGD8bit(SGD, bits=8, without="optim_bits"):
    """`SGD` with 8-bit state."""


class SGD32bit(SGD, bits=32, without="optim_bits"):
    """`SGD` with 32-bit state."""
