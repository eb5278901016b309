"""bitsandbytes' algorithms and options, in leanstep's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from leanstep.bnb import rules
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.engine.hyperparams import (
    GROUP_PARSERS,
    HyperparamSpec,
    Options,
    parsers_of,
    with_common_options,
)
from leanstep.optimizers import adagrad, adam, ademamix, lion, rmsprop, sgd
from leanstep.rule import parsers
from leanstep.rule.define import Rule


def _percentile(name: str, value: Any) -> int:
    if (number := parsers.count(name, value)) > rules.NORM_HISTORY:
        raise ValueError(f"{name} must be from 0 to 100, where 100 turns it off, not {value!r}.")
    return number


_PARSERS = {
    "weight_decay": parsers.non_negative,
    "maximize": parsers.flag,
    "betas": parsers.several(2, parsers.fraction),
    "eps": parsers.non_negative,
    "percentile_clipping": _percentile,
    "block_wise": parsers.flag,
    "skip_zeros": parsers.flag,
    "max_unorm": parsers.non_negative,
}
ALIASES = {"optim_bits": "state_bits", "min_8bit_size": "min_quantized_numel"}
_OWN_NAMES = {**ALIASES, "adam_w_mode": "decoupled_weight_decay"}


class Algorithm(NamedTuple):
    native: Any
    """The leanstep class with the same formulas."""
    spec: HyperparamSpec
    extras: Options
    """The defaults of the options that bitsandbytes' base classes do not take."""

    @property
    def bnb_format(self) -> BnbFormat:
        return self.native._bnb_format

    @property
    def synonyms(self) -> tuple[str, ...]:
        """Other names for the options in a group, or for the parts of its "betas"."""
        lamb = ("adam_w_mode",) if "decoupled_weight_decay" in self.extras else ()
        return *ALIASES, *self.bnb_format.betas, *lamb

    @property
    def option_names(self) -> set[str]:
        """Every name under which a group can choose something."""
        return {*self.spec.parsers, *self.synonyms} - self.spec.fixed.keys()

    def value_of(self, group: Options, synonym: str) -> Any:
        """What `group` holds for one of the `synonyms`."""
        if synonym in self.bnb_format.betas:
            return _PARSERS["betas"]("betas", group["betas"])[self.bnb_format.betas.index(synonym)]
        return group[_OWN_NAMES[synonym]]

    def translate(self, group: Options, changes: Options) -> dict[str, Any]:
        """Those `changes` to `group` that this algorithm has options for, checked and under their keys."""
        translated = {}
        for given, value in changes.items():
            name = _OWN_NAMES.get(given, given)
            if parse := self.spec.parsers.get(name):
                translated[name] = parse(given, value)
        for position, name in enumerate(self.bnb_format.betas):
            if name in changes:
                betas = list(_PARSERS["betas"]("betas", translated.get("betas", group["betas"])))
                betas[position] = parsers.fraction(name, changes[name])
                translated["betas"] = tuple(betas)
        return translated


def _algorithm(
    native: Any, rule: Rule, own: Options | None = None, fixed: Options | None = None, **extras: Any
) -> Algorithm:
    """Its groups hold the options of all algorithms, the `extras`, and those with their `own` parsers."""

    def unpack(group: Options) -> Options:
        if group["max_unorm"] > 0 and "max_unorm" not in rule.hyperparams:
            raise ValueError("max_unorm is for Adam, LAMB, SGD and LARS. Leave it at 0.")
        return native._bnb_format.unpack(group)

    whole = with_common_options(rules.with_percentile_clipping(rules.with_skip_zeros(rule)))
    known = {**GROUP_PARSERS, **_PARSERS, **(own or {}), **{name: parsers_of(rule)[name] for name in extras}}
    return Algorithm(native, HyperparamSpec(whole, known, fixed or {}, ALIASES, unpack), extras)


_LAMB = {"bias_correction": True, "corrected_norm": False, "decoupled_weight_decay": True, "amsgrad": False}
_SGD = _algorithm(sgd.SGD, rules.LARS, nesterov=False)

TWO_STATE = {
    "adam": _algorithm(
        adam.Adam, rules.LAMB, parsers_of(adam.adam), {"decoupled_weight_decay": True}, amsgrad=False
    ),
    "lamb": _algorithm(adam.Adam, rules.LAMB, None, None, **_LAMB),
    "ademamix": _algorithm(ademamix.AdEMAMix, ademamix.ademamix, parsers_of(ademamix.ademamix)),
}
ONE_STATE = {
    "momentum": _SGD,
    "lars": _SGD,
    "lion": _algorithm(lion.Lion, lion.lion),
    "rmsprop": _algorithm(rmsprop.RMSprop, rmsprop.rmsprop, centered=False),
    "adagrad": _algorithm(adagrad.Adagrad, adagrad.adagrad, lr_decay=0, initial_accumulator_value=0),
}


def _betas(name: str, value: Any) -> Any:
    three = (
        value.count(",") == 2
        if isinstance(value, str)
        else isinstance(value, list | tuple) and len(value) == 3
    )
    return parsers.several(3 if three else 2, parsers.fraction)(name, value)


OVERRIDABLE = {
    **{name: parse for name, parse in parsers_of(ademamix.ademamix).items() if name != "max_grad_norm"},
    **_PARSERS,
    **dict.fromkeys(("momentum", "dampening"), parsers.fraction),
    **dict.fromkeys(("lr_decay", "initial_accumulator_value"), parsers.non_negative),
    **dict.fromkeys((*_LAMB, "adam_w_mode", "nesterov", "centered"), parsers.flag),
    "is_sparse": parsers.flag,  # bitsandbytes' manual shows it, although no algorithm reads it
    "state_bits": parsers.one_of(32, 16, 8),
    "betas": _betas,
}


def parse_override(config: Mapping[str, Any]) -> dict[str, Any]:
    """Options for single parameters, checked and under our names."""
    parsed = {}
    for given, (name, value) in zip(config, _SGD.spec.renamed(config).items(), strict=True):
        if name not in OVERRIDABLE:
            names = ", ".join([*ALIASES, *OVERRIDABLE])
            raise ValueError(f"{name!r} cannot be overridden for a parameter. These can: {names}.")
        parsed[name] = OVERRIDABLE[name](given, value)
    parsers.non_negative("lr", parsed.get("lr", 0))
    return parsed
