"""Step time beside the installed peers.

The optimizers take turns on the same weights, so that each round sees the same machine. A figure is the
median over the rounds, and a ratio the median of each round's ratio to the first optimizer. "Fresh" moves
every gradient to new memory before the step, as zero_grad() and backward do. "Of copy" is the bytes that a
step must read and write, per second, as a share of what a copy or an in-place add moves.
"""

import json
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from common import OPTIMIZERS, make_parser, print_header, print_machine, print_row
from workloads import parameters, workloads

from leanstep.cli.contenders import state_bytes
from leanstep.cli.training import timed

DEFAULT = [
    "torch",
    "leanstep",
    "leanstep-clip",
    "leanstep-compensated",
    "leanstep-4",
    "leanstep-16",
    "leanstep-32",
    "bitsandbytes",
    "flashoptim",
    "optimi",
]


def copy_bandwidth(device: torch.device) -> float:
    """Bytes per second, read and written: the best of several copies and in-place adds."""
    a, b = (torch.ones(1 << (26 if device.type == "cpu" else 28), device=device) for _ in range(2))
    copy = min(timed(lambda: a.copy_(b), device) for _ in range(9))
    add = min(timed(lambda: a.add_(b), device) for _ in range(9))
    return a.nbytes * max(2 / copy, 3 / add)


def link_seconds(size: int, device: torch.device) -> float:
    """The time to move so many bytes to the GPU and as many back, at once."""
    sample = 1 << 28
    hosts = [torch.empty(sample, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    remotes, streams = [host.to(device) for host in hosts], [torch.cuda.Stream(device) for _ in hosts]

    def exchange() -> None:
        for stream, to, source in zip(streams, (remotes[0], hosts[1]), (hosts[0], remotes[1]), strict=True):
            with torch.cuda.stream(stream):
                to.copy_(source, non_blocking=True)

    return min(timed(exchange, device) for _ in range(9)) * size / sample


def measure(
    workload: str, names: list[str], device: torch.device, rounds: int
) -> dict[str, dict[str, float]]:
    """Print the table. Return each optimizer's ratio to the first, and its share of copy bandwidth."""
    params = parameters(workload, device)
    count, size = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    optimizers, failures = {}, {}
    for name in names:
        try:
            optimizer = OPTIMIZERS[name].build(params, lr=1e-4)
            optimizer.step()
            optimizer.step()
            optimizers[name] = optimizer
        except Exception as error:  # a peer may not run on this device
            failures[name] = type(error).__name__
    bandwidth = copy_bandwidth(device)
    fixed, fresh = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name, optimizer in optimizers.items():
            for param, moved in zip(params, [param.grad.clone() for param in params], strict=True):
                param.grad = moved
            fresh[name].append(timed(optimizer.step, device))
            fixed[name].append(timed(optimizer.step, device))

    base = next(iter(optimizers))
    title = (
        f"{workload}: {count / 1e6:.1f}M parameters in {len(params)} tensors; copy {bandwidth / 1e9:.0f} GB/s"
    )
    print_header(
        title, "optimizer", "ms", f"time / {base}", "fresh ms", f"fresh / {base}", "of copy", "bytes/param"
    )
    figures = {}
    for name, optimizer in optimizers.items():
        cells = []
        ratios = []
        for times in (fixed, fresh):
            ratios.append(statistics.median(a / b for a, b in zip(times[name], times[base], strict=True)))
            cells += [f"{statistics.median(times[name]) * 1e3:.2f}", f"{ratios[-1]:.2f}"]
        state = state_bytes(optimizer)
        # A norm pass reads the gradients. LAMB's and LARS's read the weights too, and LAMB's the state.
        norms = {"leanstep-clip": size, "lars": 2 * size, "lamb": 2 * size + state}.get(name, 0)
        share = (3 * size + 2 * state + norms) / statistics.median(fixed[name]) / bandwidth
        print_row([name, *cells, f"{share:.0%}", f"{state / count:.3f}"])
        figures[name] = {f"time / {base}": ratios[0], "of copy": share}
    if "leanstep-host" in optimizers and device.type == "cuda":
        size = optimizers["leanstep-host"].memory()["places"]["host"]
        print_row(["the link alone", f"{link_seconds(size, device) * 1e3:.2f}", *[""] * 5])
    for name, error in failures.items():
        print_row([name, f"did not run ({error})", *[""] * 5])
    return figures


def main() -> None:
    parser = make_parser(__doc__, DEFAULT)
    names = list(workloads(torch.device("cpu")))
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the ratios there")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    figures = {}
    for workload in arguments.workloads:
        figures[workload] = measure(workload, arguments.optimizers, arguments.device, arguments.rounds)
        if arguments.json:
            arguments.json.write_text(json.dumps(figures, indent=2), encoding="utf-8")


if __name__ == "__main__":
    main()
