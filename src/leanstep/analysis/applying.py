"""Give a running Adam other bits for each parameter. Its groups stay, since schedulers count them."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from leanstep.engine import interrupts, packing
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.adam import Adam, AdamW, can_take_four_bits
from leanstep.state.schema import WIDTH_KEY

_OPTIONS = "lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"


def _refuse_step(*_: Any) -> NoReturn:
    raise RuntimeError("This optimizer has handed its state over. Step the one that report.apply() returned.")


def _set_widths(optimizer: Optimizer, widths: Mapping[Tensor, int]) -> None:
    """A group with any 4-bit state must be a 4-bit group, whose step holds m within its bound."""
    present = {
        p: x.config.width(p, optimizer.state.get(p, {})) for x in optimizer._groups() for p in x.params
    }
    for group in optimizer.param_groups:
        wanted = {param: widths.get(param, present[param]) for param in group["params"]}
        group["state_bits"] = min((widths[p] for p in wanted if p in widths), default=group["state_bits"])
        group["state_bits"] = 4 if 4 in wanted.values() else group["state_bits"]
        for param, bits in wanted.items():
            optimizer.state.get(param, {}).pop(WIDTH_KEY, None)
            if bits != (group["state_bits"] if param.numel() >= group["min_quantized_numel"] else 32):
                optimizer.state[param][WIDTH_KEY] = torch.tensor(bits, device="cpu")


def _take_over(theirs: torch.optim.Adam, widths: Mapping[Tensor, int]) -> Optimizer:
    """One of ours with the same state. It shares `param_groups`, which a scheduler writes to."""
    cls = AdamW if isinstance(theirs, torch.optim.AdamW) else Adam
    groups = [{"params": group["params"]} for group in theirs.param_groups]
    ours = cls(groups, **{name: theirs.defaults[name] for name in _OPTIONS})
    _set_widths(ours, widths)
    saved = theirs.state_dict()
    for group, own in zip(saved["param_groups"], ours.param_groups, strict=True):
        for key, param in zip(group["params"], own["params"], strict=True):
            if key in saved["state"]:  # with its width, so that it is rounded only once
                saved["state"][key] = saved["state"][key] | ours.state.get(param, {})
    waiting = dict(ours.state)
    ours.load_state_dict(saved)
    ours.state |= waiting | ours.state

    def share_groups(_: Any) -> None:
        theirs.param_groups = ours.param_groups

    share_groups(ours)
    ours.register_load_state_dict_post_hook(share_groups)
    theirs.state.clear()
    theirs.register_step_pre_hook(_refuse_step)
    return ours


def apply(optimizer: Any, widths: Mapping[Tensor, int], packed: Collection[Tensor] | None) -> Optimizer:
    """`packed` has the parameters that get 8-bit gradients. With None, the gradients stay as they are."""
    wrapped = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it
    if not (isinstance(wrapped, Adam) or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)):
        raise TypeError(
            "apply takes leanstep's Adam or AdamW, or torch's without a wrapper, not "
            f"{type(optimizer).__name__}. Build a new optimizer from report.groups(model)."
        )
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if widths and widths.keys().isdisjoint(params):
        raise ValueError("The model has none of the optimizer's parameters. Pass the model that it trains.")
    for number, group in enumerate(optimizer.param_groups):
        if not can_take_four_bits(group) and 4 in map(widths.get, group["params"]):
            raise ValueError(
                f"Group {number} has amsgrad, or betas with β₁² ≥ β₂, and so cannot take 4 bits. Ask the "
                "report for a lower max_error, or a larger max_bytes."
            )
    packing.check(packed or ())
    ours = wrapped if isinstance(wrapped, Adam) else _take_over(optimizer, widths)
    with ours._stepper.lock, interrupts.deferred():
        _set_widths(ours, widths)
        ours._sync_state_with_options()
        if packed is not None:
            ours.defaults["grad_bits"] = 8
            ours._stepper.packer.whole = {param for param in params if param not in packed}
            ours._stepper.packer.watch(ours)
    return optimizer if ours is wrapped else ours
