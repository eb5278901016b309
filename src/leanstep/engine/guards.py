"""While gradients are freed in backward, make the functions that would clip or unscale them raise.

Each would find no gradients, do nothing, and say nothing. The originals return when the last guard is gone.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor


class Owner(Protocol):
    """Something that frees gradients."""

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
    """The parameters as a list. An empty one is what a filter for those with gradients leaves."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if any(map(is_owned, params)) or (not params and any(owner._has_freed_gradients() for owner in _owners)):
        raise refusal(
            "has used and freed the gradients before clip_grad_norm_ or clip_grad_value_ can see them. "
            "Do not clip (in Trainer, set max_grad_norm=0)"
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
    """It drops parameters without gradients before torch sees them. Trainer asks it for the norm with inf."""
    params = parameters if max_norm == math.inf else _unless_freed(parameters)
    return original(self, params, max_norm, *arguments, **keywords)


def _unscale(original: Callable[..., Any], self: Any, optimizer: Any) -> Any:
    if self.is_enabled() and any(is_owned(p) for group in optimizer.param_groups for p in group["params"]):
        raise scaler_refusal()
    return original(self, optimizer)


def _wrap(name: str, holder: Any, attribute: str, guard: Callable[..., Any]) -> None:
    if name in _undo:
        return
    original = getattr(holder, attribute)

    @functools.wraps(original)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        return guard(original, *arguments, **keywords)

    setattr(holder, attribute, guarded)
    _undo[name] = functools.partial(setattr, holder, attribute, original)


def _wrap_torchs_clip(name: str) -> None:
    """Programs import these by name, so we replace the function inside torch's no_grad wrapper."""
    function = getattr(torch.nn.utils, name)
    inner = getattr(function, "__wrapped__", None)
    cells = [cell for cell in getattr(function, "__closure__", None) or () if cell.cell_contents is inner]
    if cells:
        _wrap(name, cells[0], "cell_contents", _clip)
    else:
        _wrap(name, torch.nn.utils, name, _clip)


def install() -> None:
    """Guard what is loaded by now."""
    for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
        _wrap_torchs_clip(name)
    _wrap("unscale_", torch.amp.GradScaler, "unscale_", _unscale)
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _wrap("accelerate", accelerator, "clip_grad_norm_", _accelerates_clip)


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
