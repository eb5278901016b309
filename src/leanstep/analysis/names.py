"""Recognize a parameter by its name, whatever wrappers are around the model or its layers."""

import glob
from collections import defaultdict
from collections.abc import Iterable

from leanstep._compat.torch_private import MODULE_WRAPPERS

WRAPPERS = *MODULE_WRAPPERS, "_forward_module", "module"
"""What torch.compile, activation checkpointing, FSDP, Lightning Fabric and DDP add to a name."""


def unwrapped(name: str) -> str:
    *modules, last = name.split(".")
    return ".".join([*(module for module in modules if module not in WRAPPERS), last])


def fully_wrapped(name: str) -> str:
    return ".".join(".".join([*WRAPPERS, part]) for part in unwrapped(name).split("."))


def pattern(name: str) -> str:
    """A pattern that matches the name with wrappers anywhere in it."""
    return "*" + ".*".join(map(glob.escape, unwrapped(name).split(".")))


def keys(names: Iterable[str]) -> dict[str, tuple[str, int]]:
    """For each name of a model, a key that wrappers do not change.

    A model may have a layer of its own called "module". Names that differ only by that are numbered.
    """
    alike = defaultdict(list)
    for name in sorted(set(names), key=lambda name: (name.split(".").count("module"), name)):
        alike[unwrapped(name)].append(name)
    return {name: (plain, number) for plain, group in alike.items() for number, name in enumerate(group)}
