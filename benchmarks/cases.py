"""AdamW's step time as trainers use it: clipped, channels-last, with moved state, and one for each tensor."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from common import make_parser, print_header, print_machine, print_row
from workloads import parameters

import leanstep
from leanstep.cli.training import timed

Timer = Callable[[], float]
"""Takes a step, and returns its seconds."""

FUSED = partial(torch.optim.AdamW, fused=True)


def clipping(device: torch.device) -> list[Timer]:
    params = parameters("llama-fp32", device)
    theirs = FUSED(params)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    return [
        partial(timed, x, device) for x in (leanstep.AdamW(params, max_grad_norm=1.0).step, clip_and_step)
    ]


def channels_last(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...] = (512, 512, 3, 3)
) -> list[Timer]:
    timers = []
    for form in (torch.channels_last, torch.contiguous_format):
        params = [torch.randn(shape).to(device, dtype, memory_format=form) for _ in range(8)]
        for param in params:
            param.grad = torch.randn_like(param)
        timers.append(partial(timed, leanstep.AdamW(params).step, device))
    return timers


def moved_state(device: torch.device) -> list[Timer]:
    def move_and_time(optimizer: torch.optim.Optimizer) -> float:
        for state in optimizer.state.values():
            state.update({key: value.clone() for key, value in state.items()})
        return timed(optimizer.step, device)

    params = parameters("lora", device)
    return [partial(move_and_time, build(params)) for build in (leanstep.AdamW, FUSED)]


def one_each(device: torch.device, workload: str) -> list[Timer]:
    def time_all(optimizers: list[torch.optim.Optimizer]) -> float:
        return timed(lambda: [optimizer.step() for optimizer in optimizers], device)

    params = parameters(workload, device)
    return [partial(time_all, [build([param]) for param in params]) for build in (leanstep.AdamW, FUSED)]


CASES = {
    "max_grad_norm, llama-fp32": ("torch's clip_grad_norm_ and step", clipping),
    "channels-last, fp32": ("ours, contiguous", partial(channels_last, dtype=torch.float32)),
    "channels-last, bf16": ("ours, contiguous", partial(channels_last, dtype=torch.bfloat16)),
    "channels-last 7×7, fp32": (
        "ours, contiguous",
        partial(channels_last, dtype=torch.float32, shape=(512, 96, 7, 7)),
    ),
    "moved state, lora": ("torch", moved_state),
    "one each, llama-fp32": ("torch", partial(one_each, workload="llama-fp32")),
    "one each, lora": ("torch", partial(one_each, workload="lora")),
}


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    print_header("Step time", "case", "beside", "our ms", "time / that", "the same, of the means")
    for name, (beside, prepare) in CASES.items():
        ours, theirs = prepare(device)
        rounds = [(ours(), theirs()) for _ in range(103)][3:]
        seconds = statistics.median(first for first, _ in rounds)
        ratio = statistics.median(first / second for first, second in rounds)
        means = [statistics.mean(column) for column in zip(*rounds, strict=True)]  # with the rare slow steps
        print_row([name, beside, f"{seconds * 1e3:.1f}", f"{ratio:.2f}", f"{means[0] / means[1]:.2f}"])


if __name__ == "__main__":
    main()
