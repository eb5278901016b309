"""bitsandbytes' Adagrad."""

from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.optimizer import Optimizer1State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = ["Adagrad", "Adagrad8bit", "Adagrad32bit"]


class Adagrad(Optimizer1State, Variants):
    """`leanstep.Adagrad` with the arguments of bitsandbytes. `Optimizer1State` describes the other ones."""

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        options.update(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value)
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size)
        options.update(percentile_clipping=percentile_clipping, block_wise=block_wise)
        options.setdefault("betas", (0, 0))
        super().__init__("adagrad", params, lr, eps=eps, weight_decay=weight_decay, **options)


class Adagrad8bit(Adagrad, bits=8):
    """`Adagrad` with 8-bit state."""

    __init__ = positional(Adagrad.__init__, optim_bits=8)


class Adagrad32bit(Adagrad, bits=32):
    """`Adagrad` with 32-bit state."""
