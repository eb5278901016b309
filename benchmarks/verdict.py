"""The whole verdict on a GPU in under ten minutes: the tests, compute-sanitizer, speed and memory.

Each job writes its own log to FOLDER as it runs, and summary.md is rewritten after each. A job that fails or
runs out of time does not stop the others. On the CPU this is a rehearsal: a sample of the emulated tests
stands in for the GPU's, and the targets are shown but not judged.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common import OPTIMIZERS

from leanstep.backends import versions
from leanstep.cli import devices
from leanstep.cli.errors import UsageError

HERE = Path(__file__).resolve().parent

PEERS = "bitsandbytes", "flashoptim", "optimi"
COMPILED_PEERS = "torch-compiled", "torchao", "torchao-4"
"""Their first step takes up to a minute, so they come last, each in a job of its own."""

TARGETS = [
    ("llama-fp32", "of copy", "at least", 0.90),
    ("llama-bf16", "of copy", "at least", 0.85),
    ("llama-fp32", "time / torch", "at most", 0.5),
    ("lora", "time / torch", "at most", 0.20),
]


class Job(NamedTuple):
    name: str
    command: Sequence[object]
    seconds: float
    """The most that it may take, so that one which hangs leaves time for the rest."""
    missing: str | None = None
    """A program or package that it needs and that is not installed."""


def _installed(names: Sequence[str]) -> list[str]:
    return [name for name in names if OPTIMIZERS[name].installed]


def jobs(device: str, folder: Path) -> Iterator[Job]:
    """The most telling come first."""
    on_gpu = device.startswith("cuda")
    python = sys.executable
    speed = [python, HERE / "speed.py", "--device", device, "--rounds", 15 if on_gpu else 3]
    ours = "leanstep", "leanstep-clip", "leanstep-4", "leanstep-16", "leanstep-32"
    yield Job("speed", [*speed, "--json", folder / "speed.json", "--optimizers", "torch", *ours], 90)

    chosen = ["-m", "gpu"] if on_gpu else ["tests/test_compiled_kernels.py", "-k", "other_gpus"]
    workers = ["-n", min(8, os.cpu_count() or 1)] if importlib.util.find_spec("xdist") else []
    missing = None if importlib.util.find_spec("pytest") else "pytest"
    yield Job("tests", [python, "-m", "pytest", "-v", "--tb=short", *workers, *chosen], 220, missing)

    kernels = [python, HERE / "every_kernel.py", "--device", device]
    yield Job("kernels", kernels, 40)
    sanitizer = shutil.which("compute-sanitizer") if on_gpu else None
    for tool in ("memcheck", "racecheck"):
        command = [sanitizer, "--tool", tool, "--error-exitcode", 1, *kernels]
        yield Job(tool, command, 45, None if sanitizer else "compute-sanitizer")

    beside = [*speed, "--rounds", 5 if on_gpu else 1, "--optimizers", "torch", "leanstep"]
    yield Job("peers", [*beside, *_installed(PEERS)], 90, None if _installed(PEERS) else "a peer")
    memory = [python, HERE / "startup.py", "--device", device, "--memory-only", "--optimizers", "torch"]
    yield Job("memory", [*memory, *ours, *_installed(PEERS)], 60)
    yield Job("offload", [*beside, "leanstep-host", "--workloads", "llama-bf16"], 30)
    for name in COMPILED_PEERS:
        missing = None if OPTIMIZERS[name].installed else name
        yield Job(name, [*beside, name, "--workloads", "llama-fp32"], 100, missing)


def run(job: Job, folder: Path, seconds_left: float) -> str:
    """Run a job, and say how it ended."""
    if job.missing:
        return f"skipped: needs {job.missing}"
    if seconds_left < 5:
        return "skipped: no time was left"
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    if job.name == "memcheck":  # or an overrun would stay inside a block of torch's allocator
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with (folder / f"{job.name}.log").open("wb") as log:
        try:
            process = subprocess.Popen(
                list(map(str, job.command)),
                cwd=HERE.parent,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"FAILED to start: {error.strerror}"
        try:
            status = process.wait(min(job.seconds, seconds_left))
        except subprocess.TimeoutExpired:
            return "FAILED to finish in time"
        finally:  # its workers too, which would hold on to the GPU
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return f"FAILED with status {status}" if status else "passed"


def targets(folder: Path, judged: bool) -> Iterator[str]:
    path = folder / "speed.json"
    figures = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for workload, measure, relation, bound in TARGETS:
        value = figures.get(workload, {}).get("leanstep", {}).get(measure)
        if value is None:
            outcome = "- | NOT MEASURED"
        else:
            is_met = value >= bound if relation == "at least" else value <= bound
            outcome = f"{value:.2f} | {('met' if is_met else 'MISSED') if judged else 'not judged'}"
        yield f"| {workload}: {measure} | {relation} {bound} | {outcome} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--device", help=devices.HELP)
    parser.add_argument("--seconds", type=float, default=570, help="for all the jobs (default: 570)")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    folder = arguments.folder.resolve()
    try:
        device = devices.choose(arguments.device)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "speed.json").unlink(missing_ok=True)  # an earlier run's must not be judged
    except (UsageError, OSError) as error:
        parser.error(str(error))

    rows = []
    for job in jobs(str(device), folder):
        start = time.monotonic()
        rows.append(f"| {job.name} | {run(job, folder, deadline - start)} | {time.monotonic() - start:.0f} |")
        print(rows[-1], file=sys.stderr, flush=True)
        lines = [versions.summary(device), "", "| Job | Result | Seconds |", "|---|---|---|", *rows, ""]
        lines += ["| leanstep.AdamW | Target | Measured | Verdict |", "|---|---|---|---|"]
        summary = "\n".join([*lines, *targets(folder, judged=device.type == "cuda"), ""])
        (folder / "summary.md").write_text(summary, encoding="utf-8")
    print(summary)
    sys.exit(any(word in summary for word in ("FAILED", "MISSED", "NOT MEASURED")))


if __name__ == "__main__":
    main()
