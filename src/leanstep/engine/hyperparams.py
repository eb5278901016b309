"""An optimizer's options: their defaults, their scope, and their way into parameter groups."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from leanstep import backends
from leanstep.checkpoint import CODE_KEY, FORM_KEY, FORMAT, FORMAT_KEY, WRAPPER_KEYS
from leanstep.codecs import choice
from leanstep.rule import parsers

Options = Mapping[str, Any]

TAGS = {FORMAT_KEY: FORMAT, FORM_KEY: "packed"}
"""Live groups hold these too: a flattened distributed checkpoint keeps only the keys that they have."""

DEFAULT_GROUP_DECAY = float("0.01")
"""The default of `parameter_groups`. Its identity tells an optimizer that nobody chose it."""

_four_bit_code = parsers.one_of(*choice.FOUR_BIT)


def four_bit_code(group: Options) -> str:
    """The code that a group takes at 4 bits."""
    return _four_bit_code(CODE_KEY, group.get(CODE_KEY, choice.DEFAULT_FOUR_BIT))


def tags(group: Options, state_bits: int) -> dict[str, Any]:
    """Only 4-bit groups name their code: a distributed checkpoint must hold every key of a live group."""
    return {**TAGS, CODE_KEY: four_bit_code(group)} if state_bits == 4 else TAGS


class CommonOptions(TypedDict, total=False):
    """The keyword options of every optimizer."""

    state_bits: int
    min_quantized_numel: int
    weight_rounding: str
    max_grad_norm: float | None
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
    "checkpoint_form": parsers.one_of("auto", "packed", "decoded"),
    "backend": parsers.one_of(*backends.NAMES),
    "offload": parsers.optional(parsers.one_of("host", "disk")),
    "offload_dir": parsers.optional(parsers.folder),
    "resident_bytes": parsers.count,
}
"""These options stay out of the groups, so that no checkpoint holds them."""


@dataclass(frozen=True)
class HyperparamSpec:
    """The options of one class, beyond the common ones."""

    parsers: Mapping[str, parsers.Parser]
    fixed: Options = field(default_factory=dict)
    """Group options that the class decides."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names that a group may use for an option."""

    def defaults(self, owner: str, arguments: Options, keywords: Options) -> dict[str, Any]:
        """Check a constructor's named `arguments` and other `keywords`."""
        known = {**GROUP_PARSERS, **MACHINE_PARSERS, **self.parsers}
        for name in keywords.keys() - (known.keys() - self.fixed.keys()):
            close = difflib.get_close_matches(name, [*arguments, *COMMON], 1, 0.5)
            hint = f"Did you mean {close[0]!r}?" if close and close != [name] else "Remove it."
            raise TypeError(f"{owner} has no option {name!r}. {hint}")
        given = {**COMMON, **arguments, **keywords}
        parsed = {name: known[name](name, value) for name, value in given.items() if name not in self.fixed}
        parsers.non_negative("lr", parsed["lr"])
        return parsed

    def parse(self, group: Options, defaults: Options) -> dict[str, Any]:
        """Each group option's clean value."""
        values = {**defaults, **group, **self.fixed}
        return {name: parse(name, values[name]) for name, parse in {**GROUP_PARSERS, **self.parsers}.items()}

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
        return {**group, **parsed, **tags(group, parsed["state_bits"])}

    def loaded_group(self, saved: Options, present: Options, defaults: Options) -> dict[str, Any]:
        """A checkpoint's group, with the options that it lacks taken from the `present` one."""
        kept = {
            name: value
            for name, value in saved.items()
            if name not in (*MACHINE_PARSERS, *self.aliases, WRAPPER_KEYS)
        }
        if str(kept.get(CODE_KEY)) not in choice.FOUR_BIT:  # decoded state loads whatever code it came from
            kept.pop(CODE_KEY, None)
        parsed = self.parse({**present, **kept}, defaults)
        parsers.finite("lr", parsed["lr"])
        return {**kept, **parsed, **tags({**present, **kept}, parsed["state_bits"])}


def max_norm(groups: Sequence[Options]) -> float | None:
    """The limit on the norm of all gradients."""
    norms = {GROUP_PARSERS["max_grad_norm"]("max_grad_norm", group.get("max_grad_norm")) for group in groups}
    if len(norms) > 1:
        raise ValueError(
            f"max_grad_norm limits the norm over all groups, but they have different values: {norms}. "
            "Pass it to the constructor, or set it alike in every group."
        )
    return norms.pop() if norms else None
