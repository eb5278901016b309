"""Hold signals back while state is written, so that neither Ctrl-C nor a handler finds half of it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
"""Job schedulers send the last two before they stop a run."""


@contextmanager
def deferred() -> Iterator[None]:
    """Only the main thread gets signals, and only a handler in Python could run in the middle of our work."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    caught: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, caught.setdefault)
        yield
    finally:
        for number in reversed(handlers):
            signal.signal(number, handlers[number])
        for number, frame in caught.items():
            handlers[number](number, frame)
