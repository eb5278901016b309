"""bitsandbytes' options, in leanstep's terms."""

from collections.abc import Mapping
from typing import Any

from leanstep.optimizers import options
from leanstep.optimizers.adam import PARSERS
from leanstep.optimizers.settings import GROUP_PARSERS, Settings
from leanstep.schema import NORMS


def _percentile(name: str, value: Any) -> int:
    if (number := options.count(name, value)) > NORMS:
        raise ValueError(f"{name} must be from 0 to 100, where 100 turns it off, not {value!r}.")
    return number


def _no_trust_ratio(name: str, value: Any) -> float:
    if options.non_negative(name, value) != 0:
        raise ValueError(f"{name} belongs to LAMB, which leanstep does not have. Leave it at 0.")
    return 0.0


SETTINGS = Settings(
    {
        **PARSERS,
        "percentile_clipping": _percentile,
        "block_wise": options.flag,
        "skip_zeros": options.flag,
        "max_unorm": _no_trust_ratio,
    },
    fixed={"decoupled_weight_decay": True},
    aliases={"optim_bits": "state_bits", "min_8bit_size": "min_quantized_numel"},
)

_WHOLE = "max_grad_norm", "decoupled_weight_decay"
_OVERRIDABLE = {
    name: parse for name, parse in {**GROUP_PARSERS, **SETTINGS.parsers}.items() if name not in _WHOLE
}


def parse_override(config: Mapping[str, Any]) -> dict[str, Any]:
    """Options for single parameters, checked and under our names."""
    parsed = {}
    for given, (name, value) in zip(config, SETTINGS.renamed(config).items(), strict=True):
        if name not in _OVERRIDABLE:
            names = ", ".join([*SETTINGS.aliases, *_OVERRIDABLE])
            raise ValueError(f"{name!r} cannot be overridden for a parameter. These can: {names}.")
        parsed[name] = _OVERRIDABLE[name](given, value)
    options.non_negative("lr", parsed.get("lr", 0))
    return parsed
