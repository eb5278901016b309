"""The --device option."""

import torch

from leanstep.cli import training
from leanstep.cli.errors import UsageError

HELP = "such as cpu or cuda:1 (default: the best one present)"


def choose(name: str | None) -> torch.device:
    """The device of this name, checked by allocating a tensor on it."""
    try:
        probe = torch.zeros((), device=name.strip().lower() if name else training.best_device())
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise UsageError(f"cannot use the device {name!r} ({reason}). Try --device cpu.") from None
    return probe.device
