"""bitsandbytes' Adam. Unlike torch's, it decouples weight decay."""

from collections.abc import Sequence
from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.analysis.adam import AnalysisAdam
from leanstep.bnb.optim.optimizer import Optimizer2State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = ["Adam", "Adam8bit", "Adam32bit", "AnalysisAdam", "PagedAdam", "PagedAdam8bit", "PagedAdam32bit"]


class Adam(Optimizer2State, Variants):
    """`leanstep.AdamW` with the arguments and defaults of bitsandbytes' Adam, from 0.41 to 0.50.

    `Optimizer2State` describes the arguments.
    """

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size, is_paged=is_paged)
        options.update(percentile_clipping=percentile_clipping, block_wise=block_wise, amsgrad=amsgrad)
        super().__init__("adam", params, lr, betas, eps, weight_decay, **options)


class Adam8Bit(Adam, bits=8):
    """`Adam` with 8-bit state, 2.03 bytes per parameter."""


class Adam32bit(Adam, bits=32):
    """`Adam` with 32-bit state."""


class PagedAdam(Adam, paged=True):
    """`Adam` with `is_paged=True`, which `Optimizer2State` describes."""


class PagedAdam8Bit(PagedAdam, bits=8):
    """`PagedAdam` with 8-bit state."""


class PagedAdam32bit(PagedAdam, bits=32):
    """`PagedAdam` with 32-bit state."""


# PEFT and axolotl import bitsandbytes when a class has one of these as its __name__.
Adam8bit = Adam8Bit
PagedAdam8bit = PagedAdam8Bit
