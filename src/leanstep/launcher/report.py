"""Tell the user and the supervisor what the command's processes have replaced."""

import contextlib
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from tqdm import tqdm

from leanstep.integrations.choice import public_name
from leanstep.launcher.supervisor import MARKER_VARIABLE


def say(message: str) -> None:
    """Print a line from one rank of each machine, above any progress bar."""
    if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        tqdm.write(f"leanstep run: {message}", file=sys.stderr)


class _Line:
    """One line for all the optimizers that replace the same thing: some trainers build one for each layer."""

    def __init__(self, original: str) -> None:
        self.original = original
        self.waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self.stepped: weakref.WeakSet[Any] = weakref.WeakSet()

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if _unprinted.get(self.original) is not self:
            return
        is_second_step = optimizer in self.stepped  # then the others may never step
        self.waiting.discard(optimizer)
        self.stepped.add(optimizer)
        if is_second_step or not self.waiting:
            del _unprinted[self.original]
            say(f"replaced {self.original} with {public_name(type(optimizer))}: {self._size()}")

    def _size(self) -> str:
        total = sum(optimizer.memory()["total"] for optimizer in self.stepped)
        groups = [group for optimizer in self.stepped for group in optimizer.param_groups]
        count = sum(param.numel() for group in groups for param in group["params"] if param.requires_grad)
        return f"{total:,} bytes of state in this process, for {count:,} parameters"


_unprinted: dict[str, _Line] = {}


def replaced(optimizer: Any, original: str) -> None:
    """Report that `optimizer` replaces `original`. The line waits for a step, which creates the state."""
    with contextlib.suppress(KeyError, OSError):  # the supervisor has ended, or is on another machine
        Path(os.environ[MARKER_VARIABLE]).touch()
    line = _unprinted.setdefault(original, _Line(original))
    line.waiting.add(optimizer)
    optimizer.register_step_post_hook(line.after_step)
