"""Back ends run a rule over a batch of tensors. The fast ones are imported when first needed."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import cast

import torch

from leanstep.backends.base import KERNEL_DTYPES, Backend, Inputs, Recipe, Runner, Tensors

__all__ = ["NAMES", "Inputs", "Recipe", "Runner", "Tensors", "get", "glancer", "select"]

NAMES = ("auto", "triton", "numba", "torch")

_NATIVE = {"cuda": "triton", "cpu": "numba"}
_warned: set[str] = set()
_failed: set[tuple[Recipe, torch.device]] = set()


def get(name: str) -> Backend:
    """The back end of this name."""
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def glancer() -> Callable[[Tensors], bytes | None]:
    """A quick way to describe many tensors. It may always answer None, and does if Numba cannot load."""
    try:
        from leanstep.backends.numba.glance import glance

        glance(Tensors([], [], []))
    except Exception:  # imports and compilers fail with any type of exception
        return lambda tensors: None
    return glance


def _load(name: str, recipe: Recipe, device: torch.device) -> str | None:
    """Make a back end ready for a batch, or say why it is not meant for it."""
    if name != "torch" and not (recipe.weights in KERNEL_DTYPES and recipe.grads in KERNEL_DTYPES):
        return f"it takes float32, bfloat16 and float16, not {recipe.weights} with {recipe.grads} gradients"
    backend = get(name)
    obstacle = backend.obstacle(recipe, device)
    if obstacle is None:
        backend.load(recipe, device)
    return obstacle


def select(choice: str, recipe: Recipe, device: torch.device) -> str:
    """The name of the back end that will step a batch, with its kernels loaded."""
    automatic = choice == "auto"
    if automatic and (recipe, device) in _failed:
        return "torch"
    name = _NATIVE.get(device.type, "torch") if automatic else choice
    cure = 'Pass backend="auto" or backend="torch".'
    try:
        obstacle = _load(name, recipe, device)
    except Exception as error:  # imports, compilers and drivers fail with any type of exception
        cause = f"The {name} back end failed to load ({type(error).__name__}: {error})."
        if not automatic:
            raise RuntimeError(f"{cause} {cure}") from error
        _failed.add((recipe, device))
        if name not in _warned:
            _warned.add(name)
            advice = 'leanstep is using its slower torch back end; backend="torch" silences this warning.'
            warnings.warn(f"{cause} {advice}", RuntimeWarning, stacklevel=2)
        return "torch"
    if obstacle and not automatic:
        raise RuntimeError(f'backend="{name}" cannot step these parameters: {obstacle}. {cure}')
    return "torch" if obstacle else name
