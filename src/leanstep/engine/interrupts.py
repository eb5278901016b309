"""Defer signals while state is written, so that neither Ctrl-C nor a handler sees it half written."""

import signal
import threading
from typing import Any

from leanstep._compat.signals import get_handler, set_handler

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
"""Job schedulers send the last two before they stop a run."""


class _Deferred:
    """A class, since a generator's time would count in a small step."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._caught: dict[int, Any] = {}
        try:
            for number in _SIGNALS if threading.get_ident() == threading.main_thread().ident else ():
                if callable(handler := get_handler(number)):
                    self._handlers[number] = handler
                    set_handler(number, self._caught.setdefault)
        except BaseException:  # a handler that was not yet replaced has run
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for number in reversed(self._handlers):
            set_handler(number, self._handlers[number])
        for number, frame in self._caught.items():
            self._handlers[number](number, frame)


def deferred() -> _Deferred:
    """Run Python's signal handlers only when this context ends. They interrupt only the main thread."""
    return _Deferred()
