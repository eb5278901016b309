"""Notice when one of our classes is built in place of another optimizer, and give it the options of --set.

The constructors are wrapped in place. A subclass would not be the class that a pickle or a trainer names.
"""

import contextlib
import functools
import weakref
from pathlib import Path
from typing import Any

from leanstep.launcher import report
from leanstep.launcher.settings import Settings

_wrapped: set[type] = set()
_standing_for: dict[type, str] = {}
"""The name under which the command can import each class."""
_expected: dict[type, str] = {}
"""What the next instance of each class replaces."""
_replacements: weakref.WeakSet[Any] = weakref.WeakSet()


def stand_for(cls: type, original: str) -> None:
    """From now on, each instance of `cls` replaces `original`."""
    _wrap_constructor(cls)
    _standing_for[cls] = original


def expect(cls: type, original: str) -> None:
    """The next instance of `cls` replaces `original`, which is Trainer's choice."""
    _wrap_constructor(cls)
    _expected[cls] = original


def is_replacement(optimizer: Any) -> bool:
    """Whether this optimizer replaces another. Accelerate and others wrap it, and keep it as `optimizer`."""
    if optimizer is None:
        return False
    return optimizer in _replacements or is_replacement(getattr(optimizer, "optimizer", None))


def chosen_by_command(name: str) -> SystemExit:
    return SystemExit(
        f"leanstep run: --optimizer replaces the choice of transformers' Trainer, but this command builds {name} "
        "itself. Leave --optimizer out, or let Trainer choose."
    )


def _wrap_constructor(cls: Any) -> None:
    if cls in _wrapped:
        return
    _wrapped.add(cls)
    construct = cls.__init__
    settings = Settings.inherited()

    @functools.wraps(construct)
    def __init__(self: Any, *values: Any, **keywords: Any) -> None:
        is_outermost = next(base for base in type(self).__mro__ if base in _wrapped) is cls
        if not (is_outermost and (cls in _expected or cls in _standing_for)):
            construct(self, *values, **keywords)
            return
        if cls not in _expected and settings.optimizer is not None:
            raise chosen_by_command(_standing_for[cls])
        original = _expected.pop(cls, None) or _standing_for[cls]
        construct(self, *values, **{**keywords, **settings.options})
        _replacements.add(self)
        _keep_through_loads(self, settings.options)
        report.after_first_step(self, original)
        with contextlib.suppress(FileNotFoundError):  # a process in the background may outlive the launcher
            Path(settings.marker).touch()

    cls.__init__ = __init__


def _keep_through_loads(optimizer: Any, options: dict[str, str]) -> None:
    """Let --set beat a checkpoint, whose groups would otherwise bring back the earlier run's options."""
    chosen = {name: optimizer.defaults[name] for name in options if name in optimizer.defaults}

    def restore(loaded: Any) -> None:
        for group in loaded.param_groups:
            group.update({name: value for name, value in chosen.items() if name in group})

    optimizer.register_load_state_dict_post_hook(restore)
