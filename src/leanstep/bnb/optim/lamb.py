"""bitsandbytes' LAMB, which is not the paper's."""

from collections.abc import Sequence
from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb.optim.arguments import warn_if_replaced
from leanstep.bnb.optim.optimizer import Optimizer2State
from leanstep.bnb.optim.signatures import Variants, positional

__all__ = ["LAMB", "LAMB8bit", "LAMB32bit"]


class LAMB(Optimizer2State, Variants):
    """`AdamW` whose step is multiplied by min(1, max_unorm·‖p‖/‖u‖). For the paper's, use `leanstep.LAMB`.

    u is m / √v, as in bitsandbytes' CPU kernel. With `corrected_norm=True`, u has both bias corrections,
    as in bitsandbytes' CUDA kernel. `adam_w_mode=False` adds the weight decay to the gradient. `block_wise`
    has no effect: the state always has a scale for each block.

    `Optimizer2State` describes the other arguments.
    """

    @positional
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = False,
        max_unorm: float = 1.0,
        **options: Any,
    ) -> None:
        options = {"decoupled_weight_decay": adam_w_mode, **options, "bias_correction": bias_correction}
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size)
        options.update(percentile_clipping=percentile_clipping, max_unorm=max_unorm, amsgrad=amsgrad)
        super().__init__("lamb", params, lr, betas, eps, weight_decay, **options)
        decoupled = self.defaults["decoupled_weight_decay"]
        warn_if_replaced(type(self), "adam_w_mode", adam_w_mode, "decoupled_weight_decay", decoupled)


class LAMB8bit(LAMB, bits=8, without="optim_bits"):
    """`LAMB` with 8-bit state."""


class LAMB32bit(LAMB, bits=32, without="optim_bits"):
    """`LAMB` with 32-bit state."""
