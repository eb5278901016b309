"""The time of a step of small tensors: in one group, in a group each, and with changing gradients."""

import itertools
import statistics
from collections.abc import Callable

import torch
from common import make_parser, print_header, print_machine, print_row

import leanstep
from leanstep.cli.training import timed


def prepare(device: torch.device, size: int, grouped: bool, changing: bool) -> Callable[[], float]:
    """A function that sets new learning rates, as a scheduler does, and times one step of 50 tensors."""
    params = [torch.nn.Parameter(torch.randn(size, device=device)) for _ in range(50)]
    grads = list(map(torch.randn_like, params))
    optimizer = leanstep.AdamW([{"params": [param]} for param in params] if grouped else params)
    steps = itertools.count()

    def step() -> float:
        number = next(steps)
        for k, group in enumerate(optimizer.param_groups):
            group["lr"] = 1e-3 / (1 + k + number)
        for k, param in enumerate(params):
            param.grad = None if changing and k == number % len(params) else grads[k]
        return timed(optimizer.step, device)

    return step


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    print_header("50 tensors", "elements in each", "case", "µs", "time / one group")
    cases = {"one group": (False, False), "50 groups": (True, False), "changing gradients": (False, True)}
    for size in (64, 4096):
        steps = {label: prepare(device, size, *case) for label, case in cases.items()}
        rounds = [{label: [x() for _ in range(9)][-1] for label, x in steps.items()} for _ in range(200)]
        for label in cases:
            seconds = statistics.median(times[label] for times in rounds)
            ratio = statistics.median(times[label] / times["one group"] for times in rounds)
            print_row([size, label, f"{seconds * 1e6:.0f}", f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
