"""The methods that subclasses of bitsandbytes' optimizers override, and that its users call.

bitsandbytes steps one tensor at a time through these methods, while we step whole batches in one kernel. So
we call the methods that only prepare a step, and refuse the methods that replace a part of it.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

_OWN_STEP = "override step() and call super().step(), or use register_step_pre_hook()"
_CURES = {
    "update_step": f"To act around the update, {_OWN_STEP}. To step during backward, use step_in_backward()",
    "init_state": f"step() creates the state, and load_state_dict() sets it. To add your own, {_OWN_STEP}",
    "get_config": "Read and set options in param_groups, or use GlobalOptimManager's override_config()",
    "get_state_buffer": "Choose the state's width with optim_bits, and its place with is_paged or offload",
    "fill_qmap": "The codes are fixed. Choose among them with optim_bits and block_wise",
    "name2qmap": "The codes are fixed. Read the decoded state with moments()",
    "page_mng": "Move the state with set_offload()",
    # A copy of bitsandbytes' loop reads this first. Failing later is too late: GaLore has replaced a weight.
    "initialized": f"In place of a loop over init_state and update_step, {_OWN_STEP}",
}
_REFUSED = {"update_step": 4, "init_state": 4, "get_config": 3, "get_state_buffer": 1, "fill_qmap": 0}
"""The methods that a step cannot call, and how many positional arguments bitsandbytes gives each."""


class _MissingError(AttributeError, NotImplementedError):
    """An AttributeError, so that a framework's hasattr() finds nothing and takes its ordinary path."""


def _do_nothing(*arguments: Any, **keywords: Any) -> None:
    """Every step follows the overrides and moves the state by itself."""


class _Fallback:
    """An attribute that applies only if no other class defines its name, not even a later mixin."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner: Any = owner
        self._name = name

    def __get__(self, instance: Any, cls: type) -> Any:
        later = super(self._owner, cls if instance is None else instance)
        if hasattr(later, self._name):
            return getattr(later, self._name)
        if self._name not in _CURES:
            return _do_nothing
        raise _MissingError(
            f"{cls.__name__} has no {self._name}, which belongs to bitsandbytes' loop over single tensors. "
            f"{_CURES[self._name]}."
        )


class Methods:
    """bitsandbytes' attributes. The first three do nothing, and the others raise an error with the cure."""

    check_overrides = _Fallback()
    to_gpu = _Fallback()
    prefetch_state = _Fallback()
    update_step = _Fallback()
    init_state = _Fallback()
    get_config = _Fallback()
    get_state_buffer = _Fallback()
    fill_qmap = _Fallback()
    name2qmap = _Fallback()
    page_mng = _Fallback()
    initialized = _Fallback()


def override_of(optimizer: Methods, name: str, count: int, warn: Callable[[str], None]) -> Any:
    """The user's method of this name, if there is one that takes `count` arguments."""
    method = getattr(optimizer, name, None)
    if method is _do_nothing or not callable(method):
        return None
    try:
        inspect.signature(method).bind(*range(count))
    except TypeError:  # bitsandbytes could not call this method, so it only shares the name
        warn(f"never calls its {name}, whose arguments are not those of bitsandbytes' method. Rename it.")
        return None
    except ValueError:  # a builtin without a signature
        pass
    return method


def refuse_overrides(optimizer: Methods, warn: Callable[[str], None]) -> None:
    """Raise an error if the user overrides a method that the fused step cannot call."""
    names = [name for name, count in _REFUSED.items() if override_of(optimizer, name, count, warn)]
    if names:
        cures = " ".join(f"Remove {name}. {_CURES[name]}." for name in names)
        raise NotImplementedError(
            f"{type(optimizer).__name__} overrides {' and '.join(names)}, which leanstep's fused step cannot "
            f"call. {cures} No weight was changed."
        )


def call(name: str, method: Callable[..., Any], *params: Tensor) -> None:
    """Call one of the user's methods, which may expect bitsandbytes' state."""
    try:
        method(*params)
    except KeyError as error:
        raise RuntimeError(
            f"{name} did not find {error}. leanstep keeps state under torch's keys, from the first step on, "
            f"and moves it by itself. Remove {name}, or read the state with moments()."
        ) from error
