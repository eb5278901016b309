"""torch wraps every `step`, to run hooks and to label it for the profiler. That is much of a small step."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

_module = importlib.import_module("torch.optim.optimizer")  # torch.optim deletes the attribute


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """True also where this version of torch keeps them elsewhere."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return bool(own or _module._global_optimizer_pre_hooks or _module._global_optimizer_post_hooks)
    except AttributeError:
        return True


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step` in torch's wrapper, which is skipped while there is no hook and no profiler."""
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *arguments: Any, **keywords: Any) -> Any:
        is_watched = getattr(profiler, "_is_profiler_enabled", True) or has_step_hooks(self)
        return (wrapped if is_watched else step)(self, *arguments, **keywords)

    return wrapper
