"""bitsandbytes' AdamW, which is its Adam with another default."""

from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from leanstep.bnb.optim.adam import Adam

__all__ = ["AdamW", "AdamW8bit", "AdamW32bit", "PagedAdamW", "PagedAdamW8bit", "PagedAdamW32bit"]


class AdamW(Adam):
    """`Adam` with a weight decay of 0.01."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        rule, storage = (
            (lr, betas, eps, weight_decay, amsgrad),
            (optim_bits, args, min_8bit_size, percentile_clipping),
        )
        super().__init__(params, *rule, *storage, block_wise, is_paged, **options)


class AdamW8Bit(AdamW):
    """`AdamW` with 8-bit state, 2.03 bytes per parameter."""

    _bits = 8


class AdamW32bit(AdamW):
    """`AdamW` with 32-bit state."""

    _bits = 32


class PagedAdamW(AdamW):
    """`AdamW` whose state lives in host memory."""

    _paged = True


class PagedAdamW8Bit(PagedAdamW):
    """`PagedAdamW` with 8-bit state."""

    _bits = 8


class PagedAdamW32bit(PagedAdamW):
    """`PagedAdamW` with 32-bit state."""

    _bits = 32


# PEFT and axolotl import bitsandbytes when a class has one of these as its __name__.
AdamW8bit, PagedAdamW8bit = AdamW8Bit, PagedAdamW8Bit
