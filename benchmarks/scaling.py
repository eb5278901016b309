"""Whether AdamW's time and memory grow linearly, with ten times the elements or ten times the tensors."""

import statistics
import tracemalloc

import torch
from common import make_parser, print_header, print_machine, print_row

import leanstep
from leanstep.cli.training import timed


def measure(count: int, size: int, device: torch.device) -> list[float]:
    """Seconds for the first and for a later step, and bytes of state and of host tables."""
    params = [torch.nn.Parameter(torch.randn(size, device=device)) for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = leanstep.AdamW(params)
    first = timed(optimizer.step, device)
    later = statistics.median(timed(optimizer.step, device) for _ in range(15))
    tracemalloc.start()
    (traced := leanstep.AdamW(params)).step()
    tables = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [first, later, traced.memory()["total"], tables]


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    size = 1 << (15 if device.type == "cpu" else 19)
    measure(64, size, device)  # compiles the kernels
    print_header("Over the first row", "tensors", "elements each", "first step", "step", "state", "host peak")
    base = None
    for count, elements in ((500, size), (500, 10 * size), (5000, size)):
        figures = measure(count, elements, device)
        base = base or figures
        print_row([count, elements, *(f"{a / b:.1f}" for a, b in zip(figures, base, strict=True))])


if __name__ == "__main__":
    main()
