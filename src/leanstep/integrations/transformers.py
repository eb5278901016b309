"""leanstep in transformers' Trainer, and in the trainers that are built on it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from leanstep.integrations.choice import OptimizerClass, find_class
from leanstep.integrations.options import clean_options, refuse_trainers_own
from leanstep.integrations.training_arguments import (
    Recipe,
    checked_recipe_for,
    keywords_from_model,
    needs_model,
    recipe_for,
)

if TYPE_CHECKING:
    from transformers import TrainingArguments

__all__ = ["optimizer_for"]


class _CurrentKeywords(Mapping[str, Any]):
    """Keyword arguments that follow `args`, which a hyperparameter search rewrites before each trial."""

    def __init__(self, args: TrainingArguments, cls: OptimizerClass | None, options: dict[str, Any]) -> None:
        self._args = args
        self._cls = cls
        self._options = options

    def _now(self) -> dict[str, Any]:
        return recipe_for(self._args, self._cls, self._options).keywords

    def __getitem__(self, name: str) -> Any:
        return self._now()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __repr__(self) -> str:
        return repr(self._now())


def _trainers_groups(args: TrainingArguments, model: Any) -> list[dict[str, Any]]:
    trainer: Any = importlib.import_module("transformers").Trainer
    decayed = set(trainer.get_decay_parameter_names(None, model))
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return [
        {"params": [param for name, param in named if name in decayed], "weight_decay": args.weight_decay},
        {"params": [param for name, param in named if name not in decayed], "weight_decay": 0.0},
    ]


def _factory(args: TrainingArguments, recipe: Recipe) -> Any:
    """Trainer hands the model to a class that is no optimizer."""

    class Factory:
        def __call__(self, model: Any, **keywords: Any) -> Any:
            keywords |= keywords_from_model(recipe, args, model)
            return recipe.cls(keywords.pop("params", None) or _trainers_groups(args, model), **keywords)

    return Factory


def optimizer_for(
    args: TrainingArguments, optimizer: str | OptimizerClass | None = None, **options: Any
) -> tuple[OptimizerClass, Any]:
    """The value for Trainer's `optimizer_cls_and_kwargs`.

    Trainer then builds the optimizer when training starts: from the final model, with any PEFT adapters, in
    its own weight decay groups, and with the learning rate, betas, eps and `optim_args` that `args` has then.
    Muon and NorMuon get the groups of `leanstep.parameter_groups` instead. With AdamWScheduleFree, every
    saved model holds the averaged weights.

    Args:
        args: The arguments that Trainer gets.
        optimizer: A class of leanstep, or its name. The default is our equivalent of `args.optim`, which for
            Trainer's own default is `leanstep.AdamW`.
        options: Further keyword arguments of the class, such as `state_bits=4`. They beat those from `args`.

    Example:
        >>> from transformers import TrainingArguments
        >>> from leanstep.integrations.transformers import optimizer_for
        >>> args = TrainingArguments(learning_rate=2e-5, adam_beta2=0.95)
        >>> cls, keywords = optimizer_for(args, state_bits=4)
        >>> cls.__name__, keywords
        ('AdamW', {'lr': 2e-05, 'betas': (0.9, 0.95), 'eps': 1e-08, 'state_bits': 4})
    """
    if not hasattr(args, "learning_rate"):
        raise TypeError(f"optimizer_for takes the TrainingArguments first, not {args!r:.80}.")
    cls = None if optimizer is None else find_class(optimizer)
    options = clean_options(options.items())
    refuse_trainers_own(options)
    recipe = checked_recipe_for(args, cls, options)
    builder = _factory(args, recipe) if needs_model(recipe) else recipe.cls
    return builder, _CurrentKeywords(args, cls, options)
