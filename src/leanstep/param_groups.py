"""The usual parameter groups of a model."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from torch import nn

from leanstep.engine.hyperparams import DEFAULT_GROUP_DECAY, GROUP_PARSERS
from leanstep.rule import parsers


def _matches(selector: type | str, module: nn.Module, name: str) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    return fnmatch.fnmatchcase(name, selector) or any(
        selector == cls.__name__ for cls in type(module).__mro__
    )


def parameter_groups(
    model: nn.Module, weight_decay: float = DEFAULT_GROUP_DECAY, state_bits: Mapping[Any, int] | None = None
) -> list[dict[str, Any]]:
    """Groups of the trainable parameters: no weight decay on norms and biases, and chosen widths of state.

    Args:
        model: A tied parameter appears once, and answers to each of its names.
        weight_decay: For all but biases, the parameters of modules with "Norm" in their class's name, and
            those with fewer than two axes. It beats the optimizer's own, also when it is the default of 0.01.
        state_bits: Widths by selector: a module class or its name, for the parameters that such a module
            holds itself, or a pattern such as "*.lm_head.*" for a parameter's whole name. The first that
            matches wins, and each must match something. The rest get the optimizer's own `state_bits`.

    Example:
        >>> import torch, leanstep
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 64))
        >>> groups = leanstep.parameter_groups(model, 0.1, {torch.nn.Embedding: 32})
        >>> [(group["weight_decay"], group["state_bits"]) for group in leanstep.AdamW(groups).param_groups]
        [(0.1, 32), (0.1, 8), (0.0, 8)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parameter_groups takes the model itself, not a {type(model).__name__}.")
    decay = parsers.non_negative("weight_decay", weight_decay)
    if not isinstance(state_bits, Mapping | None) or not all(
        isinstance(s, type | str) for s in state_bits or ()
    ):
        raise TypeError(
            "state_bits maps module classes or name patterns to widths, as in {nn.Embedding: 32}."
        )
    widths = {
        key: GROUP_PARSERS["state_bits"]("state_bits", bits) for key, bits in (state_bits or {}).items()
    }
    holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            holders.setdefault(param, []).append((module, name))

    groups: dict[tuple[float, int | None], list[nn.Parameter]] = {}
    unused = list(widths)
    for param, places in holders.items():
        chosen = [selector for selector in widths if any(_matches(selector, *place) for place in places)]
        unused = [selector for selector in unused if selector not in chosen]
        exempt = param.dim() < 2 or any("Norm" in type(m).__name__ or n.endswith("bias") for m, n in places)
        if param.requires_grad:
            groups.setdefault((0.0 if exempt else decay, widths[chosen[0]] if chosen else None), []).append(
                param
            )
    if unused:
        examples = ", ".join(places[0][1] for places in list(holders.values())[:3])
        raise ValueError(f"{unused[0]!r} in state_bits matches no parameter. Their names begin: {examples}.")
    return [
        {"params": params, "weight_decay": rate, **({"state_bits": bits} if bits else {})}
        for (rate, bits), params in groups.items()
    ]
