"""Turn transformers' TrainingArguments into one of our classes and its keyword arguments."""

import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import leanstep
from leanstep import bnb
from leanstep.checkpoint import torchao
from leanstep.integrations.choice import OptimizerClass, check_options
from leanstep.integrations.options import parse_options, refuse_trainers_own


class Recipe(NamedTuple):
    """The two things that Trainer builds an optimizer from."""

    cls: OptimizerClass
    keywords: dict[str, Any]


MEMORY_SAVING = {
    "adamw_8bit": Recipe(bnb.optim.AdamW, {"optim_bits": 8}),
    "adamw_bnb_8bit": Recipe(bnb.optim.AdamW, {"optim_bits": 8}),
    "paged_adamw_8bit": Recipe(bnb.optim.AdamW, {"optim_bits": 8, "is_paged": True}),
    "paged_adamw_32bit": Recipe(bnb.optim.AdamW, {"is_paged": True}),
    "ademamix": Recipe(bnb.optim.AdEMAMix, {}),
    "ademamix_8bit": Recipe(bnb.optim.AdEMAMix, {"optim_bits": 8}),
    "paged_ademamix_8bit": Recipe(bnb.optim.AdEMAMix, {"optim_bits": 8, "is_paged": True}),
    "paged_ademamix_32bit": Recipe(bnb.optim.AdEMAMix, {"is_paged": True}),
    "lion_8bit": Recipe(bnb.optim.Lion, {"optim_bits": 8}),
    "lion_32bit": Recipe(bnb.optim.Lion, {}),
    "paged_lion_8bit": Recipe(bnb.optim.Lion, {"optim_bits": 8, "is_paged": True}),
    "paged_lion_32bit": Recipe(bnb.optim.Lion, {"is_paged": True}),
    "rmsprop_bnb": Recipe(bnb.optim.RMSprop, {}),
    "rmsprop_bnb_8bit": Recipe(bnb.optim.RMSprop, {"optim_bits": 8}),
    "rmsprop_bnb_32bit": Recipe(bnb.optim.RMSprop, {}),
    "adamw_torch_8bit": Recipe(leanstep.AdamW, {"state_bits": 8, "weight_rounding": "nearest"}),
    "adamw_torch_4bit": Recipe(leanstep.AdamW, {"state_bits": 4, "weight_rounding": "nearest"}),
}
"""Our equivalents of the values of `optim` that name bitsandbytes' and torchao's optimizers."""

_EQUIVALENTS = {
    **MEMORY_SAVING,
    "adamw_torch": Recipe(leanstep.AdamW, {}),
    "adamw_torch_fused": Recipe(leanstep.AdamW, {}),
    "adafactor": Recipe(leanstep.FairseqAdafactor, {}),
    "schedule_free_adamw": Recipe(leanstep.AdamWScheduleFree, {}),
    "sgd": Recipe(leanstep.SGD, {}),
    "adagrad": Recipe(leanstep.Adagrad, {}),
    "rmsprop": Recipe(leanstep.RMSprop, {}),
}

_SUPERSEDES = {"state_bits": "optim_bits", "offload": "is_paged"}
"""A class of `leanstep.bnb` warns if it gets both names of a pair."""

_ADAM_KEYWORDS = {"betas": "eps", "adam_betas": "adam_eps"}
"""What a class may call Adam's betas, and what it then calls eps."""

_ROUNDINGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], "stochastic"),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], "nearest"),
}
"""Our `weight_rounding` for each value that Trainer takes for torchao's `bf16_stochastic_round`."""


def optim_name(args: Any) -> str:
    """`args.optim` as text. TrainingArguments makes it an enum, but it can be assigned a string later."""
    return str(getattr(args.optim, "value", args.optim))


def recipe_for(args: Any, cls: OptimizerClass | None, options: Mapping[str, Any]) -> Recipe:
    """The recipe for `cls` or, if that is None, for our equivalent of `args.optim`.

    `options` beat `args.optim_args`, which beat the other arguments. Weight decay is left to the groups.
    """
    base = Recipe(cls, {}) if cls else _equivalent(optim_name(args))
    keywords = {"lr": args.learning_rate, **_adam_keywords(args, base.cls), **base.keywords}
    if issubclass(base.cls, leanstep.FairseqAdafactor):  # as Trainer builds its own
        keywords |= {"scale_parameter": False, "relative_step": False}
    if issubclass(base.cls, leanstep.AdamWScheduleFree):
        keywords["warmup_steps"] = int(args.warmup_steps)  # a fraction is for the scheduler alone
    given = {**_optim_args(args.optim_args or "", keywords), **options}
    for name in given.keys() & _SUPERSEDES.keys():
        keywords.pop(_SUPERSEDES[name], None)
    return Recipe(base.cls, {**keywords, **given})


def checked_recipe_for(
    args: Any, cls: OptimizerClass | None, options: Mapping[str, Any], model: Any = None
) -> Recipe:
    """As `recipe_for`, but raise the TypeError or ValueError that the class has for the keywords.

    Every way into Trainer comes here, so this also readies it to resume from torchao's checkpoints.
    """
    torchao.allow_loading()
    try:
        recipe = recipe_for(args, cls, options)
        check_options(*recipe)
    except (TypeError, ValueError) as error:
        if not args.optim_args:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"With optim_args={args.optim_args!r}: {error}") from None
    if issubclass(recipe.cls, leanstep.Prodigy) and recipe.keywords["lr"] < 0.01:
        warnings.warn(
            f"Prodigy finds its own step size, and learning_rate={recipe.keywords['lr']} all but stops it. "
            "Set learning_rate=1.",
            stacklevel=2,
        )
    if model is None:
        return recipe
    return Recipe(recipe.cls, {**recipe.keywords, **keywords_from_model(recipe, args, model)})


def needs_model(recipe: Recipe) -> bool:
    return _needs_muon_groups(recipe) or issubclass(recipe.cls, leanstep.AdamWScheduleFree)


def keywords_from_model(recipe: Recipe, args: Any, model: Any) -> dict[str, Any]:
    if _needs_muon_groups(recipe):
        return {"params": leanstep.parameter_groups(model, args.weight_decay, use_muon=True)}
    return {"_model": model} if needs_model(recipe) else {}


def _needs_muon_groups(recipe: Recipe) -> bool:
    """Trainer's groups mix embeddings and heads with the hidden matrices that Muon is for."""
    return "use_muon" in _defaults(recipe.cls) and "use_muon" not in recipe.keywords


def _equivalent(name: str) -> Recipe:
    if name not in _EQUIVALENTS:
        raise ValueError(
            f'leanstep has no equivalent of optim="{name}". Name one of its classes, such as AdamW.'
        )
    return _EQUIVALENTS[name]


def _adam_keywords(args: Any, cls: OptimizerClass) -> dict[str, Any]:
    """Trainer's betas and eps, where the class means by them what Adam does.

    Betas without an eps, as in Lion, do not average a second moment. Trainer gives them to bitsandbytes' Lion
    all the same. An eps that is a pair, or stands beside a `momentum`, guards another division than Adam's.
    """
    defaults = _defaults(cls)
    keywords: dict[str, Any] = {}
    for betas, eps in _ADAM_KEYWORDS.items():
        if isinstance(defaults.get(betas), tuple) and (eps in defaults or cls is bnb.optim.Lion):
            keywords[betas] = (args.adam_beta1, args.adam_beta2, *defaults[betas][2:])
            if isinstance(defaults.get(eps), float) and "momentum" not in defaults:
                keywords[eps] = args.adam_epsilon
    return keywords


def _defaults(cls: OptimizerClass) -> dict[str, Any]:
    """A class with no constructor of its own takes the hyperparameters of its rule."""
    rule = getattr(getattr(cls, "_spec", None), "rule", None)
    declared = {**(rule.hyperparams if rule else {}), **inspect.signature(cls).parameters}
    return {name: declaration.default for name, declaration in declared.items()}


def _optim_args(text: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`optim_args` as our options, with Trainer's names for AdEMAMix's and torchao's options translated."""
    assignments = re.split(r",(?![^(\[]*[)\]])", text)  # a comma in brackets is part of a value
    options = parse_options(filter(str.strip, assignments))
    refuse_trainers_own(options)
    betas = {f"beta{number}": beta for number, beta in enumerate(keywords.get("betas", ()), start=1)}
    if betas.keys() & options.keys():
        if "betas" in options:
            raise ValueError("betas and beta1, beta2 or beta3 set the same option. Keep one form.")
        options["betas"] = tuple(options.pop(name, beta) for name, beta in betas.items())
    if "bf16_stochastic_round" in options:
        word = str(options.pop("bf16_stochastic_round")).lower()
        if word not in _ROUNDINGS:
            raise ValueError(f"bf16_stochastic_round must be True or False, not {word!r}.")
        options.setdefault("weight_rounding", _ROUNDINGS[word])
    if options.pop("block_size", 256) != 256:
        raise ValueError("leanstep's blocks have 256 elements. Remove block_size.")
    return options
