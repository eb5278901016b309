"""Peak gradient memory and step time, in the ordinary loop and with step_in_backward()."""

import statistics

import torch
from common import make_parser, print_header, print_machine, print_row

import leanstep
from leanstep.cli.gpt import GPT
from leanstep.cli.training import timed


def measure(device: torch.device, bucket_bytes: int | None) -> list[str]:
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
    handle = None if bucket_bytes is None else optimizer.step_in_backward(bucket_bytes)
    iteration()
    for hook in hooks:
        hook.remove()
    peak = "-"
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        iteration()
        peak = f"{torch.cuda.max_memory_allocated(device) / 2**20:.0f}"
    seconds = statistics.median(timed(iteration, device) for _ in range(7))
    if handle:
        handle.remove()
    return [
        f"{max(held) / 2**20:.0f}",
        f"{max(p.nbytes for p in params) / 2**20:.0f}",
        peak,
        f"{seconds * 1e3:.1f}",
    ]


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    print_header("A GPT in fp32", "loop", "gradients MiB", "largest tensor MiB", "all memory MiB", "ms")
    for label, bucket_bytes in (("ordinary", None), ("in backward", 32 << 20), ("no buckets", 0)):
        print_row([label, *measure(device, bucket_bytes)])


if __name__ == "__main__":
    main()
