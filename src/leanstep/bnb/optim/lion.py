"""bitsandbytes' Lion."""

from collections.abc import Sequence
from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.optimizer import Optimizer1State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = ["Lion", "Lion8bit", "Lion32bit", "PagedLion", "PagedLion8bit", "PagedLion32bit"]


class Lion(Optimizer1State, Variants):
    """`leanstep.Lion` with the arguments of bitsandbytes. `Optimizer1State` describes the other ones."""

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


class Lion8bit(Lion, bits=8, without="optim_bits"):
    """`Lion` with 8-bit state."""


class Lion32bit(Lion, bits=32, without="optim_bits"):
    """`Lion` with 32-bit state."""


class PagedLion(Lion, paged=True):
    """`Lion` with `is_paged=True`, which `Optimizer2State` describes."""


class PagedLion8bit(Lion8bit, paged=True):
    """`Lion8bit` with `is_paged=True`, which `Optimizer2State` describes."""


class PagedLion32bit(Lion32bit, paged=True):
    """`Lion32bit` with `is_paged=True`, which `Optimizer2State` describes."""
