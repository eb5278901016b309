"""Notice when a program changes a constant or a helper that a rule reads, as people do in a notebook.

Tracing again would show it too, but takes too long for every step.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from leanstep._compat.closures import closure_readers

Reader = Callable[[], Any]

_LIBRARIES = {"leanstep", "torch", "numpy", *sys.stdlib_module_names}


def _names_in(code: CodeType) -> set[Any]:
    """The globals, attributes and keys that this code may use."""
    names: set[Any] = set(code.co_names)
    for constant in code.co_consts:
        names |= _names_in(constant) if isinstance(constant, CodeType) else {constant}
    return names


def _is_from_library(value: Any) -> bool:
    module = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    return str(module).partition(".")[0] in _LIBRARIES


def _readers(value: Any, names: set[Any]) -> Iterator[Reader]:
    """What code that mentions these names can get out of `value`."""
    if isinstance(value, dict):
        yield from (functools.partial(value.get, name) for name in names & value.keys())
    elif isinstance(value, list | tuple):
        yield from (functools.partial(_item, value, k) for k in range(len(value) + 1))
    elif isinstance(value, FunctionType):
        yield from _readers(value.__globals__, names)
        yield from closure_readers(value)
        yield lambda: value.__code__  # IPython's autoreload replaces it
    elif isinstance(value, MethodType):
        yield from (lambda: value.__func__, lambda: value.__self__)
    elif isinstance(value, functools.partial):
        yield from (lambda: value.func, lambda: value.args, lambda: value.keywords)
    elif hasattr(value, "__dict__") and not (hasattr(value, "__name__") and _is_from_library(value)):
        spaces = [vars(owner) for owner in (value, *type(value).__mro__)]
        used = [name for name in names if any(name in space for space in spaces)]
        yield from (functools.partial(space.get, name) for space in spaces for name in used)


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else None


class Constants:
    """The globals, closure variables, attributes and items that a function and its helpers can read."""

    def __init__(self, function: Any) -> None:
        self._readers: list[Reader] = []
        self._values: list[Any] = []
        names: set[Any] = set()
        while True:  # a helper may be handed an object, and read attributes that its caller never names
            count = len(names)
            self._collect(function, names)
            if len(names) == count:
                break

    def _collect(self, function: Any, names: set[Any]) -> None:
        self._readers.clear()
        self._values.clear()
        seen = set()
        pending = [function]
        while pending:
            value = pending.pop()
            if id(value) in seen or (isinstance(value, FunctionType) and _is_from_library(value)):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType):
                names |= _names_in(value.__code__)
            for reader in _readers(value, names):
                self._readers.append(reader)
                self._values.append(reader())
                pending.append(self._values[-1])

    def are_unchanged(self) -> bool:
        return all(map(operator.is_, (reader() for reader in self._readers), self._values))
