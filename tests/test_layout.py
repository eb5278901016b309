"""Imports point one way."""

import re
from pathlib import Path

import leanstep

LAYERS = [
    "rules codes sharding tensors",
    "schema",
    "backends placement",
    "checkpoint",
    "optimizers",
    "groups",
]
LAYERS += ["analysis", "__init__ __version__", "bnb cli", "__main__"]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def test_a_module_imports_only_from_its_own_package_and_lower_layers():
    root = Path(leanstep.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        text = path.read_text(encoding="utf-8")
        for name in re.findall(r"^\s*from leanstep(?:\.| import )(\w+)", text, re.M):
            assert name == own or HEIGHTS[name] < HEIGHTS[own], f"{path} imports {name}"
