"""Imports point one way, and only `_compat` and `llvm` touch the internals of torch and CPython."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "leanstep"
FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))

LAYERS = [
    {"__main__"},
    {"cli"},
    {"launcher"},
    {"integrations"},
    {"bnb"},
    {"__init__"},
    {"analysis", "estimation", "testing"},
    {"param_groups", "optimizers"},
    {"engine"},
    {"checkpoint", "backends"},
    {"state"},
    {"rule", "codecs"},
    {"_compat"},
    {"llvm"},
]
"""A part of the package may import itself and the lines below its own."""
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
MAY_TOUCH_INTERNALS = {"_compat", "llvm"}

PRIVATE_NAMES = {
    *("_version", "_is_zerotensor", "_values", "_indices", "_cdata", "__torch_dispatch__", "FakeTensor"),
    *("_fsdp_flattened", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"),
    *("_execution_engine", "queue_callback", "hooks_dict_ref", "unserializable_hook", "found_inf", "cudart"),
    *("ParamsT", "StateDict", "__closure__", "cell_contents", "f_locals", "f_back", "_getframe"),
}


def part_of(file):
    return file.split("/")[0].removesuffix(".py")


PARTS = {*DEPTH, *map(part_of, FILES)}


def imports(tree, file):
    """For each import in a file: its line, the full dotted name, and a local name with its meaning."""
    package = ".".join(["leanstep", *file.split("/")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.split(".")[0]
                yield node.lineno, alias.name, (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{module}.{alias.name}"
                yield node.lineno, name, (alias.asname or alias.name, name)


def wrong_imports(source, file):
    own = part_of(file)
    if own not in DEPTH:
        return [f"{file}: {own} is in no layer"]
    found = []
    for line, name, _ in imports(ast.parse(source), file):
        top, other, *_ = [*name.split("."), None]
        other = other if other in PARTS else "__init__"  # the package itself, or one of its public names
        if top == "leanstep" and other != own and DEPTH.get(other, -1) <= DEPTH[own]:
            found.append(f"{file}:{line}: {own} may not import {name}")
    return found


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def is_internal(name):
    top, *rest = name.split(".")
    if top == "torch":
        return any(is_private(word) or word in PRIVATE_NAMES for word in rest)
    return top == "ctypes" or is_private(top) or name == "sys._getframe"


def dotted(node, meanings):
    """The full name of `a.b.c`, where `a` may have been imported. Any other start reads as "?"."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value, meanings)}.{node.attr}"
    return meanings.get(node.id, "?") if isinstance(node, ast.Name) else "?"


def private_uses(source, file):
    if part_of(file) in MAY_TOUCH_INTERNALS:
        return []
    tree = ast.parse(source)
    imported = list(imports(tree, file))
    meanings = {"self": "self", **dict(binding for _, _, binding in imported)}
    found = {line: name for line, name, _ in imported if is_internal(name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            name = dotted(node, meanings)
            is_ours = name == f"self.{node.attr}" or name.startswith("leanstep.")
            if is_internal(name) or (node.attr in PRIVATE_NAMES and not is_ours):
                found.setdefault(node.lineno, ast.unparse(node))
        elif isinstance(node, ast.Constant) and node.value in PRIVATE_NAMES:  # as for getattr
            found.setdefault(node.lineno, repr(node.value))
    return [f"{file}:{line}: {name} belongs in _compat" for line, name in sorted(found.items())]


@pytest.mark.parametrize("check", [wrong_imports, private_uses])
def test_the_package_has_no(check):
    assert "engine/backward.py" in FILES
    found = [problem for file in FILES for problem in check((PACKAGE / file).read_text("utf-8"), file)]
    assert not found, "\n".join(["", *found])


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("state/a.py", "import leanstep.engine"),
        ("state/a.py", "import os, leanstep.engine.step as step"),
        ("state/a.py", "from leanstep.engine.step import run"),
        ("state/a.py", "from leanstep import codecs, engine"),
        ("state/a.py", "from ..engine import step"),
        ("state/__init__.py", "from .. import engine"),
        ("backends/cpu/a.py", "from ...engine.step import *"),
        ("state/a.py", "class A:\n def f(self):\n  from leanstep import engine"),
        ("state/a.py", "if TYPE_CHECKING:\n import leanstep.engine"),
        ("analysis/a.py", "import leanstep"),
        ("analysis/a.py", "from leanstep import AdamW"),
        ("param_groups.py", "from . import optimizers"),
        ("checkpoint/a.py", "from leanstep import backends"),
        ("backends/a.py", "from leanstep import checkpoint"),
        ("rule/a.py", "from leanstep import codecs"),
        ("llvm/a.py", "from leanstep._compat import callers"),
        ("__init__.py", "from leanstep import bnb"),
        ("unplanned/a.py", ""),
    ],
)
def test_a_planted_import_is_caught(file, source):
    assert len(wrong_imports(source, file)) == 1


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._foreach_mul_(a, 2)",
        "import torch.nn\ntorch._C._anything()",
        "import torch as t\nt.nn.utils._anything",
        "import torch.distributed as dist\ndist._anything",
        "from torch import Tensor\nTensor._anything",
        "import torch._dynamo",
        "from torch._subclasses import anything",
        "from torch import _C",
        "from torch.optim.optimizer import ParamsT",
        "import ctypes",
        "import _signal",
        "def f():\n from ctypes.util import find_library",
        "tensor._version",
        "self.tensor._version",
        "grads[0].coalesce()._values()",
        "getattr(param, '_fsdp_flattened', False)",
    ],
)
def test_a_planted_private_use_is_caught_outside_compat_and_llvm(source):
    assert len(private_uses(source, "engine/a.py")) == 1
    assert not private_uses(source, "_compat/a.py") + private_uses(source, "llvm/a.py")


def test_what_is_allowed_passes():
    source = """
from __future__ import annotations
import torch, leanstep.state.tensors
from . import step
from .. import codecs
from leanstep._compat import torch_private
from leanstep._compat.torch_private import ParamsT
torch.__version__, self._version, array.ctypes.data, spec._replace(), torch_private.StateDict
"""
    assert not wrong_imports(source, "engine/a.py") + private_uses(source, "engine/a.py")
    assert not wrong_imports("import leanstep\nfrom leanstep import AdamW", "cli/a.py")
