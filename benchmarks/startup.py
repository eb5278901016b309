"""First-step time and memory, each in a new process.

"Cold" starts from empty kernel caches and "cached" from those it left; both include importing the back end.
"Peak extra" is the most memory in use during a later step, above what was in use before it. On the CPU that
is the resident size, which needs Linux.
"""

import gc
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from common import OPTIMIZERS, make_parser, print_header, print_machine, print_row
from workloads import parameters, workloads

from leanstep.cli.contenders import state_bytes
from leanstep.cli.training import timed


def status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_extra(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        optimizer.step()
        return torch.cuda.max_memory_allocated(device) - before
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    optimizer.step()
    return status("VmHWM") - before


def measure(name: str, workload: str, device: torch.device) -> tuple[float, float, float]:
    params = parameters(workload, device)
    count = sum(param.numel() for param in params)
    optimizer = OPTIMIZERS[name].build(params, lr=1e-4)
    seconds = timed(optimizer.step, device)
    optimizer.step()  # the second may load one more kernel
    extra = peak_extra(optimizer, device)
    return seconds, state_bytes(optimizer) / count, extra / count


def print_memory(names: list[str], workload: str, device: torch.device) -> None:
    print_header(workload, "optimizer", "state bytes/param", "peak extra bytes/param")
    for name in names:
        try:
            _, state, extra = measure(name, workload, device)
        except Exception as error:  # a peer may not run on this device
            print_row([name, f"did not run ({type(error).__name__})", ""])
        else:
            print_row([name, f"{state:.3f}", f"{extra:.3f}"])
        gc.collect()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = make_parser(
        __doc__,
        [
            "torch",
            "leanstep",
            "leanstep-clip",
            "sm3",
            "sm3-original",
            "bitsandbytes",
            "flashoptim",
            "torchao",
            "optimi",
        ],
    )
    parser.add_argument("--workload", choices=workloads(torch.device("cpu")), default="llama-fp32")
    parser.add_argument("--memory-only", action="store_true", help="in one process, with the usual caches")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or freed temporaries would stay resident, and hide
    if arguments.memory_only:
        in_new_process(print_memory, arguments.optimizers, arguments.workload, arguments.device)
        return
    print_header(
        arguments.workload, "optimizer", "cold s", "cached s", "state bytes/param", "peak extra bytes/param"
    )
    for name in arguments.optimizers:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(NUMBA_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
            try:
                cold, cached = (
                    in_new_process(measure, name, arguments.workload, arguments.device) for _ in range(2)
                )
            except Exception as error:  # a peer may not run on this device
                print_row([name, f"did not run ({type(error).__name__})", "", "", ""])
            else:
                print_row(
                    [name, f"{cold[0]:.2f}", f"{cached[0]:.2f}", f"{cached[1]:.3f}", f"{cached[2]:.3f}"]
                )


if __name__ == "__main__":
    main()
