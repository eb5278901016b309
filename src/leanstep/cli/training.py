"""The pieces of a training run that `leanstep compare` and the benchmarks share."""

import math
import time
from collections.abc import Callable

import torch


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def timed(action: Callable[[], object], device: torch.device) -> float:
    """Seconds that `action` takes, from an idle device to an idle device."""
    wait = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    wait(device)
    start = time.perf_counter()
    action()
    wait(device)
    return time.perf_counter() - start


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """Warm up for a tenth of the steps, under a cosine that falls to a tenth of the learning rate."""

    def factor(step: int) -> float:
        return min(1, 10 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
