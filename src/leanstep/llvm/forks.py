"""A forked child has lost the threads of torch's pool, and would wait for them for ever."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_IMPORTING_PROCESS = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTING_PROCESS


@contextmanager
def avoiding_lost_threads() -> Iterator[None]:
    """In a forked child, torch works on one thread in this context."""
    if not is_forked():
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
