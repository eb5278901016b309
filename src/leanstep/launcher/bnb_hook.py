"""Make `bitsandbytes.optim` give our classes."""

import importlib
import sys
from types import ModuleType
from typing import NoReturn

from leanstep import bnb
from leanstep.integrations.choice import OptimizerClass, optimizer_classes
from leanstep.launcher import replacements

_ALGORITHM_MODULES = "adagrad", "adam", "adamw", "ademamix", "lamb", "lars", "lion", "rmsprop", "sgd"


def _stand_for_theirs() -> dict[str, OptimizerClass]:
    classes = optimizer_classes(bnb.optim)
    for name, cls in classes.items():
        replacements.stand_for(cls, f"bitsandbytes.optim.{name}")
    return classes


def replace_classes(package: ModuleType) -> None:
    """Put our classes into the real `bitsandbytes.optim`.

    Its base classes and its manager stay. GaLore and others build their own loops on those, and our classes
    follow that manager's overrides.
    """
    submodules = (sys.modules.get(f"{package.__name__}.{name}") for name in _ALGORITHM_MODULES)
    modules = [package, *filter(None, submodules)]
    for name, cls in _stand_for_theirs().items():
        for module in modules:
            if hasattr(module, name):
                setattr(module, name, cls)


def fill_stand_in(module: ModuleType) -> None:
    """Give `optim`, and nothing else, to the empty module that stands in for bitsandbytes."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"bitsandbytes is not installed, and `leanstep run` provides only bitsandbytes.optim. "
            f"For {name}, run: pip install bitsandbytes"
        )

    _stand_for_theirs()
    for base in (bnb.optim.Optimizer1State, bnb.optim.Optimizer2State):
        replacements.stand_for(base, f"bitsandbytes.optim.optimizer.{base.__name__}")
    vars(module).update(optim=bnb.optim, __getattr__=refuse)
    sys.modules["bitsandbytes.optim"] = bnb.optim
    for name in (*_ALGORITHM_MODULES, "optimizer"):
        sys.modules[f"bitsandbytes.optim.{name}"] = importlib.import_module(f"leanstep.bnb.optim.{name}")
