"""The report's widths as patterns for `parameter_groups`, on the observed model with or without wrappers."""

import fnmatch
import glob
import json
import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from leanstep.analysis import names
from leanstep.analysis.saved import Drift
from leanstep.engine.hyperparams import COMMON
from leanstep.state import sharding


def _choices(drift: Drift, widths: Sequence[int]) -> dict[int, int]:
    """The widths by position, the widest first, of the model's tensors that AdamW would quantize."""
    large = [
        k for k, size in enumerate(drift.sizes) if size >= COMMON["min_quantized_numel"] and drift.aliases[k]
    ]
    return {k: widths[k] for k in sorted(large, key=lambda k: -widths[k])}


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    """By the names that `parameter_groups` matches. A wrapper's own `named_parameters` may differ."""
    return {
        name: param
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
    }


def _difference(drift: Drift, position: int, param: Tensor | None) -> str | None:
    """How `param` shows that it is not the observed tensor."""
    if param is None:
        return "is not in this model"
    if nn.parameter.is_lazy(param) or sharding.is_flat_shard(param) or not param.numel():
        return None  # its true shape is not to be had
    if (shape := drift.shapes[position]) is None or shape == list(param.shape):
        return None
    if drift.model is None and shape == [param.numel()]:
        return None
    return f"had the shape {tuple(shape)}, and has {tuple(param.shape)} in this model"


def patterns(drift: Drift, widths: Sequence[int], model: nn.Module) -> dict[str, int]:
    """The exact names in `model` of the tensors that need more than 8 bits. Another model is refused."""
    params = _parameters(model)
    name_of = {key: name for name, key in names.keys(params).items()}
    keys = names.keys(drift.model or drift.names)
    found = {k: name_of.get(keys[own[0]], "") for k, own in enumerate(drift.aliases) if own}
    for position, name in found.items():
        if difference := _difference(drift, position, params.get(name)):
            raise ValueError(
                f"The report is about another model: {drift.names[position]!r} {difference}. Pass the model "
                "that was observed, or observe this one."
            )
    observed = set(keys.values())
    added = [name for key, name in name_of.items() if key not in observed and params[name].requires_grad]
    if added and drift.model:
        warnings.warn(
            f"The observed model had no {added[0]!r}. What it lacked gets 8 bits without having been "
            "measured. Observe this model to judge all of it.",
            stacklevel=3,
        )
    return {glob.escape(found[k]): bits for k, bits in _choices(drift, widths).items() if bits > 8}


def _pattern(name: str) -> str:
    """Matches the name with wrappers anywhere in it."""
    return "*" + ".*".join(map(glob.escape, names.unwrapped(name).split(".")))


def _fully_wrapped(name: str) -> str:
    wrappers = ".".join(names.WRAPPERS)
    return ".".join(f"{wrappers}.{part}" for part in names.unwrapped(name).split("."))


def _portable_patterns(drift: Drift, widths: Sequence[int]) -> dict[str, int]:
    """Patterns that give these widths under any wrappers.

    The pattern of layer 1 also matches layer 11. The first match wins, so where their widths differ, layer 11
    gets a pattern of its own that stands earlier.
    """
    choices = _choices(drift, widths)
    spellings = {k: list(map(_fully_wrapped, drift.aliases[k])) for k in choices}
    portable = {k: _pattern(drift.names[k]) for k in choices}
    ordered: dict[str, int] = {}
    added: set[int] = set()

    def matches(position: int, other: int) -> bool:
        return any(fnmatch.fnmatchcase(name, portable[position]) for name in spellings[other])

    def add(position: int, waiting: list[int]) -> None:
        """The patterns of the `waiting` tensors will follow. Where two match each other, the wider wins."""
        bits = choices[position]
        if position in added or any(choices[k] > bits and matches(position, k) for k in waiting):
            return
        added.add(position)
        for other in choices:
            if choices[other] != bits and matches(position, other):
                add(other, [*waiting, position])
        ordered.setdefault(portable[position], bits)

    for position, bits in choices.items():
        if bits > 8:
            add(position, [])
    return ordered


def recipe(drift: Drift, widths: Sequence[int]) -> str:
    """The line of Python that follows the report's advice."""
    state_bits = _portable_patterns(drift, widths)
    argument = f", state_bits={json.dumps(state_bits)}" if state_bits else ""
    return f"leanstep.AdamW(leanstep.parameter_groups(model{argument}))"
