"""Let the options of --set beat the command's own arguments, and those in a checkpoint."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from leanstep.integrations.options import TRAINERS_OWN


def call_with_options(
    function: Callable[..., None],
    values: Sequence[Any],
    keywords: Mapping[str, Any],
    options: Mapping[str, Any],
) -> None:
    """Call `function` with `options` in place of the arguments of the same names, positional ones too."""
    positional = list(values)
    remaining = dict(options)
    parameters = list(inspect.signature(function).parameters.values())
    for index, parameter in enumerate(parameters[: len(values)]):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and parameter.name in remaining:
            positional[index] = remaining.pop(parameter.name)
    function(*positional, **{**keywords, **remaining})


def warn_if_groups_override(optimizer: Any, options: Mapping[str, Any]) -> None:
    """As in torch, a group's own value beats the constructor's."""
    for name in options.keys() & optimizer.defaults.keys():
        default = optimizer.defaults[name]
        if all(group.get(name, default) != default for group in optimizer.param_groups):
            warnings.warn(
                f"leanstep run: --set {name} has no effect, because the command gives each parameter group "
                f"its own {name}. Change it in the command's settings.",
                stacklevel=3,
            )


def keep_through_loads(optimizer: Any, options: Mapping[str, Any]) -> None:
    """A checkpoint's groups would bring back the earlier run's options.

    Its learning rate and weight decay do come back, since the schedule resumes with them.
    """
    names = options.keys() - TRAINERS_OWN.keys()
    chosen = [{name: group[name] for name in names & group.keys()} for group in optimizer.param_groups]

    def restore(loaded: Any) -> None:
        for group, values in zip(loaded.param_groups, chosen, strict=False):
            group.update(values)
        if "state_bits" in names:
            # State from bitsandbytes has a width of its own, which beats the group's.
            for group in loaded.param_groups:
                for param in group["params"]:
                    loaded.state.get(param, {}).pop("state_bits", None)

    optimizer.register_load_state_dict_post_hook(restore)
