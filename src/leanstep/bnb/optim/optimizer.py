"""The bases of bitsandbytes' optimizers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from leanstep._compat.torch_private import ParamsT, StateDict
from leanstep.bnb.optim import methods, trainer
from leanstep.bnb.optim.algorithms import (
    ALIASES,
    ONE_STATE,
    OVERRIDABLE,
    TWO_STATE,
    Algorithm,
    parse_override,
)
from leanstep.bnb.optim.arguments import warn_if_replaced, without_hints
from leanstep.bnb.optim.changes import ARGS, Changes, read_args
from leanstep.bnb.optim.manager import GlobalOptimManager
from leanstep.bnb.optim.overrides import Overrides
from leanstep.bnb.optim.signatures import positional
from leanstep.bnb.optim.unused import unused_options
from leanstep.checkpoint import load
from leanstep.checkpoint.form import read_form
from leanstep.engine import capture
from leanstep.engine.backward import BUCKET_BYTES, BackwardHandle
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import Options
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import parsers

__all__ = ["GlobalOptimManager", "Optimizer1State", "Optimizer2State"]


class _Args:
    """What `optimizer.args` holds if none were given."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)


class _Adapter(methods.Methods, Optimizer):
    """Runs the algorithm that `optimizer_name` picks."""

    _algorithms: ClassVar[Mapping[str, Algorithm]]
    _keeps_saved_width = True
    _bits: ClassVar[int | None] = None
    _paged: ClassVar[bool] = False
    mng = GlobalOptimManager.get_instance()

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
        """`storage` has the values of the options in ARGS."""
        self.optimizer_name = str(parsers.one_of(*self._algorithms)("optimizer_name", name))
        given = dict(zip(ARGS, storage, strict=True))
        bits = parsers.one_of(32, 8)("optim_bits", given["optim_bits"])
        if (self._bits, bits) == (32, 8):
            raise ValueError(f"{type(self).__name__} cannot have optim_bits=8. Use the class ending in 8bit.")
        if args is not None and not read_args(args):
            raise ValueError(
                f"args has none of the attributes {', '.join(ARGS)}. Give it some, or pass None."
            )
        chosen = self._spec.renamed({**given, "optim_bits": self._bits or bits, **read_args(args)})
        paged = parsers.flag("is_paged", is_paged) or self._paged
        ours = {"weight_rounding": "nearest", "offload": "host" if paged else None}
        self.args = args
        self._changes = Changes(args)
        self._start_records()
        super().__init__(
            params, **{**self._algorithm.extras, **rule, **chosen, **ours, **without_hints(options)}
        )
        self._warn_of_replaced(given, is_paged, options)
        if args is None:
            self.args = _Args({key: self.defaults[ALIASES.get(key, key)] for key in ARGS})
            self._changes = Changes(self.args)
        trainer.follow_embedding_rule()

    def _start_records(self) -> None:
        self._warned: set[str] = set()
        self._called: set[str] = set()
        """Which of the user's methods that run once have run."""
        self._overrides = Overrides()
        """As they were when the groups were last read."""
        self._loading_packed: set[int] = set()
        """During a load, the numbers of the groups that were saved packed."""

    def _warn_of_replaced(self, given: Options, is_paged: bool, options: Options) -> None:
        from_args = read_args(self.args)
        for name, value in given.items():
            own = ALIASES.get(name, name)
            rival = own if own in options else "args" if name in from_args else "the class's name"
            warn_if_replaced(type(self), name, value, rival, self.defaults[own])
            if own in options and name in from_args:
                warn_if_replaced(type(self), name, from_args[name], rival, self.defaults[own])
        warn_if_replaced(type(self), "is_paged", is_paged, "offload", self.defaults["offload"] == "host")

    def _warn(self, message: str) -> None:
        """Warn once, since a step finds the same cause each time."""
        if message not in self._warned:
            warnings.warn(f"{type(self).__name__} {message}", stacklevel=2)
            self._warned.add(message)

    @property
    def is_paged(self) -> bool:
        """Whether `offload` is "host". Setting it calls `set_offload`."""
        return bool(self.defaults["offload"] == "host")

    @is_paged.setter
    def is_paged(self, value: bool) -> None:
        paged = parsers.flag("is_paged", value)
        # Before construction the constructor's argument decides, as in bitsandbytes.
        if hasattr(self, "defaults") and paged != self.is_paged:
            self.set_offload("host" if paged else None)

    @property
    def _algorithm(self) -> Algorithm:
        return self._algorithms[self.optimizer_name]

    _spec = property(lambda self: self._algorithm.spec)
    _bnb_format = property(lambda self: self._algorithm.bnb_format)
    _to_torch = property(lambda self: self._algorithm.native._to_torch)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters. It may give the options in "betas" under their own names."""
        if self._changes.args_differ(self.args):  # or they would replace the new group's own options
            self._apply_changes()
        names = self._algorithm.bnb_format.betas
        if isinstance(param_group, dict) and any(name in param_group for name in names):
            pairs = zip(names, param_group.get("betas", self.defaults["betas"]), strict=False)
            param_group["betas"] = tuple(param_group.pop(name, value) for name, value in pairs)
        super().add_param_group(param_group)
        self._warn_of_unused(param_group)

    def __getstate__(self) -> dict[str, Any]:
        overrides = Overrides()
        own = [
            (param, {name: value for name, value in config.items() if name in OVERRIDABLE})
            for number, group in enumerate(self.param_groups)
            for config, params in overrides.split(group["params"], number)
            for param in params
            if config
        ]
        attributes = {name: getattr(self, name) for name in ("optimizer_name", "args", "_changes")}
        return {**super().__getstate__(), **attributes, "overrides": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, config in state.pop("overrides", ()):  # a copy has parameters of its own
            self.mng.override_config(param, key_value_dict=config)
        if "defaults" in state:  # a copy, and not a load
            state.setdefault("_changes", Changes(state["args"]))
            self._start_records()
        else:
            self._changes.forget_groups()
        super().__setstate__(state)

    def _apply_changes(self) -> None:
        self._changes.apply(self._algorithm, self.args, self.param_groups, self.defaults)

    def _warn_of_unused(self, group: Options) -> None:
        for name in unused_options(self.optimizer_name, group, self.defaults):
            self._warn(f"has no use for {name} in a parameter group or an override. Remove it.")

    def _groups(self) -> Groups:
        self._apply_changes()
        self._overrides = Overrides()
        return super()._groups()

    def _split_all(self) -> Groups:
        return Groups(part for number, x in enumerate(self.param_groups) for part in self._split(x, number))

    def _split(self, source: dict[str, Any], number: int) -> list[Group]:
        self._warn_of_unused(source)
        parts = []
        for given, params in self._overrides.split(source["params"], number):
            override = self._override(source, number, given) if given else {}
            config, values = self._spec.configure({**source, **override}, self.defaults)
            if not override.keys().isdisjoint(ALIASES.values()):
                config = config._replace(bits_overridden=True)
            parts.append(Group(source, number, params, config, values))
        return parts

    def _override(self, source: Options, number: int, config: Options) -> Options:
        """The keys of a group that `config` replaces, checked."""
        for name in config.keys() - OVERRIDABLE.keys():
            self._warn(f"cannot override {name} for a parameter. Remove it from the GlobalOptimManager.")
        if capture.is_capturing():
            capture.check_options(config, self._spec.parsers)
        parsed = parse_override({name: value for name, value in config.items() if name in OVERRIDABLE})
        self._warn_of_unused(parsed)
        if number in self._loading_packed:
            # Packed state is read at the width that it was saved with. The next step converts it.
            parsed = {name: value for name, value in parsed.items() if name not in ALIASES.values()}
        return self._algorithm.translate(source, parsed)

    def _prepare(self) -> bool:
        """Refuse or call the user's methods that come before a first step. Return whether any was called."""
        methods.refuse_overrides(self, self._warn)
        before = len(self._called)
        for name in ("check_overrides", "to_gpu"):
            if name not in self._called and (method := methods.override_of(self, name, 0, self._warn)):
                methods.call(name, method)
                self._called.add(name)
        return len(self._called) > before

    def _update(self, groups: Groups, bucket: tuple[int, Groups] | None = None) -> None:
        if self._prepare() and not bucket:
            groups = self._groups()
        if prefetch := methods.override_of(self, "prefetch_state", 1, self._warn):
            for group in bucket[1] if bucket else groups:
                for param in group.params:
                    if param.grad is not None:
                        methods.call("prefetch_state", prefetch, param)
        super()._update(groups, bucket)

    def step_in_backward(
        self, bucket_bytes: int = BUCKET_BYTES, *, max_tensor_norm: float | None = None
    ) -> BackwardHandle:
        """Step the parameters during backward from now on, as `leanstep.AdamW.step_in_backward` does."""
        self._prepare()
        return super().step_in_backward(bucket_bytes, max_tensor_norm=max_tensor_norm)

    def _read(self, saved: StateDict, states: dict[Tensor, Any]) -> list[dict[str, Any]]:
        self._apply_changes()
        self._overrides = Overrides()
        load.check_outline(saved, self.param_groups)
        forms = list(map(read_form, saved["param_groups"]))
        self._loading_packed.update(number for number, form in enumerate(forms) if form.kind == "packed")
        try:
            return super()._read(saved, states)
        finally:
            self._loading_packed.clear()

    def load_state_dict(self, state_dict: StateDict, move_to_device: bool = True) -> None:
        """Load a checkpoint of bitsandbytes, of leanstep or of torch.

        `move_to_device` is a harmless hint: state always goes where the step needs it.
        """
        super().load_state_dict(state_dict)


class Optimizer2State(_Adapter):
    """bitsandbytes' base class for the algorithms "adam", "lamb" and "ademamix".

    Args:
        optim_bits: 32 or 8. A class whose name has a width uses that, so 32 is harmless on an 8-bit class.
        args: An object whose attributes replace `optim_bits`, `min_8bit_size`, `percentile_clipping`,
            `block_wise`, `max_unorm` and `skip_zeros`, and the width in the class's name. It stays as
            `optimizer.args`, and a later change to an attribute goes to every group.
        min_8bit_size: Tensors with fewer elements keep 32-bit state.
        percentile_clipping: Below 100, clip each gradient to the norm of this rank among its last 100.
        block_wise: False stores bitsandbytes' code book with one scale per tensor, on the torch back end.
        max_unorm: Above 0, shorten each tensor's step as `LAMB` and `LARS` do.
        skip_zeros: Leave an element and its state alone where its gradient is zero.
        is_paged: Keep the state of GPU parameters in host memory, as `offload="host"` does. That has not
            run on a GPU, and is tested only with a simulated CUDA runtime. A `Paged` class always has it.
        alpha, t_alpha, t_beta3: For "ademamix".
        options: The keyword options of `leanstep.AdamW`, and `maximize`. `state_bits`,
            `min_quantized_numel` and `offload` beat all of the above. `weight_rounding` defaults to
            "nearest". `fused`, `foreach` and `capturable` are harmless hints, and `differentiable` must be
            False.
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
    algorithm has no use for `betas` or `eps`, their defaults are harmless and another value gives a warning.
    The other arguments are those of `Optimizer2State`.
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
