"""Defer signals while state is written, so that neither Ctrl-C nor a handler sees it half written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from leanstep._compat.signals import get_handler, set_handler

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
"""Job schedulers send the last two before they stop a run."""


@contextmanager
def deferred() -> Iterator[None]:
    """Run Python's signal handlers only when this context ends. They interrupt only the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := get_handler(number))}
    caught: dict[int, Any] = {}
    try:
        for number in handlers:
            set_handler(number, caught.setdefault)
        yield
    finally:
        for number in reversed(handlers):
            set_handler(number, handlers[number])
        for number, frame in caught.items():
            handlers[number](number, frame)
