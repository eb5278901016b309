"""Peak gradient memory and step time, in the ordinary loop and with step_in_backward(), taking turns."""

import statistics
from collections.abc import Callable

import torch
from common import make_parser, print_header, print_machine, print_row

import leanstep
from leanstep.cli.gpt import GPT
from leanstep.cli.training import timed


def prepare(device: torch.device, bucket_bytes: int | None) -> tuple[Callable[[], None], list[str]]:
    """A loop's iteration, and its figures for memory."""
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    model = GPT(*((512, 8) if device.type == "cpu" else (2048, 16))).to(device)
    params, batch = list(model.parameters()), torch.randint(256, (2, 65), device=device)
    optimizer, held = leanstep.AdamW(params), []

    def iteration() -> None:
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def count(_: torch.Tensor) -> None:
        held.append(sum(param.grad.nbytes for param in params if param.grad is not None))

    hooks = [param.register_post_accumulate_grad_hook(count) for param in params]
    if bucket_bytes is not None:
        optimizer.step_in_backward(bucket_bytes)
    iteration()
    for hook in hooks:
        hook.remove()
    peak = "-"
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        iteration()
        peak = f"{(torch.cuda.max_memory_allocated(device) - before) / 2**20:.0f}"
    return iteration, [f"{max(held) / 2**20:.0f}", f"{max(p.nbytes for p in params) / 2**20:.0f}", peak]


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    columns = "gradients MiB", "largest tensor MiB", "all memory MiB", "ms", "time / ordinary"
    print_header("A GPT in fp32", "loop", *columns)
    buckets = {"ordinary": None, "in backward": 32 << 20, "no buckets": 0}
    loops = {label: prepare(device, size) for label, size in buckets.items()}
    rounds = [{label: timed(iteration, device) for label, (iteration, _) in loops.items()} for _ in range(15)]
    for label, (_, memory) in loops.items():
        seconds = statistics.median(times[label] for times in rounds)
        ratio = statistics.median(times[label] / times["ordinary"] for times in rounds)
        print_row([label, *memory, f"{seconds * 1e3:.1f}", f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
