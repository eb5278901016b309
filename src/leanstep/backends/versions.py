"""What a report of a fault must name: the versions of the libraries, and the device."""

import platform
import sys
from importlib import metadata

import torch


def _version(package: str) -> str | None:
    """A build of Triton may be installed under another name, so a loaded module knows best."""
    try:
        return getattr(sys.modules.get(package), "__version__", None) or metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    """None stands for a library that is not installed."""
    found = {package: _version(package) for package in ("leanstep", "torch", "triton", "numba")}
    runtimes = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return found | {name: x for name, x in runtimes.items() if x} | {"python": platform.python_version()}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    if device.type == "cpu":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return platform.machine()


def summary(device: torch.device) -> str:
    installed = ", ".join(f"{name} {version}" for name, version in versions().items() if version)
    return f"{device} ({hardware(device)}) with {installed}"
