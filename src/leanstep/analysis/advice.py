"""Find the report's tensors in a model: as parameters, or as name patterns for `parameter_groups`."""

import fnmatch
import glob
import json
import warnings
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from leanstep.analysis import names
from leanstep.analysis.saved import Drift
from leanstep.engine.hyperparams import COMMON
from leanstep.param_groups import owners_by_parameter
from leanstep.state import sharding


def _bits_by_position(drift: Drift, widths: Sequence[int]) -> dict[int, int]:
    """The bits of the model's tensors that are large enough for AdamW to quantize, the most bits first."""
    order = sorted(range(len(widths)), key=lambda k: -widths[k])
    min_size = COMMON["min_quantized_numel"]
    return {k: widths[k] for k in order if drift.sizes[k] >= min_size and drift.aliases[k]}


def _difference(drift: Drift, position: int, param: Tensor | None) -> str | None:
    """How `param` differs from the observed tensor at this position, or None if it could be that tensor."""
    if param is None:
        return "is not in this model"
    if nn.parameter.is_lazy(param) or sharding.is_flat_shard(param) or not param.numel():
        return None  # its full shape is unknown
    if (shape := drift.shapes[position]) is None or shape == list(param.shape):
        return None
    if drift.model is None and shape == [param.numel()]:  # an older file has only the size
        return None
    return f"had the shape {tuple(shape)}, and has {tuple(param.shape)} in this model"


def _match(drift: Drift, model: nn.Module) -> tuple[dict[int, str], Mapping[str, Tensor]]:
    """Each observed tensor's name in `model`, and each name's parameter. Another model is refused."""
    params = {name: param for param, owners in owners_by_parameter(model).items() for _, name in owners}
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
            stacklevel=4,
        )
    return found, params


def patterns(drift: Drift, widths: Sequence[int], model: nn.Module) -> dict[str, int]:
    """The exact names in `model` of the tensors that do not get 8 bits."""
    found, _ = _match(drift, model)
    return {glob.escape(found[k]): bits for k, bits in _bits_by_position(drift, widths).items() if bits != 8}


def measured_parameters(drift: Drift, widths: Sequence[int], model: nn.Module) -> dict[int, Tensor]:
    """Those of `model` that are large and have had a gradient, by their position in the report."""
    found, params = _match(drift, model)
    measured = drift.measured
    return {k: params[found[k]] for k in _bits_by_position(drift, widths) if measured[k]}


def _portable_patterns(drift: Drift, widths: Sequence[int]) -> dict[str, int]:
    """Patterns that give each tensor its bits, whatever wrappers the model has.

    The pattern of layer 1 also matches layer 11. The first match wins, so where their bits differ, layer 11
    gets a pattern of its own that comes earlier.
    """
    bits_of = _bits_by_position(drift, widths)
    wrapped = {k: list(map(names.fully_wrapped, drift.aliases[k])) for k in bits_of}
    pattern_of = {k: names.pattern(drift.names[k]) for k in bits_of}
    ordered: dict[str, int] = {}
    added: set[int] = set()

    def matches(position: int, other: int) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern_of[position]) for name in wrapped[other])

    def add(position: int, waiting: list[int]) -> None:
        """Add a pattern before those of the `waiting` tensors. If two match each other, more bits win."""
        bits = bits_of[position]
        if position in added or any(bits_of[k] > bits and matches(position, k) for k in waiting):
            return
        added.add(position)
        for other in bits_of:
            if bits_of[other] != bits and matches(position, other):
                add(other, [*waiting, position])
        ordered.setdefault(pattern_of[position], bits)

    for position, bits in bits_of.items():
        if bits != 8:
            add(position, [])
    return ordered


def recipe(drift: Drift, widths: Sequence[int]) -> str:
    """The line of Python that follows the report's advice."""
    state_bits = _portable_patterns(drift, widths)
    argument = f", state_bits={json.dumps(state_bits)}" if state_bits else ""
    return f"leanstep.AdamW(leanstep.parameter_groups(model{argument}))"
