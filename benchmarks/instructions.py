"""What can be counted of AdamW's GPU step without a GPU: its instructions on sm_90, and its time on the host.

It needs Triton on Linux, whose ptxas and nvdisasm it runs.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import triton
from common import print_header, print_machine, print_row

import leanstep
from leanstep.backends import Inputs
from leanstep.backends.triton.tiling import PIECE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ptxemu import driver

THREADS = 32
TILES = 2
"""Of each program."""


def assemble(ptx: str) -> tuple[list[str], str]:
    """The lines of SASS, which are instructions and labels, and ptxas's report."""
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step.ptx").write_text(ptx, encoding="utf-8")
        command = [tools.ptxas.path, "-v", "-arch=sm_90a", "step.ptx", "-o", "step.cubin"]
        report = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)
        listing = subprocess.check_output([tools.nvdisasm.path, "-c", "step.cubin"], cwd=folder, text=True)
    found = re.findall(r"^(?:\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;|(\.L_\w+):)", listing, re.MULTILINE)
    return [instruction or label for instruction, label in found], report


def targets(lines: list[str], k: int) -> list[int]:
    """Where the instruction in this line may branch to."""
    return [lines.index(label) for label in re.findall(r"BRA.*(\.L_\w+)", lines[k])]


def shortest_path(lines: list[str], start: int, is_goal: Callable[[int], bool]) -> tuple[int, int]:
    """The fewest instructions from `start` up to the first goal that it can reach, and that goal's line."""
    distances = {start: 0}
    for k in range(start, len(lines)):
        if k not in distances:
            continue
        if is_goal(k):
            return distances[k], k
        following = [] if lines[k].startswith(("BRA `", "EXIT")) else [k + 1]
        distance = distances[k] + (not lines[k].startswith(".L_"))
        for line in following + targets(lines, k):
            distances[line] = min(distances.get(line, distance), distance)
    raise ValueError("No path leads to the goal.")


def per_element(lines: list[str]) -> float:
    """Only the loop over whole, aligned tiles stores 16 bytes at once, so such a store marks it."""
    _, store = shortest_path(lines, 0, lambda k: lines[k].startswith("STG.E.128"))
    after, end = shortest_path(lines, store, lambda k: any(line < store for line in targets(lines, k)))
    (head,) = targets(lines, end)
    before, _ = shortest_path(lines, head, store.__eq__)
    prologue, _ = shortest_path(lines, 0, head.__eq__)
    epilogue, _ = shortest_path(lines, end + 1, lambda k: "EXIT" in lines[k])
    return (prologue + TILES * (before + after + 1) + epilogue + 1) * THREADS / PIECE


def count(dtype: torch.dtype, bits: int) -> list[str]:
    size = 2 * PIECE
    grads = torch.randn(2, size, dtype=dtype, generator=torch.Generator().manual_seed(0))
    executed = []
    with driver.emulated_gpu() as gpu:
        for offset in (0, 1):
            param = torch.nn.Parameter(torch.ones(size, dtype=dtype))
            param.grad = torch.empty(offset + size, dtype=dtype)[offset:]
            optimizer = leanstep.AdamW([param], state_bits=bits, backend="triton")
            for grad in grads:  # the first step meets zeros, which take a longer path
                param.grad.copy_(grad)
                optimizer.step()
            executed.append(gpu.launches[-1].opcodes.total())
    lines, report = assemble(gpu.ptx["step"])
    spills, registers = re.findall(r"(\d+) (?:bytes spill stores|registers)", report)
    return [f"{per_element(lines):.1f}", registers, spills, f"{executed[1] / executed[0]:.2f}"]


def host_seconds(grouped: bool, is_cold: bool) -> float:
    """A step of 448 tensors with moved gradients and a new learning rate, whose launches run nothing."""
    params = [torch.nn.Parameter(torch.randn(4096)) for _ in range(448)]
    grads = [list(map(torch.randn_like, params)) for _ in range(2)]
    optimizer = leanstep.AdamW([{"params": [x]} for x in params] if grouped else params, backend="triton")
    activations = torch.zeros(1 << 25 if is_cold else 0)  # writing them empties the caches
    times = []
    data_ptr = torch.Tensor.data_ptr
    addresses_of = Inputs.addresses_of
    with (
        driver.emulated_gpu(),
        mock.patch.object(driver.Launcher, "__call__", lambda *_: None),
        mock.patch.object(torch.Tensor, "data_ptr", data_ptr),  # the emulator's are slow
        mock.patch.object(Inputs, "addresses_of", addresses_of),
    ):
        for step in range(500):
            for param, grad in zip(params, grads[step % 2], strict=True):
                param.grad = grad
            for group in optimizer.param_groups:
                group["lr"] = 1 / (1000 + step)
            activations.add_(1)
            start = time.perf_counter()
            optimizer.step()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    os.environ["LEANSTEP_SELF_CHECK"] = "0"
    print_machine(torch.device("cpu"))
    columns = "SASS per element", "registers", "bytes spilled", "PTX executed, unaligned gradient / aligned"
    print_header(f"AdamW on sm_90, Triton {triton.__version__}", "weights", "bits", *columns)
    for dtype, bits in [(torch.bfloat16, 8), (torch.float32, 8), (torch.bfloat16, 4)]:
        print_row([dtype, bits, *count(dtype, bits)])
    print_header("Host time for 448 tensors", "groups", "ms", "ms, with empty caches")
    for groups in (1, 448):
        print_row([groups, *(f"{host_seconds(groups > 1, is_cold) * 1e3:.2f}" for is_cold in (False, True))])


if __name__ == "__main__":
    main()
