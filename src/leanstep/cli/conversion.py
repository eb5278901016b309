"""Convert a saved optimizer, by loading and saving a few of its parameters at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from leanstep.checkpoint import CODE_KEY, FORM_KEY, FORMAT_KEY, WRAPPER_KEYS, flashoptim, form, load, survey
from leanstep.cli.saved import Saved
from leanstep.engine.hyperparams import COMMON
from leanstep.state.schema import WIDTH_KEY

_BATCHES = 64
"""Each batch passes over all the parameters, so one for each tensor would take quadratic time."""

_STORAGE_KEYS = {"state_bits", "min_quantized_numel", FORMAT_KEY, FORM_KEY, CODE_KEY}


def convert(saved: Saved, cls: Any, target: str, bits: int | None) -> dict[str, Any]:
    """The state and the groups for the library `target`."""
    if any(survey.lacks_shape(state) for _, _, state in saved.states):
        raise ValueError(
            "Its 4-bit state does not record the parameters' shapes. Load it with its model, and save that."
        )
    if target != "leanstep" and cls._exports_weights:
        raise ValueError(
            "Exporting it needs the weights. Load it with its model, and call export_state_dict()."
        )
    kind = saved.forms[0].kind or "packed"
    optimizer = saved.build(cls, state_bits=bits or _default_bits(saved, target), checkpoint_form=kind)
    given = {key: state for _, key, state in saved.states}
    if saved.library == "bitsandbytes" and target != "torch" and not bits:
        given = _with_own_widths(saved, given)
    keys = list(given)
    length = len(keys) // _BATCHES + 1
    states = load.unlisted(saved.state_dict)
    group_lists = []
    with tqdm(desc="Converting", total=len(keys), unit=" tensors") as progress:
        for first in range(0, len(keys) or 1, length):
            batch = {key: given[key] for key in keys[first : first + length]}
            optimizer.load_state_dict({"state": batch, "param_groups": saved.groups})
            if bits:
                _set_bits(optimizer, bits)
            output = optimizer.state_dict() if target == "leanstep" else optimizer.export_state_dict(target)
            states |= _under_saved_keys(output, saved)
            group_lists.append(output["param_groups"])
            progress.update(len(batch))
    by_group = zip(saved.groups, *group_lists, strict=True)
    groups = [_group(saved, source, outputs, optimizer) for source, *outputs in by_group]
    return {"state": states, "param_groups": groups}


def _default_bits(saved: Saved, target: str) -> int:
    """The width for another library's state. Our own checkpoints name theirs."""
    if target == "torch":
        return 32
    kinds = {type(value).__name__ for _, _, state in saved.states for value in state.values()}
    return 4 if target == "leanstep" and "OptimState4bit" in kinds else 8


def _with_own_widths(saved: Saved, states: dict[Any, survey.State]) -> dict[Any, survey.State]:
    """In an 8-bit run, a large tensor has floats because someone chose so, as Trainer does for embeddings."""
    wide = {key for key, state in states.items() if "qmap1" not in dict(survey.tensors(state))}
    if len(wide) == len(states):
        return states
    large = (key for key in wide if saved.params[key].numel() >= COMMON["min_quantized_numel"])
    return states | {key: {**states[key], WIDTH_KEY: torch.tensor(32)} for key in large}


def _set_bits(optimizer: Any, bits: int) -> None:
    for group in optimizer.param_groups:
        group["state_bits"] = bits
    for state in optimizer.state.values():
        state.pop(WIDTH_KEY, None)


def _under_saved_keys(output: dict[str, Any], saved: Saved) -> dict[Any, Any]:
    """torch numbers the parameters, where FSDP has saved their names."""
    keys: dict[int, Any] = {}
    for numbered, source in zip(output["param_groups"], saved.groups, strict=True):
        keys.update(zip(numbered["params"], source["params"], strict=True))
    return {keys[number]: state for number, state in output["state"].items()}


def _group(
    saved: Saved, source: dict[str, Any], outputs: Sequence[dict[str, Any]], optimizer: Any
) -> dict[str, Any]:
    """One group for all batches. It leaves out defaults, which would replace the user's options at a load."""
    group = {**outputs[0], "params": source["params"]}
    if "step" in group:  # dion counts there
        group["step"] = max(output["step"] for output in outputs)
    recorded = optimizer._dialect.read_group(source)
    if bnb_format := optimizer._bnb_format:
        recorded = bnb_format.read_group(source, group, saved.library == "bitsandbytes")
    unrecorded = group.keys() - recorded.keys() - _STORAGE_KEYS
    if FORMAT_KEY in group:
        group[FORM_KEY] = form.merge(list(map(form.read_form, outputs)))
        group |= {key: source[key] for key in source.keys() & {WRAPPER_KEYS}}
    else:  # the other libraries replace a group whole, but torch's class decides this option
        unrecorded &= {"decoupled_weight_decay"}
    if saved.library == "torchao":  # it makes them tensors, which torch's foreach steps refuse
        group |= {key: float(group[key]) for key in group.keys() & {"lr", "initial_lr"}}
    return {key: x for key, x in group.items() if key not in unrecorded | flashoptim.GROUP_KEYS}
