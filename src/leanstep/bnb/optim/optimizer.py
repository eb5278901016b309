"""The base of bitsandbytes' optimizers with two moments."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from leanstep.bnb.optim.manager import GlobalOptimManager, overrides
from leanstep.bnb.optim.settings import SETTINGS
from leanstep.optimizers import options as parsers
from leanstep.optimizers.adam import AdamFamily
from leanstep.optimizers.group import Group
from leanstep.optimizers.settings import Options

__all__ = ["GlobalOptimManager", "Optimizer2State"]


class _Args:
    """What `optimizer.args` holds if none were given."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)


class Optimizer2State(AdamFamily):
    """bitsandbytes' base class, for the algorithm "adam". Its formulas are those of `leanstep.AdamW`.

    Args:
        optim_bits: 32 or 8. A class whose name has a width uses that.
        args: An object whose attributes replace `optim_bits`, `min_8bit_size`, `percentile_clipping`,
            `block_wise`, `max_unorm` and `skip_zeros`, and the width in the class's name.
        min_8bit_size: Tensors with fewer elements keep 32-bit state.
        percentile_clipping: Below 100, clip each gradient to the norm of this rank among its last 100.
        block_wise: False stores bitsandbytes' code book with one scale per tensor, on the torch back end.
        max_unorm, alpha, t_alpha, t_beta3: For other algorithms. They must keep their defaults.
        skip_zeros: Leave an element and its state alone where its gradient is zero.
        is_paged: Keep the state of GPU parameters in host memory, as `offload="host"` does.
        options: The keyword options of `leanstep.AdamW`, and `amsgrad` and `maximize`. `state_bits` and
            `min_quantized_numel` beat all of the above. `weight_rounding` defaults to "nearest".
    """

    _settings = SETTINGS
    _keeps_saved_width = True
    _bits: ClassVar[int | None] = None
    _paged: ClassVar[bool] = False

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        alpha: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        **options: Any,
    ) -> None:
        self.optimizer_name = parsers.one_of("adam")("optimizer_name", optimizer_name)
        if alpha or t_alpha or t_beta3:
            raise ValueError("alpha, t_alpha and t_beta3 belong to AdEMAMix, not to Adam. Remove them.")
        bits = parsers.one_of(32, 8)("optim_bits", optim_bits)
        if (self._bits, bits) == (32, 8):
            raise ValueError(f"{type(self).__name__} cannot have optim_bits=8. Use the class ending in 8bit.")
        given = {
            "optim_bits": self._bits or bits,
            "min_8bit_size": min_8bit_size,
            "percentile_clipping": percentile_clipping,
            "block_wise": block_wise,
            "max_unorm": max_unorm,
            "skip_zeros": skip_zeros,
        }
        if args is not None and not any(hasattr(args, name) for name in given):
            raise ValueError(
                f"args has none of the attributes {', '.join(given)}. Give it some, or pass None."
            )
        self.args = _Args(given) if args is None else args
        self.is_paged = parsers.flag("is_paged", is_paged) or self._paged
        storage = SETTINGS.renamed({name: getattr(self.args, name, value) for name, value in given.items()})
        rule = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=False, maximize=False)
        ours = {"weight_rounding": "nearest", "offload": "host" if self.is_paged else None}
        super().__init__(params, {**rule, **storage, **ours}, options)

    def __getstate__(self) -> dict[str, Any]:
        known = overrides()
        own = [(p, known[id(p)]) for group in self.param_groups for p in group["params"] if id(p) in known]
        attributes = {name: getattr(self, name) for name in ("optimizer_name", "args", "is_paged")}
        return {**super().__getstate__(), **attributes, "overrides": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, config in state.pop("overrides", ()):  # a copy has parameters of its own
            GlobalOptimManager.get_instance().override_config(param, key_value_dict=config)
        super().__setstate__(state)

    def _split(self, source: Options, number: int) -> list[Group]:
        known = overrides()
        if known.keys().isdisjoint(map(id, source["params"])):
            return super()._split(source, number)
        parts: dict[tuple[Any, ...], list[Tensor]] = {}
        for param in source["params"]:
            parts.setdefault(tuple(known.get(id(param), {}).items()), []).append(param)
        return [self._group(source, number, params, dict(override)) for override, params in parts.items()]

    def load_state_dict(self, state_dict: StateDict, move_to_device: bool = True) -> None:
        """Load a checkpoint of bitsandbytes, of leanstep or of torch.

        `move_to_device` is a harmless hint: state always goes where the step needs it.
        """
        super().load_state_dict(state_dict)
