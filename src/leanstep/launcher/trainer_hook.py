"""Make transformers' Trainer build our optimizers."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from leanstep.integrations.choice import find_class
from leanstep.integrations.options import TRAINERS_OWN
from leanstep.integrations.training_arguments import MEMORY_SAVING, checked_recipe_for, optim_name
from leanstep.launcher import replacements, report
from leanstep.launcher.settings import Settings

_CHOOSER = "get_optimizer_cls_and_kwargs"
"""The method that reads `optim`. Trainers that form their own groups call it too."""


def patch_trainer(module: ModuleType) -> None:
    trainer: Any = getattr(module, "Trainer", None)
    chooser = inspect.getattr_static(trainer, _CHOOSER, None)
    if not (isinstance(chooser, staticmethod) and hasattr(trainer, "create_optimizer")):
        raise _cannot_hook(f"it lacks create_optimizer or the static method {_CHOOSER}")
    settings = Settings.inherited()
    choose = _choosing_ours(chooser.__func__, settings)
    setattr(trainer, _CHOOSER, staticmethod(choose))
    trainer.create_optimizer = _checking_result(trainer.create_optimizer, choose, settings)
    if settings.options.keys() & TRAINERS_OWN.keys():
        trainer.__init__ = _setting_arguments(trainer.__init__, settings)


def _cannot_hook(reason: str) -> SystemExit:
    version = getattr(sys.modules["transformers"], "__version__", "")
    return SystemExit(
        f"leanstep run: cannot hook the Trainer of transformers {version}: {reason}. Update leanstep, or "
        "build the optimizer in your script and pass it to Trainer."
    )


def _is_to_replace(args: Any, settings: Settings) -> bool:
    return settings.optimizer is not None or optim_name(args) in MEMORY_SAVING


def _choosing_ours(choose: Any, settings: Settings) -> Any:
    @functools.wraps(choose)
    def get_optimizer_cls_and_kwargs(args: Any, *others: Any, **keywords: Any) -> Any:
        original = f"optim={optim_name(args)}"
        if not _is_to_replace(args, settings):
            report.say(f"{original} stays as it is. To replace it, add --optimizer, as in --optimizer AdamW.")
            return choose(args, *others, **keywords)
        cls = None if settings.optimizer is None else find_class(settings.optimizer)
        try:
            with replacements.unwatched():
                recipe = checked_recipe_for(args, cls, settings.options, keywords.get("model", *others[:1]))
        except (TypeError, ValueError) as error:
            raise SystemExit(f"leanstep run: cannot replace {original}. {error}") from None
        replacements.expect(recipe.cls, original)
        return recipe

    return get_optimizer_cls_and_kwargs


def _checking_result(create: Any, choose: Any, settings: Settings) -> Any:
    """A release that chooses elsewhere must not train on with another optimizer."""

    @functools.wraps(create)
    def create_optimizer(self: Any, *values: Any, **keywords: Any) -> Any:
        is_trainers_choice = (
            self.optimizer is None
            and getattr(self, "optimizer_cls_and_kwargs", None) is None
            and getattr(self, _CHOOSER) is choose
        )
        result = create(self, *values, **keywords)
        if not _is_to_replace(self.args, settings) or replacements.is_replacement(self.optimizer):
            return result
        name = type(self.optimizer).__name__
        if is_trainers_choice:
            raise _cannot_hook(f"it built {name} without asking {_CHOOSER}")
        if settings.optimizer is not None:
            raise replacements.chosen_by_command(name)
        return result

    return create_optimizer


def _setting_arguments(construct: Any, settings: Settings) -> Any:
    """Trainer's groups and schedule take the learning rate and the weight decay from its arguments."""

    @functools.wraps(construct)
    def __init__(self: Any, *values: Any, **keywords: Any) -> None:
        construct(self, *values, **keywords)
        if _is_to_replace(self.args, settings):
            for name in settings.options.keys() & TRAINERS_OWN.keys():
                setattr(self.args, TRAINERS_OWN[name], float(settings.options[name]))

    return __init__
