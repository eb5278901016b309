"""Run a kernel on several threads. The kernel itself divides the work among them."""

import ctypes
import sys
import threading
from typing import Any

import torch

from leanstep.llvm import forks


def _find_openmp() -> Any:
    """The function that runs work on torch's OpenMP threads, or None if the process does not expose it.

    Those threads spin for a while after each torch operation, and would compete with ours for cores.
    """
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


_openmp = _find_openmp()


def run(kernel: Any, job: int, threads: int) -> None:
    """Call `kernel(job)` on `threads` threads, the caller's among them, and wait for all."""
    if threads == 1:
        kernel.ctypes(job)
    elif _openmp and not forks.is_forked():
        _openmp(kernel.address, job, threads, 0)
    else:
        _run_on_new_threads(kernel, job, threads)


def _run_on_new_threads(kernel: Any, job: int, threads: int) -> None:
    helpers = [threading.Thread(target=kernel.ctypes, args=(job,)) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            helper.start()
        kernel.ctypes(job)
    finally:  # even on Ctrl-C: the helpers write to memory that the caller may be about to free
        for helper in helpers:
            if helper.ident:
                helper.join()
