"""Launch a kernel again without Triton's search for it, which takes several times as long as the launch."""

from collections.abc import Mapping
from typing import Any


class Launcher:
    """Launches one kernel with the same constants each time.

    Triton compiles for the dtypes of the other arguments, and for their alignment unless the kernel says
    `do_not_specialize`. So those must not change either.
    """

    def __init__(self, kernel: Any, constants: Mapping[str, Any]) -> None:
        self._kernel = kernel
        self._constants = constants
        self._last_arguments = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: Any = None

    def __call__(self, programs: int, *arguments: Any) -> None:
        if self._compiled is None:  # and always in the interpreter
            self._compiled = self._kernel[(programs,)](*arguments, **self._constants)
        else:
            self._compiled[programs, 1, 1](*arguments, *self._last_arguments)
