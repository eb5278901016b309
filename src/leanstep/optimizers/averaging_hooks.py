"""Let a trainer save and load the averaged weights of a schedule-free optimizer.

Trainer calls `train()` before each batch and `eval()` before it evaluates, but neither before it saves.
"""

import weakref
from typing import Any

import torch


class _Evaluate:
    """A module's hook that calls `optimizer.eval()`. In a copy of the module it does nothing."""

    def __init__(self, optimizer: Any = None) -> None:
        self._optimizer = optimizer and weakref.ref(optimizer)

    def __call__(self, *_: Any) -> None:
        if self._optimizer and (optimizer := self._optimizer()):
            optimizer.eval()

    def __reduce__(self) -> tuple:
        return _Evaluate, ()


def evaluate_before_checkpoints(optimizer: Any, model: torch.nn.Module) -> None:
    """Every module gets the hooks, since a trainer may save what is inside a wrapper."""
    hook = _Evaluate(optimizer)
    for module in model.modules():
        module.register_state_dict_pre_hook(hook)
        module.register_load_state_dict_pre_hook(hook)
