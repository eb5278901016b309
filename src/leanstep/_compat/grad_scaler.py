"""Spare GradScaler its wait for the device, in the cases where nobody else can tell.

An optimizer that sets `_step_supports_amp_scaling` gets its step called in spite of an overflow, and must
unscale the gradients. Lightning then refuses to clip, Accelerate takes a dropped step for a taken one, and
a wrapper that forwards the attribute would be given the overflow flag in our place. So we answer by caller.
"""

from typing import Any

import torch

from leanstep._compat.callers import caller_variables, frames_in
from leanstep._compat.step_hooks import has_step_hooks


def take_over(optimizer: torch.optim.Optimizer) -> bool:
    """Whether GradScaler.step is about to step this very optimizer. If so, its gradients are now unscaled."""
    variables = caller_variables("torch.amp.grad_scaler", "step")
    scaler: Any = variables.get("self")
    if variables.get("optimizer") is not optimizer or variables.get("args") or variables.get("kwargs"):
        return False
    if type(scaler) not in (torch.amp.GradScaler, torch.cuda.amp.GradScaler) or has_step_hooks(optimizer):
        return False
    patched = vars(optimizer).get("step")
    if any(frames_in("accelerate.optimizer")) or (patched and not hasattr(patched, "_wrapped_by_lr_sched")):
        return False
    if (record := variables.get("optimizer_state")) is None:
        return False
    if record["stage"].name == "READY":
        scaler.unscale_(optimizer)
    return bool(record["found_inf_per_device"])
