"""bitsandbytes' AdamW, which is its Adam with another default weight decay."""

from leanstep.bnb.optim.adam import Adam
from leanstep.bnb.optim.signatures import positional

__all__ = ["AdamW", "AdamW8bit", "AdamW32bit", "PagedAdamW", "PagedAdamW8bit", "PagedAdamW32bit"]


class AdamW(Adam):
    """`Adam` with a weight decay of 0.01."""

    __init__ = positional(Adam.__init__, weight_decay=1e-2)


class AdamW8Bit(AdamW, bits=8):
    """`AdamW` with 8-bit state, 2.03 bytes per parameter."""


class AdamW32bit(AdamW, bits=32):
    """`AdamW` with 32-bit state."""


class PagedAdamW(AdamW, paged=True):
    """`AdamW` with `is_paged=True`, which `Optimizer2State` describes."""


class PagedAdamW8Bit(PagedAdamW, bits=8):
    """`PagedAdamW` with 8-bit state."""


class PagedAdamW32bit(PagedAdamW, bits=32):
    """`PagedAdamW` with 32-bit state."""


# PEFT and axolotl import bitsandbytes when a class has one of these as its __name__.
AdamW8bit = AdamW8Bit
PagedAdamW8bit = PagedAdamW8Bit
