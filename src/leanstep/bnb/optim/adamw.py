"""bitsandbytes' AdamW, which is its Adam with another default."""

from leanstep.bnb.optim.adam import Adam
from leanstep.bnb.optim.signatures import positional

__all__ = ["AdamW", "AdamW8bit", "AdamW32bit", "PagedAdamW", "PagedAdamW8bit", "PagedAdamW32bit"]


class AdamW(Adam):
    """`Adam` with a weight decay of 0.01."""

    __init__ = positional(Adam.__init__, weight_decay=1e-2)


class AdamW8Bit(AdamW):
    """`AdamW` with 8-bit state, 2.03 bytes per parameter."""

    _bits = 8


class AdamW32bit(AdamW):
    """`AdamW` with 32-bit state."""

    _bits = 32


class PagedAdamW(AdamW):
    """`AdamW` with `is_paged=True`, which `Optimizer2State` describes."""

    _paged = True


class PagedAdamW8Bit(PagedAdamW):
    """`PagedAdamW` with 8-bit state."""

    _bits = 8


class PagedAdamW32bit(PagedAdamW):
    """`PagedAdamW` with 32-bit state."""

    _bits = 32


# PEFT and axolotl import bitsandbytes when a class has one of these as its __name__.
AdamW8bit, PagedAdamW8bit = AdamW8Bit, PagedAdamW8Bit
