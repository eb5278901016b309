"""bitsandbytes' algorithms and options, in leanstep's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.engine.hyperparams import GROUP_PARSERS, HyperparamSpec, Options
from leanstep.optimizers.adagrad import Adagrad
from leanstep.optimizers.adam import PARSERS, AdamFamily
from leanstep.optimizers.ademamix import AdEMAMix
from leanstep.optimizers.lion import Lion
from leanstep.optimizers.rmsprop import RMSprop
from leanstep.optimizers.sgd import SGD
from leanstep.rule import parsers
from leanstep.rules import Rule, bitsandbytes
from leanstep.state.schema import NORMS


def _percentile(name: str, value: Any) -> int:
    if (number := parsers.count(name, value)) > NORMS:
        raise ValueError(f"{name} must be from 0 to 100, where 100 turns it off, not {value!r}.")
    return number


_PARSERS = {
    **parsers.SHARED,
    "betas": parsers.fractions(2),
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
    settings: HyperparamSpec
    extras: Options
    """The defaults of the options that bitsandbytes' base classes do not take."""
    limited: Rule | None = None
    """The rule for a `max_unorm` above 0."""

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
        return {*GROUP_PARSERS, *self.settings.parsers, *self.synonyms} - self.settings.fixed.keys()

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
            if parse := self.settings.parsers.get(name, GROUP_PARSERS.get(name)):
                translated[name] = parse(given, value)
        for position, name in enumerate(self.bnb_format.betas):
            if name in changes:
                betas = list(_PARSERS["betas"]("betas", translated.get("betas", group["betas"])))
                betas[position] = parsers.fraction(name, changes[name])
                translated["betas"] = tuple(betas)
        return translated

    def rule(self, group: Options) -> Rule:
        return self.limited if self.limited and self._limits(group) else self.native._rule

    def _limits(self, group: Options) -> bool:
        return group["max_unorm"] > 0 or not group.get("bias_correction", True)

    def arguments(self, group: Options) -> tuple[tuple[float | Tensor, ...], Any]:
        settings, flags = self.native._arguments(self.bnb_format.unpack(group))
        if not self._limits(group):
            return settings, flags
        if self.limited is None:
            raise ValueError("max_unorm is for Adam, LAMB, SGD and LARS. Leave it at 0.")
        if self.limited is bitsandbytes.LAMB:
            settings += group.get("bias_correction", True), group.get("corrected_norm", False)
        return (*settings, group["max_unorm"]), flags


def _algorithm(native: Any, limited: Rule | None = None, **extras: Any) -> Algorithm:
    own = {name: native._settings.parsers[name] for name in extras}
    return Algorithm(native, HyperparamSpec({**_PARSERS, **own}, aliases=ALIASES), extras, limited)


_LAMB = {"bias_correction": True, "corrected_norm": False, "decoupled_weight_decay": True, "amsgrad": False}
_SGD = _algorithm(SGD, bitsandbytes.LARS, nesterov=False)

TWO_STATE = {
    "adam": Algorithm(
        AdamFamily,
        HyperparamSpec({**_PARSERS, **PARSERS}, {"decoupled_weight_decay": True}, ALIASES),
        {"amsgrad": False},
        bitsandbytes.LAMB,
    ),
    "lamb": Algorithm(
        AdamFamily,
        HyperparamSpec({**_PARSERS, **dict.fromkeys(_LAMB, parsers.flag)}, aliases=ALIASES),
        _LAMB,
        bitsandbytes.LAMB,
    ),
    "ademamix": Algorithm(
        AdEMAMix, HyperparamSpec({**_PARSERS, **AdEMAMix._settings.parsers}, aliases=ALIASES), {}
    ),
}
ONE_STATE = {
    "momentum": _SGD,
    "lars": _SGD,
    "lion": _algorithm(Lion),
    "rmsprop": _algorithm(RMSprop, centered=False),
    "adagrad": _algorithm(Adagrad, lr_decay=0, initial_accumulator_value=0),
}


def _betas(name: str, value: Any) -> Any:
    three = (
        value.count(",") == 2
        if isinstance(value, str)
        else isinstance(value, list | tuple) and len(value) == 3
    )
    return parsers.fractions(3 if three else 2)(name, value)


OVERRIDABLE = {
    **{name: parse for name, parse in GROUP_PARSERS.items() if name != "max_grad_norm"},
    **AdEMAMix._settings.parsers,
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
    for given, (name, value) in zip(config, _SGD.settings.renamed(config).items(), strict=True):
        if name not in OVERRIDABLE:
            names = ", ".join([*ALIASES, *OVERRIDABLE])
            raise ValueError(f"{name!r} cannot be overridden for a parameter. These can: {names}.")
        parsed[name] = OVERRIDABLE[name](given, value)
    parsers.non_negative("lr", parsed.get("lr", 0))
    return parsed
