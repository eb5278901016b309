"""Back ends run a rule over a batch of tensors. The fast ones are imported when first needed."""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from torch import OutOfMemoryError
from torch import device as Device

from leanstep._compat.tensor_memory import Digest
from leanstep.backends import self_check, versions
from leanstep.backends.base import KERNEL_DTYPES, Backend, Inputs, KernelSpec, Runner, Tensors, Unusable

__all__ = ["NAMES", "Inputs", "KernelSpec", "Runner", "Tensors", "get", "load_tensor_digest", "select"]

NAMES = ("auto", "triton", "numba", "torch")

_MODULES = {"triton": "triton", "numba": "cpu", "torch": "reference"}
_NATIVE = {"cuda": "triton", "cpu": "numba"}
_CURES = {
    "triton": "Triton needs a C compiler and Python's headers: on Debian or Ubuntu, run `apt install gcc "
    "python3-dev`. If it is not installed, run `pip install triton`, or on Windows install a build of it "
    "such as triton-windows.",
    "numba": "Check that Numba is installed, in a version for this Python and NumPy: `pip install -U numba`.",
}
_SLOWER = 'leanstep is using its far slower torch back end; backend="torch" silences this warning.'

_selected: dict[tuple[str, KernelSpec, Device], str] = {}
_trusted: set[tuple[str, Device]] = set()
"""The Triton kernels whose self-check is behind them."""


class Failure(NamedTuple):
    """Why backend="auto" has fallen back to torch."""

    backend: str
    is_mismatch: bool
    cause: str


failures: dict[tuple[KernelSpec, Device], Failure] = {}


@functools.cache
def get(name: str) -> Backend:
    """The back end of this name."""
    return cast(Backend, importlib.import_module(f"{__name__}.{_MODULES[name]}"))


@functools.cache
def load_tensor_digest() -> Callable[..., Digest | None]:
    """A quick way to describe many tensors. It may always answer None, and does if Numba cannot load."""
    try:
        from leanstep._compat.tensor_digest import tensor_digest

        tensor_digest(Tensors([], [], []))
    except Exception:  # imports and compilers fail with any type of exception
        return lambda tensors, anywhere=False: None
    return tensor_digest


def _load(name: str, spec: KernelSpec, device: Device) -> str | None:
    """Make a back end ready for a batch, or say why it is not meant for it."""
    if name != "torch" and not (spec.weights in KERNEL_DTYPES and spec.grads in KERNEL_DTYPES):
        return f"it takes float32, bfloat16 and float16, not {spec.weights} with {spec.grads} gradients"
    if name != "torch" and (books := [x.codec.name for x in spec.layout if x.codec.per_tensor]):
        return f"it has no kernel for the code {books[0]}"
    backend = get(name)
    if obstacle := backend.obstacle(spec, device):
        return obstacle
    backend.load(spec, device)
    if name == "triton" and (spec.key, device) not in _trusted:
        if self_check.is_enabled():
            self_check.run(backend, spec, device)
        _trusted.add((spec.key, device))
    return None


def _explain(name: str, error: Exception, device: Device) -> str:
    """Why a back end cannot be used, and the cure."""
    if isinstance(error, self_check.Mismatch):
        return (
            f"A {name} kernel failed its self-check against the torch back end ({error}) on "
            f"{versions.summary(device)}. It has not touched your weights or state. Try another version of "
            "Triton, and report this with the output of `leanstep check`."
        )
    if isinstance(error, Unusable):
        return f"The {name} back end {error}."
    return f"The {name} back end failed to load ({type(error).__name__}: {error}). {_CURES[name]}"


def was_selected(choice: str, specs: Sequence[KernelSpec], device: Device) -> bool:
    """Whether `select` has nothing left to compile or to check for these passes."""
    last = _selected.get((choice, specs[-1], device))
    return "torch" in (choice, last) or all((choice, spec, device) in _selected for spec in specs)


def select(choice: str, spec: KernelSpec, device: Device) -> str:
    """The name of the back end that will run a pass, with its kernels loaded and checked."""
    name = _select(choice, spec, device)
    _selected[choice, spec, device] = name
    return name


def _select(choice: str, spec: KernelSpec, device: Device) -> str:
    automatic = choice == "auto"
    if automatic and (spec, device) in failures:
        return "torch"
    name = _NATIVE.get(device.type, "torch") if automatic else choice
    if name != "torch" and (reason := spec.why_not_fused()):
        if (choice, spec, device) not in _selected:
            warnings.warn(f"leanstep has no kernel for {reason}. {_SLOWER}", RuntimeWarning, stacklevel=2)
        return "torch"
    try:
        obstacle = _load(name, spec, device)
    except OutOfMemoryError:  # it says nothing of the kernels, and the program may try again
        raise
    except Exception as error:  # imports, compilers and drivers fail with any type of exception
        cause = _explain(name, error, device)
        if not automatic:
            raise RuntimeError(f'{cause} To go on without it, pass backend="auto" or "torch".') from error
        failure = Failure(name, isinstance(error, self_check.Mismatch), cause)
        is_news = all(known[:2] != failure[:2] for known in failures.values())
        failures[spec, device] = failure
        if is_news:
            warnings.warn(f"{cause} {_SLOWER}", RuntimeWarning, stacklevel=2)
        return "torch"
    if obstacle and not automatic:
        raise RuntimeError(
            f'backend="{name}" cannot step these parameters: {obstacle}. Pass backend="auto" or "torch".'
        )
    return "torch" if obstacle else name
