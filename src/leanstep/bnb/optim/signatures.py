"""One constructor for the positional arguments of every bitsandbytes release, and of a class's variants."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_REMOVED = "percentile_clipping", "block_wise"
"""Release 0.50 has neither, so what followed them has moved up."""


def _is_new_order(value: Any, rival: str) -> bool:
    """Whether the value in the place of percentile_clipping is meant for the `rival` of release 0.50."""
    if rival == "is_paged":
        return isinstance(value, bool)
    if type(value) is int and value in (0, 1):
        raise TypeError(f"This {value} could be percentile_clipping or max_unorm. Pass it by keyword.")
    return isinstance(value, float) and value != 100


def positional(init: Callable[..., None], without: str = "", **defaults: Any) -> Any:
    """`init`, whose arguments are in the order of release 0.41, for that of 0.50 too.

    The argument named by `without` is taken only by keyword: a class with a width in its name has no place
    for optim_bits. `defaults` replace those of `init`.
    """
    init = inspect.unwrap(init)
    every = [
        x.replace(default=defaults.get(x.name, x.default))
        for x in inspect.signature(init).parameters.values()
    ]
    moved = [x.replace(kind=x.KEYWORD_ONLY) if x.name == without else x for x in every]
    signature = inspect.Signature(sorted(moved, key=lambda x: x.kind))
    names = [x.name for x in moved if x.kind == x.POSITIONAL_OR_KEYWORD]
    new_names = [name for name in names if name not in _REMOVED]
    place = names.index(_REMOVED[0]) if _REMOVED[0] in names else len(names)

    @functools.wraps(init)
    def wrapper(*values: Any, **keywords: Any) -> None:
        in_doubt = place < min(len(values), len(new_names))
        order = new_names if in_doubt and _is_new_order(values[place], new_names[place]) else names
        if len(values) > len(order):
            raise TypeError(
                f"{type(values[0]).__name__} takes at most {len(order) - 1} positional arguments."
            )
        given = dict(zip(order, values, strict=False))
        init(**given, **{name: x for name, x in defaults.items() if name not in given} | keywords)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper
