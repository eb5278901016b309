"""Constructor arguments that do not reach the step: torch's hints, and arguments that another replaces."""

import contextlib
import warnings
from typing import Any

from leanstep.engine.hyperparams import Options
from leanstep.rule import parsers

_HINTS = parsers.torch_hints("foreach", "fused", "capturable")


def without_hints(keywords: Options) -> dict[str, Any]:
    """Check and drop the hints: the arguments that choose among torch's implementations.

    Hints stay out of the groups because a distributed checkpoint must hold every key of a live group.
    """
    for name in _HINTS.keys() & keywords.keys():
        _HINTS[name](name, keywords[name])
    return {name: value for name, value in keywords.items() if name not in _HINTS}


def warn_if_replaced(owner: type, name: str, value: Any, rival: str, used: Any) -> None:
    """Warn if the option `rival` has replaced the caller's `value` for the argument `name` with `used`.

    A default value gives no warning, because subclasses and configuration files pass every default along.
    """
    signatures = (getattr(vars(cls).get("__init__"), "__signature__", None) for cls in owner.__mro__)
    default = next(each.parameters[name].default for each in signatures if each and name in each.parameters)
    parse = parsers.flag if isinstance(used, bool) else parsers.finite
    with contextlib.suppress(ValueError):
        if parse(name, value) in (used, default):
            return
    warnings.warn(
        f"{owner.__name__} does not use {name}={value!r}, because {rival} replaces it with {used!r}. "
        "Give only one of them.",
        stacklevel=2,
    )


def warn_if_betas_replace(owner: type, betas: Any, **named: Any) -> None:
    """Warn if `betas` differs from the `named` arguments that it stands for."""
    for (name, value), used in zip(named.items(), betas, strict=True):
        warn_if_replaced(owner, name, value, "betas", float(used))
