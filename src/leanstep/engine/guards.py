"""While gradients are freed in backward, make the functions that would clip or unscale them raise.

Each would find no gradients and silently do nothing. The originals are restored when the last owner is gone.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from leanstep._compat.torch_private import current_backward_pass, warn_unguarded, wrapped_function_slot


class Owner(Protocol):
    """An object that frees the gradients of its parameters during backward."""

    def _owns(self, param: Tensor) -> bool: ...

    def _has_freed_gradients(self) -> bool: ...


_owners: weakref.WeakSet[Owner] = weakref.WeakSet()
_undo: dict[str, Callable[[], None]] = {}


def refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward() {problem}, or call remove() on its handle and step as usual.")


def scaler_refusal() -> RuntimeError:
    return refusal("has stepped before GradScaler could unscale. Use bfloat16 without a scaler")


def is_owned(param: Tensor) -> bool:
    return any(owner._owns(param) for owner in _owners)


def _unless_freed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """The parameters as a list. If it is empty, the caller may have dropped those with freed gradients."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if len(params) == 1 and params[0].grad is not None and current_backward_pass() >= 0:
        return params  # a hook clips one gradient by its own norm, before the step
    if any(map(is_owned, params)) or (not params and any(owner._has_freed_gradients() for owner in _owners)):
        raise refusal(
            "has used and freed the gradients before clip_grad_norm_ or clip_grad_value_ can see them. "
            "Do not clip (in Trainer, set max_grad_norm=0), clip each tensor with max_tensor_norm"
        )
    return params


def _clip(original: Callable[..., Any], parameters: Any, *arguments: Any, **keywords: Any) -> Any:
    return original(_unless_freed(parameters), *arguments, **keywords)


def _accelerates_clip(
    original: Callable[..., Any],
    self: Any,
    parameters: Any,
    max_norm: float,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Accelerate hides parameters without gradients from torch. Trainer passes inf only to read the norm."""
    params = parameters if max_norm == math.inf else _unless_freed(parameters)
    return original(self, params, max_norm, *arguments, **keywords)


def _unscale(original: Callable[..., Any], self: Any, optimizer: Any) -> Any:
    if self.is_enabled() and any(is_owned(p) for group in optimizer.param_groups for p in group["params"]):
        raise scaler_refusal()
    return original(self, optimizer)


def _wrap(name: str, holder: Any, attribute: str, guard: Callable[..., Any]) -> None:
    if name in _undo:
        return
    if (original := getattr(holder, attribute, None)) is None:
        warn_unguarded(f"step_in_backward() cannot refuse what has replaced {name}")
        return

    @functools.wraps(original)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        return guard(original, *arguments, **keywords)

    setattr(holder, attribute, guarded)
    _undo[name] = functools.partial(setattr, holder, attribute, original)


def _wrap_torchs_clip(name: str) -> None:
    """Programs import these by name, so we replace the function inside torch's no_grad wrapper."""
    if name in _undo:
        return
    slot = wrapped_function_slot(getattr(torch.nn.utils, name, None))
    if slot is None:
        warn_unguarded(f"step_in_backward() cannot refuse a {name} that was imported by name")
    holder, attribute = slot or (torch.nn.utils, name)
    _wrap(name, holder, attribute, _clip)


def install() -> None:
    """Guard torch's functions, and Accelerate's if it has been imported."""
    for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
        _wrap_torchs_clip(name)
    _wrap("GradScaler.unscale_", torch.amp.GradScaler, "unscale_", _unscale)
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _wrap("Accelerator.clip_grad_norm_", accelerator, "clip_grad_norm_", _accelerates_clip)


def _uninstall_if_idle() -> None:
    while _undo and not list(_owners):
        _undo.popitem()[1]()


def add(owner: Owner) -> None:
    _owners.add(owner)
    weakref.finalize(owner, _uninstall_if_idle).atexit = False
    install()


def remove(owner: Owner) -> None:
    _owners.discard(owner)
    _uninstall_if_idle()
