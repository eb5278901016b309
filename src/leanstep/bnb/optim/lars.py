"""bitsandbytes' LARS, which is not the paper's."""

from typing import Any

from leanstep._compat.torch_private import ParamsT
from leanstep.bnb import rules
from leanstep.bnb.optim.arguments import warn_if_betas_replace, without_hints
from leanstep.bnb.optim.optimizer import Optimizer1State
from leanstep.bnb.optim.signatures import Variants, positional
from leanstep.engine.hyperparams import AS_ORIGINAL, Options
from leanstep.optimizers import sgd

__all__ = ["LARS", "LARS8bit", "LARS32bit", "PytorchLARS"]


class LARS(Optimizer1State, Variants):
    """`SGD` whose step is shortened to at most lr·max_unorm·‖p‖. For the paper's, use `leanstep.LARS`.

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
        max_unorm: float = 0.02,
        **options: Any,
    ) -> None:
        options.update(optim_bits=optim_bits, args=args, min_8bit_size=min_8bit_size)
        options.update(percentile_clipping=percentile_clipping, max_unorm=max_unorm, nesterov=nesterov)
        options = {"betas": (momentum, dampening), "eps": 0.0, **options}
        super().__init__("lars", params, lr, weight_decay=weight_decay, **options)
        warn_if_betas_replace(type(self), self.defaults["betas"], momentum=momentum, dampening=dampening)


class LARS8bit(LARS, bits=8, without="optim_bits"):
    """`LARS` with 8-bit state."""


class LARS32bit(LARS, bits=32, without="optim_bits"):
    """`LARS` with 32-bit state."""


class PytorchLARS(sgd.SGD, rule=rules.LARS, hints=sgd.HINTS):
    """`LARS32bit` with the groups and state of torch's SGD. As in bitsandbytes, it follows no overrides."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
        **options: Any,
    ) -> None:
        # The groups of torch's SGD hold foreach and fused, but not capturable.
        hints: Options = {name: options[name] for name in ("foreach", "fused") if name in options}
        options = {**AS_ORIGINAL, **without_hints(options), **hints, "max_unorm": max_unorm}
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **options)
