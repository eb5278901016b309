"""Constructors that take the positional arguments of every bitsandbytes release, and variants of a class."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_REMOVED = "percentile_clipping", "block_wise"
"""Release 0.50 has neither argument, so the later arguments have moved up."""


def _is_new_order(value: Any, new_name: str) -> bool:
    """Whether the value in the position of percentile_clipping is meant for release 0.50's `new_name`."""
    if new_name == "is_paged":
        return isinstance(value, bool)
    if type(value) is int and value in (0, 1):
        raise TypeError(f"This {value} could be percentile_clipping or max_unorm. Pass it by keyword.")
    return isinstance(value, float) and value != 100


def positional(init: Callable[..., None], without: str = "", **defaults: Any) -> Any:
    """Wrap `init`, whose arguments are in the order of release 0.41, to accept the order of 0.50 too.

    The argument named by `without` becomes keyword-only. `defaults` replace the defaults of `init`.
    """
    init = inspect.unwrap(init)
    arguments = [
        x.replace(default=defaults.get(name, x.default), kind=x.KEYWORD_ONLY if name == without else x.kind)
        for name, x in inspect.signature(init).parameters.items()
    ]
    signature = inspect.Signature(sorted(arguments, key=lambda x: x.kind))
    old_order = [x.name for x in arguments if x.kind == x.POSITIONAL_OR_KEYWORD]
    new_order = [name for name in old_order if name not in _REMOVED]
    place = old_order.index(_REMOVED[0]) if _REMOVED[0] in old_order else len(old_order)

    @functools.wraps(init)
    def wrapper(*values: Any, **keywords: Any) -> None:
        is_ambiguous = place < min(len(values), len(new_order))
        order = new_order if is_ambiguous and _is_new_order(values[place], new_order[place]) else old_order
        if len(values) > len(order):
            owner = type(values[0]).__name__
            raise TypeError(f"{owner} takes at most {len(order) - 1} positional arguments.")
        given = dict(zip(order, values, strict=False))
        init(**given, **{name: x for name, x in defaults.items() if name not in given} | keywords)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


class Variants:
    """Lets a subclass fix its state's `bits`, be `paged`, or take the argument `without` only by keyword."""

    def __init_subclass__(cls: Any, bits: int = 0, paged: bool = False, without: str = "", **kw: Any) -> None:
        super().__init_subclass__(**kw)
        if bits:
            cls._bits = bits
        if paged:
            cls._paged = True
        if without:
            cls.__init__ = positional(cls.__init__, without)
