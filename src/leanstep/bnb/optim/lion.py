"""bitsandbytes' Lion."""

from collections.abc import Sequence
from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.optimizer import Optimizer1State
from leanstep.bnb.optim.signatures import positional

__all__ = ["Lion", "Lion8bit", "Lion32bit", "PagedLion", "PagedLion8bit", "PagedLion32bit"]


class Lion(Optimizer1State):
    """`leanstep.Lion` with the arguments of bitsandbytes.

    `Optimizer1State` describes the other arguments.
    """

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size)
        options.update(percentile_clipping=percentile_clipping, block_wise=block_wise, is_paged=is_paged)
        super().__init__("lion", params, lr, betas, weight_decay=weight_decay, **{"eps": 0.0, **options})


class Lion8bit(Lion):
    """`Lion` with 8-bit state."""

    _bits = 8
    __init__ = positional(Lion.__init__, without="optim_bits")


class Lion32bit(Lion):
    """`Lion` with 32-bit state."""

    _bits = 32
    __init__ = positional(Lion.__init__, without="optim_bits")


class PagedLion(Lion):
    """`Lion` with `is_paged=True`, which `Optimizer2State` describes."""

    _paged = True


class PagedLion8bit(Lion8bit):
    """`Lion8bit` with `is_paged=True`, which `Optimizer2State` describes."""

    _paged = True


class PagedLion32bit(Lion32bit):
    """`Lion32bit` with `is_paged=True`, which `Optimizer2State` describes."""

    _paged = True
