"""Runs at the start of each Python process under `leanstep run`, which puts this folder on PYTHONPATH.

The process may have no use for torch, or belong to another Python that lacks leanstep. So this file imports
only the standard library until one of the modules in HOOKS is imported.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HOOKS = {
    "bitsandbytes.optim": ("leanstep.launcher.bnb_hook", "replace_classes"),
    "transformers.trainer": ("leanstep.launcher.trainer_hook", "patch_trainer"),
}
"""The function that gets each module once it has been imported."""
STAND_IN_HOOK = ("leanstep.launcher.bnb_hook", "fill_stand_in")
"""The function that fills an empty module, which stands in for bitsandbytes where that is not installed."""


def call_hook(hook: tuple[str, str], module: ModuleType) -> None:
    home, name = hook
    try:
        function = getattr(importlib.import_module(home), name)
    except ImportError as error:
        # Trainers catch an ImportError, and go on with another optimizer.
        raise SystemExit(
            f"leanstep run: {sys.executable} cannot import leanstep ({error}). Install it for that Python."
        ) from None
    function(module)


class HookLoader:
    """Loads a module with its usual loader, and then calls its hook."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self.loader
        module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        call_hook(HOOKS[module.__name__], module)


class StandInLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        call_hook(STAND_IN_HOOK, module)


def stand_in_spec() -> ModuleSpec | None:
    """A Python without leanstep gets the ImportError that it would get anyway."""
    loader: Any = StandInLoader()
    has_leanstep = "leanstep" in sys.modules or importlib.util.find_spec("leanstep")
    return ModuleSpec("bitsandbytes", loader, is_package=True) if has_leanstep else None


class Finder:
    """Stands first among the import system's finders, and asks the others."""

    def __init__(self) -> None:
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Other tools' finders also ask all the rest, and so come back here.
        if name not in (*HOOKS, "bitsandbytes") or name in self.searching:
            return None
        self.searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec: Any = next(filter(None, specs), None)
        finally:
            self.searching.remove(name)
        if name == "bitsandbytes":
            return spec or stand_in_spec()
        if spec:
            spec.loader = HookLoader(spec.loader)
        return spec


def hide_stand_in() -> None:
    """Make `find_spec` deny the stand-in. PEFT and others take a spec to mean that the layers are there."""
    find_spec = importlib.util.find_spec

    @functools.wraps(find_spec)
    def find_installed_spec(name: str, package: str | None = None) -> ModuleSpec | None:
        spec = find_spec(name, package)
        return None if isinstance(getattr(spec, "loader", None), StandInLoader) else spec

    importlib.util.find_spec = find_installed_spec


def run_next_sitecustomize() -> None:
    """Leave the path as it would be without `leanstep run`, and run the file that this one hides."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


sys.meta_path.insert(0, Finder())
hide_stand_in()
for imported in HOOKS.keys() & sys.modules.keys():  # by a .pth file, which runs earlier
    call_hook(HOOKS[imported], sys.modules[imported])
run_next_sitecustomize()
