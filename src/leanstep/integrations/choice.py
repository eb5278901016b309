"""A user's choice of optimizer and options, checked before a model is loaded."""

import difflib
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

import leanstep
from leanstep import bnb

OptimizerClass = type[torch.optim.Optimizer]

_BASE_CLASSES = {"Optimizer", "Optimizer1State", "Optimizer2State"}


def optimizer_classes(module: ModuleType) -> dict[str, OptimizerClass]:
    """The optimizers among a module's public names, without the bases that have no algorithm."""
    values = {name: getattr(module, name) for name in module.__all__ if name not in _BASE_CLASSES}
    return {name: value for name, value in values.items() if _is_optimizer_class(value)}


def _is_optimizer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.optim.Optimizer)


def public_name(cls: type) -> str:
    """The dotted name of one of our classes, or of ours among its bases."""
    ours = next(base for base in cls.__mro__ if base.__module__.partition(".")[0] == "leanstep")
    package = "leanstep.bnb.optim" if ours.__module__.startswith("leanstep.bnb.") else "leanstep"
    return f"{package}.{ours.__name__}"


def find_class(optimizer: str | OptimizerClass) -> OptimizerClass:
    """The class itself, or the class of leanstep with this name in any letter case."""
    if not isinstance(optimizer, str):
        if not _is_optimizer_class(optimizer):
            raise TypeError(
                f'Give the optimizer as a class or a name, such as "AdamW", not {optimizer!r:.80}.'
            )
        return optimizer
    classes = optimizer_classes(leanstep)
    names = {name.lower(): name for name in classes}
    wanted = optimizer.strip().lower().removeprefix("leanstep.")
    if wanted not in names:
        close = difflib.get_close_matches(wanted, names, 1)
        hint = f" Did you mean {names[close[0]]}?" if close else ""
        raise ValueError(
            f"leanstep has no optimizer {optimizer!r}.{hint} It has {', '.join(sorted(classes))}."
        )
    return classes[names[wanted]]


def check_options(cls: OptimizerClass, options: Mapping[str, Any]) -> None:
    """Raise the TypeError or ValueError that the class has for these options, if any."""
    weight = torch.nn.Parameter(torch.zeros(2, 2, device="cpu"))
    keywords: dict[str, Any] = {"lr": 1e-3, **options}  # bitsandbytes' SGD has no default
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real optimizer will give them
        cls([weight], **keywords)


def check_choice(optimizer: str | None, options: Mapping[str, Any]) -> None:
    """Check options against the named class or, without a name, against each that a trainer may ask for."""
    if optimizer is not None:
        check_options(find_class(optimizer), options)
        return
    if not options:
        return
    errors: list[Exception] = []
    candidates: list[OptimizerClass] = [leanstep.AdamW, *optimizer_classes(bnb.optim).values()]
    for cls in candidates:
        try:
            check_options(cls, options)
        except (TypeError, ValueError) as error:
            errors.append(error)
        else:
            return
    # A ValueError comes from a class that knows the option, so it is the one that says what is wrong.
    raise next((error for error in errors if isinstance(error, ValueError)), errors[0])
