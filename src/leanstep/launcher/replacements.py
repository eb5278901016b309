"""Notice when one of our classes is built in place of another optimizer.

The constructors are wrapped in place. A subclass would not be the class that a pickle or a trainer names.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from leanstep.launcher import precedence, report
from leanstep.launcher.settings import Settings

_wrapped: set[type] = set()
_standing_for: dict[type, str] = {}
"""The name under which the command can import each class."""
_expected: dict[type, str] = {}
"""What the next instance of each class replaces."""
_replacements: weakref.WeakSet[Any] = weakref.WeakSet()
_is_watching = ContextVar("is_watching", default=True)


def stand_for(cls: type, original: str) -> None:
    """From now on, each instance of `cls` replaces `original`."""
    _wrap_constructor(cls)
    _standing_for[cls] = original


def expect(cls: type, original: str) -> None:
    """The next instance of `cls` replaces `original`, which is Trainer's choice."""
    _wrap_constructor(cls)
    _expected[cls] = original


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """An optimizer that is built in this context replaces nothing."""
    token = _is_watching.set(False)
    try:
        yield
    finally:
        _is_watching.reset(token)


def is_replacement(optimizer: Any) -> bool:
    """Whether this optimizer replaces another. Accelerate and others wrap it, and keep it as `optimizer`."""
    if optimizer is None:
        return False
    return optimizer in _replacements or is_replacement(getattr(optimizer, "optimizer", None))


def chosen_by_command(name: str) -> SystemExit:
    return SystemExit(
        f"leanstep run: --optimizer replaces the choice of transformers' Trainer, but this command chooses "
        f"{name} itself. Leave --optimizer out, or let Trainer choose."
    )


def _original_of(cls: type, settings: Settings) -> str | None:
    """What the instance of `cls` that is being built replaces, if anything."""
    if cls in _expected:
        return _expected.pop(cls)
    if cls in _standing_for and settings.optimizer is not None:
        raise chosen_by_command(_standing_for[cls])
    return _standing_for.get(cls)


def _wrap_constructor(cls: Any) -> None:
    if cls in _wrapped:
        return
    _wrapped.add(cls)
    construct = cls.__init__
    settings = Settings.inherited()

    @functools.wraps(construct)
    def __init__(self: Any, *values: Any, **keywords: Any) -> None:
        is_outermost = next(base for base in type(self).__mro__ if base in _wrapped) is cls
        original = _original_of(cls, settings) if is_outermost and _is_watching.get() else None
        if original is None:
            construct(self, *values, **keywords)
            return
        options = settings.options
        precedence.call_with_options(construct, (self, *values), keywords, options)
        precedence.warn_if_groups_override(self, options)
        precedence.keep_through_loads(self, options)
        _replacements.add(self)
        report.replaced(self, original)

    cls.__init__ = __init__
