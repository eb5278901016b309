"""A user's choice of optimizer and options, checked before a model is loaded."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

import leanstep
from leanstep import bnb

OptimizerClass = type[torch.optim.Optimizer]

_SET_BY_TRAINER = {"lr": "learning rate", "weight_decay": "weight decay"}
"""Trainers write these into their parameter groups, where they beat the constructor's."""


def optimizer_classes(module: ModuleType) -> dict[str, OptimizerClass]:
    """The optimizers among a module's public names."""
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if _is_optimizer_class(value)}


def _is_optimizer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.optim.Optimizer)


def find_class(optimizer: str | OptimizerClass) -> OptimizerClass:
    """The class itself, or the class of leanstep with this name in any letter case."""
    if not isinstance(optimizer, str):
        if not _is_optimizer_class(optimizer):
            raise TypeError(f'Give the optimizer as a class or a name, such as "AdamW", not {optimizer!r:.80}.')
        return optimizer
    classes = optimizer_classes(leanstep)
    names = {name.lower(): name for name in classes}
    wanted = optimizer.strip().lower().removeprefix("leanstep.")
    if wanted not in names:
        close = difflib.get_close_matches(wanted, names, 1)
        hint = f" Did you mean {names[close[0]]}?" if close else ""
        raise ValueError(f"leanstep has no optimizer {optimizer!r}.{hint} It has {', '.join(sorted(classes))}.")
    return classes[names[wanted]]


def clean_options(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The options under their keywords: "State-Bits" becomes "state_bits"."""
    options = {}
    for key, value in pairs:
        name = key.strip().lower().replace("-", "_")
        if name in _SET_BY_TRAINER:
            raise ValueError(f"{name} comes from the trainer. Set the trainer's own {_SET_BY_TRAINER[name]}.")
        if name in options:
            raise ValueError(f"{name} is given twice. Keep one.")
        options[name] = value
    return options


def parse_options(settings: Iterable[str]) -> dict[str, Any]:
    """Options from texts of the form key=value. The values stay text, which every optimizer accepts."""
    pairs = []
    for setting in settings:
        key, _, value = setting.partition("=")
        if not (key.strip() and value.strip()):
            raise ValueError(f"{setting!r} is not of the form key=value. Write it as in state_bits=4.")
        pairs.append((key, value.strip()))
    return clean_options(pairs)


def check_options(cls: OptimizerClass, options: Mapping[str, Any]) -> None:
    """Raise the TypeError or ValueError that the class has for these options, if any."""
    weight = torch.nn.Parameter(torch.zeros(2, 2, device="cpu"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real optimizer will give them
        cls([weight], **options)


def check_choice(optimizer: str | None, options: Mapping[str, Any]) -> None:
    """Check options against the named class or, without a name, against each that a trainer may ask for."""
    if optimizer is not None:
        check_options(find_class(optimizer), options)
        return
    if not options:
        return
    errors: list[Exception] = []
    for cls in (leanstep.AdamW, *optimizer_classes(bnb.optim).values()):
        try:
            check_options(cls, options)
        except (TypeError, ValueError) as error:
            errors.append(error)
        else:
            return
    # A ValueError comes from a class that knows the option, so it is the one that says what is wrong.
    raise next((error for error in errors if isinstance(error, ValueError)), errors[0])
