"""Find the options in a group or an override that the algorithm has no use for."""

import functools
from typing import Any

from leanstep.bnb.optim.algorithms import ONE_STATE, OVERRIDABLE, TWO_STATE
from leanstep.engine.hyperparams import MACHINE_PARSERS, Options


@functools.cache
def _neutral_values(optimizer_name: str) -> dict[str, tuple[Any, ...]]:
    """Each option that the algorithm lacks, with the values that agree with what the algorithm does."""
    algorithm = {**ONE_STATE, **TWO_STATE}[optimizer_name]
    decoupled = optimizer_name in (*TWO_STATE, "lion")
    neutral: dict[str, Any] = dict.fromkeys((*OVERRIDABLE, "args", "differentiable"), (None, False))
    neutral.update(bias_correction=(True,), adam_w_mode=(decoupled,), decoupled_weight_decay=(decoupled,))
    for name in algorithm.option_names:
        neutral.pop(name, None)
    # Every group holds eps and betas. These are the defaults of the named classes and of Optimizer1State.
    if not algorithm.bnb_format.has_eps:
        neutral["eps"] = 0, 1e-8
    if optimizer_name == "adagrad":
        neutral["betas"] = (0, 0), (0.9, 0)
    return neutral


def unused_options(optimizer_name: str, options: Options, defaults: Options) -> list[str]:
    """The names of the `options` that have no effect. A name that no algorithm knows is the user's own."""
    neutral = {
        **_neutral_values(optimizer_name),
        **{name: (defaults[name],) for name in MACHINE_PARSERS},
        "is_paged": (defaults["offload"] == "host",),
    }
    return [name for name in neutral.keys() & options.keys() if not _is_among(options[name], neutral[name])]


def _is_among(value: Any, choices: tuple[Any, ...]) -> bool:
    is_array = bool(getattr(value, "shape", ()))  # comparing an array gives no single truth value
    return not is_array and (tuple(value) if isinstance(value, list) else value) in choices
