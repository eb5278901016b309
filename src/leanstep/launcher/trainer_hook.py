"""Make transformers' Trainer build our optimizers."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from leanstep.integrations.choice import find_class
from leanstep.integrations.training_arguments import MEMORY_SAVING, optim_name, recipe_for
from leanstep.launcher import replacements, report
from leanstep.launcher.settings import Settings


def _cannot_hook(reason: str) -> SystemExit:
    version = getattr(sys.modules["transformers"], "__version__", "")
    return SystemExit(
        f"leanstep run: cannot hook the Trainer of transformers {version}: {reason}. Update leanstep, or build "
        "the optimizer in your script and pass it to Trainer."
    )


def patch_trainer(module: ModuleType) -> None:
    """Wrap the method that reads `optim`, which trainers that form their own groups call too."""
    trainer: Any = getattr(module, "Trainer", None)
    chooser = inspect.getattr_static(trainer, "get_optimizer_cls_and_kwargs", None)
    if not (isinstance(chooser, staticmethod) and hasattr(trainer, "create_optimizer")):
        raise _cannot_hook("it lacks create_optimizer or the static method get_optimizer_cls_and_kwargs")
    settings = Settings.inherited()
    trainer.get_optimizer_cls_and_kwargs = staticmethod(_choosing_ours(chooser.__func__, settings))
    trainer.create_optimizer = _checking_result(trainer.create_optimizer, settings)


def _is_to_replace(args: Any, settings: Settings) -> bool:
    return settings.optimizer is not None or optim_name(args) in MEMORY_SAVING


def _choosing_ours(choose: Any, settings: Settings) -> Any:
    @functools.wraps(choose)
    def get_optimizer_cls_and_kwargs(args: Any, *others: Any, **keywords: Any) -> Any:
        if not _is_to_replace(args, settings):
            report.say(f"optim={optim_name(args)} stays as it is. To replace it, add: --optimizer AdamW")
            return choose(args, *others, **keywords)
        cls = None if settings.optimizer is None else find_class(settings.optimizer)
        recipe = recipe_for(args, cls, settings.options)
        replacements.expect(recipe.cls, f"optim={optim_name(args)}")
        return recipe

    return get_optimizer_cls_and_kwargs


def _checking_result(create: Any, settings: Settings) -> Any:
    @functools.wraps(create)
    def create_optimizer(self: Any, *values: Any, **keywords: Any) -> Any:
        is_given = self.optimizer is not None or getattr(self, "optimizer_cls_and_kwargs", None) is not None
        result = create(self, *values, **keywords)
        if not _is_to_replace(self.args, settings) or replacements.is_replacement(self.optimizer):
            return result
        name = type(self.optimizer).__name__
        if not is_given:
            raise _cannot_hook(f"it built {name} without asking get_optimizer_cls_and_kwargs")
        if settings.optimizer is not None:
            raise replacements.chosen_by_command(name)
        return result

    return create_optimizer
