"""bitsandbytes' AdEMAMix."""

from collections.abc import Sequence
from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.optimizer import Optimizer2State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = [
    "AdEMAMix",
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
]


class AdEMAMix(Optimizer2State, Variants):
    """`leanstep.AdEMAMix` with the arguments of bitsandbytes. The slow momentum has at least 16 bits.

    `Optimizer2State` describes the other arguments.
    """

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        options.update(optim_bits=optim_bits, min_8bit_size=min_8bit_size, is_paged=is_paged)
        options.update(alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3)
        super().__init__("ademamix", params, lr, betas, eps, weight_decay, **options)


class AdEMAMix8bit(AdEMAMix, bits=8, without="optim_bits"):
    """`AdEMAMix` with 8-bit state."""


class AdEMAMix32bit(AdEMAMix, bits=32, without="optim_bits"):
    """`AdEMAMix` with 32-bit state."""


class PagedAdEMAMix(AdEMAMix, paged=True):
    """`AdEMAMix` with `is_paged=True`, which `Optimizer2State` describes."""


class PagedAdEMAMix8bit(AdEMAMix8bit, paged=True):
    """`AdEMAMix8bit` with `is_paged=True`, which `Optimizer2State` describes."""


class PagedAdEMAMix32bit(AdEMAMix32bit, paged=True):
    """`AdEMAMix32bit` with `is_paged=True`, which `Optimizer2State` describes."""
