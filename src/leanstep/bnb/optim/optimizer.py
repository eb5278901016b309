"""The bases of bitsandbytes' optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from leanstep.bnb.optim.algorithms import ONE_STATE, TWO_STATE, Algorithm
from leanstep.bnb.optim.manager import GlobalOptimManager, overrides
from leanstep.bnb.optim.signatures import positional
from leanstep.optimizers import options as parsers
from leanstep.optimizers.base import FusedOptimizer
from leanstep.optimizers.group import Group
from leanstep.optimizers.settings import Options
from leanstep.rules import Rule

__all__ = ["GlobalOptimManager", "Optimizer1State", "Optimizer2State"]

_ARGS = "optim_bits", "min_8bit_size", "percentile_clipping", "block_wise", "max_unorm", "skip_zeros"


class _Args:
    """What `optimizer.args` holds if none were given."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)


class _Adapter(FusedOptimizer):
    """Runs the algorithm that `optimizer_name` picks."""

    _algorithms: ClassVar[Mapping[str, Algorithm]]
    _keeps_saved_width = True
    _bits: ClassVar[int | None] = None
    _paged: ClassVar[bool] = False

    def __init__(
        self,
        name: str,
        params: ParamsT,
        rule: Options,
        storage: Sequence[Any],
        args: Any,
        is_paged: bool,
        options: Options,
    ) -> None:
        """`storage` has the values of the options in _ARGS."""
        self.optimizer_name = str(parsers.one_of(*self._algorithms)("optimizer_name", name))
        given = dict(zip(_ARGS, storage, strict=True))
        bits = parsers.one_of(32, 8)("optim_bits", given["optim_bits"])
        if (self._bits, bits) == (32, 8):
            raise ValueError(f"{type(self).__name__} cannot have optim_bits=8. Use the class ending in 8bit.")
        given["optim_bits"] = self._bits or bits
        if args is not None and not any(hasattr(args, key) for key in _ARGS):
            raise ValueError(
                f"args has none of the attributes {', '.join(_ARGS)}. Give it some, or pass None."
            )
        self.args = _Args(given) if args is None else args
        self.is_paged = parsers.flag("is_paged", is_paged) or self._paged
        chosen = self._settings.renamed({key: getattr(self.args, key, x) for key, x in given.items()})
        ours = {"maximize": False, "weight_rounding": "nearest", "offload": "host" if self.is_paged else None}
        super().__init__(params, {**self._algorithm.extras, **rule, **chosen, **ours}, options)

    @property
    def _algorithm(self) -> Algorithm:
        return self._algorithms[self.optimizer_name]

    _rule = property(lambda self: self._algorithm.native._rule)
    _settings = property(lambda self: self._algorithm.settings)
    _dialect = property(lambda self: self._algorithm.dialect)
    _from_torch = property(lambda self: self._algorithm.native._from_torch)
    _to_torch = property(lambda self: self._algorithm.native._to_torch)

    def _arguments(self, group: Options) -> tuple[tuple[float | Tensor, ...], Any]:
        return self._algorithm.arguments(group)

    def _rule_of(self, group: Options) -> Rule:
        return self._algorithm.rule(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters. It may give the options in "betas" under their own names."""
        names = self._algorithm.dialect.betas
        if isinstance(param_group, dict) and any(name in param_group for name in names):
            pairs = zip(names, param_group.get("betas", self.defaults["betas"]), strict=False)
            param_group["betas"] = tuple(param_group.pop(name, value) for name, value in pairs)
        super().add_param_group(param_group)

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


class Optimizer2State(_Adapter):
    """bitsandbytes' base class for the algorithms "adam", "lamb" and "ademamix".

    Args:
        optim_bits: 32 or 8. A class whose name has a width uses that.
        args: An object whose attributes replace `optim_bits`, `min_8bit_size`, `percentile_clipping`,
            `block_wise`, `max_unorm` and `skip_zeros`, and the width in the class's name.
        min_8bit_size: Tensors with fewer elements keep 32-bit state.
        percentile_clipping: Below 100, clip each gradient to the norm of this rank among its last 100.
        block_wise: False stores bitsandbytes' code book with one scale per tensor, on the torch back end.
        max_unorm: Above 0, shorten each tensor's step as `LAMB` and `LARS` do.
        skip_zeros: Leave an element and its state alone where its gradient is zero.
        is_paged: Keep the state of GPU parameters in host memory, as `offload="host"` does.
        alpha, t_alpha, t_beta3: For "ademamix".
        options: The keyword options of `leanstep.AdamW`, and `maximize`. `state_bits` and
            `min_quantized_numel` beat all of the above. `weight_rounding` defaults to "nearest".
    """

    _algorithms = TWO_STATE

    @positional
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
        rule: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        if parsers.one_of(*TWO_STATE)("optimizer_name", optimizer_name) == "ademamix":
            rule.update(alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3)
        elif alpha or t_alpha or t_beta3:
            raise ValueError("alpha, t_alpha and t_beta3 belong to AdEMAMix. Remove them.")
        storage = optim_bits, min_8bit_size, percentile_clipping, block_wise, max_unorm, skip_zeros
        super().__init__(optimizer_name, params, rule, storage, args, is_paged, options)


class Optimizer1State(_Adapter):
    """bitsandbytes' base class for the algorithms "momentum", "lars", "lion", "rmsprop" and "adagrad".

    `betas` holds momentum and dampening for the first two, and alpha and momentum for "rmsprop". Where an
    algorithm has no use for `betas` or `eps`, they are harmless. The other arguments are those of
    `Optimizer2State`.
    """

    _algorithms = ONE_STATE

    @positional
    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.0),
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
        **options: Any,
    ) -> None:
        rule = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        storage = optim_bits, min_8bit_size, percentile_clipping, block_wise, max_unorm, skip_zeros
        super().__init__(optimizer_name, params, rule, storage, args, is_paged, options)
