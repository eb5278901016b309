"""An optimizer's options: their defaults, their scope, and their way into parameter groups."""

import contextlib
import difflib
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor

from leanstep import backends
from leanstep.checkpoint import CODE_KEY, FORM_KEY, FORMAT, FORMAT_KEY, WRAPPER_KEYS
from leanstep.codecs import registry
from leanstep.rule import parsers, wrappers
from leanstep.rule.define import Rule
from leanstep.state.config import GroupConfig

Options = Mapping[str, Any]

TAGS = {FORMAT_KEY: FORMAT, FORM_KEY: "packed"}
"""Live groups hold these too: a flattened distributed checkpoint keeps only the keys that they have."""

DEFAULT_GROUP_DECAY = float("0.01")
"""The default of `parameter_groups`. Its identity tells an optimizer that nobody chose it."""

_four_bit_code = parsers.one_of(*registry.FOUR_BIT)


def four_bit_code(group: Options) -> str:
    """The code that a group takes at 4 bits."""
    return _four_bit_code(CODE_KEY, group.get(CODE_KEY, registry.DEFAULT_FOUR_BIT))


def tags(group: Options, state_bits: int) -> dict[str, Any]:
    """Only 4-bit groups name their code: a distributed checkpoint must hold every key of a live group."""
    return {**TAGS, CODE_KEY: four_bit_code(group)} if state_bits == 4 else TAGS


class CommonOptions(TypedDict, total=False):
    """The keyword options of every optimizer."""

    state_bits: int
    min_quantized_numel: int
    weight_rounding: str
    max_grad_norm: float | None
    grad_bits: int | None
    checkpoint_form: str
    backend: str
    offload: str | None
    offload_dir: str | os.PathLike[str] | None
    resident_bytes: int


COMMON: CommonOptions = {
    "state_bits": 8,
    "min_quantized_numel": 4096,
    "weight_rounding": "stochastic",
    "max_grad_norm": None,
    "grad_bits": None,
    "checkpoint_form": "auto",
    "backend": "auto",
    "offload": None,
    "offload_dir": None,
    "resident_bytes": 0,
}
AS_ORIGINAL: CommonOptions = {"state_bits": 32, "weight_rounding": "nearest"}
"""The defaults of a class that must give another library's numbers."""

GROUP_PARSERS: dict[str, parsers.Parser] = {
    "lr": parsers.rate,
    "state_bits": parsers.wide_bits,
    "min_quantized_numel": parsers.count,
    "weight_rounding": parsers.one_of("stochastic", "nearest", "compensated"),
    "max_grad_norm": parsers.optional(parsers.positive),
}
MACHINE_PARSERS: dict[str, parsers.Parser] = {
    "grad_bits": parsers.optional(parsers.one_of(8)),
    "checkpoint_form": parsers.one_of("auto", "packed", "decoded"),
    "backend": parsers.one_of(*backends.NAMES),
    "offload": parsers.optional(parsers.one_of("host", "disk")),
    "offload_dir": parsers.optional(parsers.folder),
    "resident_bytes": parsers.count,
}
"""These options stay out of the groups, so that no checkpoint holds them."""


def with_common_options(rule: Rule) -> Rule:
    return wrappers.with_max_grad_norm(wrappers.with_maximize(rule))


def parsers_of(rule: Rule) -> dict[str, parsers.Parser]:
    """The group options of an optimizer with this rule."""
    own = {name: kind.parser() for name, kind in rule.hyperparams.items()}
    bits = {"state_bits": parsers.any_bits} if rule.min_bits == 4 else {}
    return {**own, **GROUP_PARSERS, **bits}


@dataclass(frozen=True)
class HyperparamSpec:
    """The rule of one class, and the options in its groups."""

    rule: Rule
    parsers: Mapping[str, parsers.Parser]
    fixed: Options = field(default_factory=dict)
    """Group options that the class decides."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names that a group may use for an option."""
    translate: Callable[[Options], Options] = dict
    """From a group's parsed options to the names that the rule has for them."""
    if_on: Collection[str] = ()
    """Flags that groups hold only while on. With a new key, no older distributed checkpoint loads."""
    _configured: dict[Any, tuple[GroupConfig, tuple[float, ...]]] = field(default_factory=dict, init=False)

    def defaults(self, owner: str, given: Options) -> dict[str, Any]:
        """Check a constructor's arguments."""
        known = {name: x for name, x in {**self.parsers, **MACHINE_PARSERS}.items() if name not in self.fixed}
        for name in given.keys() - known.keys():
            close = difflib.get_close_matches(name, known, 1, 0.5)
            hint = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise TypeError(f"{owner} has no option {name!r}. {hint}")
        values = {name: kind.default for name, kind in self.rule.hyperparams.items()} | COMMON | dict(given)
        if missing := [name for name in known if values.get(name) is ...]:
            raise TypeError(f"{owner} has no default for {missing[0]}. Pass it.")
        parsed = {name: parse(name, values.get(name)) for name, parse in known.items()}
        parsers.non_negative("lr", parsed["lr"])
        return self._without_off(parsed, {})

    def _without_off(self, options: Options, defaults: Options) -> dict[str, Any]:
        return {name: x for name, x in options.items() if name not in self.if_on or x or defaults.get(name)}

    def parse(self, group: Options, defaults: Options) -> dict[str, Any]:
        """Each group option's clean value."""
        values = {**dict.fromkeys(self.if_on, False), **defaults, **group, **self.fixed}
        parsed = {name: parse(name, values[name]) for name, parse in self.parsers.items()}
        return self._without_off(parsed, {**defaults, **group})

    @functools.cached_property
    def _all_but_lr(self) -> Callable[[Options], tuple[Any, ...]]:
        return operator.itemgetter(*(name for name in self.parsers if name not in ("lr", *self.if_on)))

    def key(self, group: Options, defaults: Options) -> tuple[Any, ...]:
        """All that `configure` reads, but for the lr. It raises KeyError if an option is missing."""
        flags = map(group.get, self.if_on, map(defaults.get, self.if_on))
        return self._all_but_lr(group), group.get(CODE_KEY), defaults["backend"], *flags

    def configure(self, group: Options, defaults: Options) -> tuple[GroupConfig, list[float | Tensor]]:
        """A group's config and hyperparameters. Values that were seen before are not parsed again."""
        try:
            config, numbers = self._configured[self.key(group, defaults)]
            lr = group["lr"]
        except (KeyError, TypeError):  # a list is no key
            return self._configure(group, defaults)
        return config, [lr if type(lr) is float and math.isfinite(lr) else parsers.rate("lr", lr), *numbers]

    def _configure(self, group: Options, defaults: Options) -> tuple[GroupConfig, list[float | Tensor]]:
        options = self.translate(self.parse(group, defaults))
        flags, numbers = self.rule.bind(options)
        config = GroupConfig(
            self.rule,
            flags,
            state_bits=options["state_bits"],
            min_quantized_numel=options["min_quantized_numel"],
            weight_rounding=options["weight_rounding"],
            block_wise=options.get("block_wise", True),
            four_bit=four_bit_code(group),
            bits_overridden=False,
            tiny_eps=isinstance(eps := options.get("eps"), float) and eps < self.rule.tiny_eps,
            backend=defaults["backend"],
        )
        if len(self._configured) > 4096:  # a scheduler may change the betas at every step
            self._configured.clear()
        with contextlib.suppress(KeyError):
            if is_immutable(key := self.key(group, defaults)):
                self._configured[key] = config, numbers
        return config, [options["lr"], *numbers]

    def renamed(self, group: Options) -> dict[str, Any]:
        """`group` with each option under its own name."""
        for alias, name in self.aliases.items():
            if alias in group and name in group:
                raise ValueError(f"{alias} and {name} are the same option. Give only one of them.")
        return {self.aliases.get(name, name): value for name, value in group.items()}

    def new_group(self, group: Options, defaults: Options, others: Sequence[Options]) -> dict[str, Any]:
        """A user's group, checked and filled in."""
        inherited = {"max_grad_norm": max_norm(others)} if others else {}
        group = {**inherited, **self.renamed(group)}
        parsed = self.parse(group, defaults)
        parsers.non_negative("lr", parsed["lr"])
        max_norm([*others, parsed])
        whole = {**{name: defaults[name] for name in MACHINE_PARSERS}, **self.fixed}
        for name in whole.keys() & group.keys():
            if {**MACHINE_PARSERS, **self.parsers}[name](name, group[name]) != whole[name]:
                raise ValueError(
                    f"{name} is {whole[name]!r} for the whole optimizer, and cannot be {group[name]!r} in "
                    "one group. Remove it from the group."
                )
        self.configure({**group, **parsed}, defaults)
        first = others[0] if others else {}
        shared = {  # state of the whole optimizer lives in the groups, where distributed checkpoints keep it
            name: first.get(name, torch.tensor(kind.init(parsed), dtype=torch.float64, device="cpu"))
            for name, kind in self.rule.optimizer_state.items()
        }
        return self._without_off({**group, **parsed, **shared, **tags(group, parsed["state_bits"])}, defaults)

    def loaded_group(self, saved: Options, present: Options, defaults: Options) -> dict[str, Any]:
        """A checkpoint's group, with the options that it lacks taken from the `present` one."""
        dropped = *MACHINE_PARSERS, *self.aliases, WRAPPER_KEYS
        kept = {name: value for name, value in saved.items() if name not in dropped}
        if str(kept.get(CODE_KEY)) not in registry.FOUR_BIT:  # decoded state loads whatever code it came from
            kept.pop(CODE_KEY, None)
        parsed = self.parse({**present, **kept}, defaults)
        parsers.finite("lr", parsed["lr"])
        for name, kind in self.rule.optimizer_state.items():
            number = (parsers.finite if kind.signed else parsers.non_negative)(name, saved.get(name))
            kept[name] = torch.tensor(number, dtype=torch.float64, device="cpu")
        return self._without_off(
            {**kept, **parsed, **tags({**present, **kept}, parsed["state_bits"])}, defaults
        )


def is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return isinstance(value, int | float | str | None)


def max_norm(groups: Sequence[Options]) -> float | None:
    """The limit on the norm of all gradients."""
    given = list(map(dict.get, groups, itertools.repeat("max_grad_norm")))  # type: ignore[arg-type]
    if given == [None] * len(given):
        return None
    distinct = dict(zip(map(id, given), given, strict=True)).values()
    norms = {GROUP_PARSERS["max_grad_norm"]("max_grad_norm", value) for value in distinct}
    if len(norms) > 1:
        raise ValueError(
            f"max_grad_norm limits the norm over all groups, but they have different values: {norms}. "
            "Pass it to the constructor, or set it alike in every group."
        )
    return norms.pop() if norms else None
