"""`leanstep check`: does leanstep work on this machine?"""

import argparse
import json
import sys
import warnings
from typing import Any

import torch
from tqdm import tqdm

from leanstep import backends
from leanstep.backends import versions
from leanstep.cli import devices, trials

SUMMARY = "Check every optimizer against the reference on this machine, and time AdamW beside torch's."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=devices.HELP)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line}"


def _attempt(trial: trials.Trial) -> dict[str, Any]:
    """A kernel that fails its self-check fails the trial, although the fallback gives the right result."""
    try:
        backend = trial.run()
    except Exception as error:  # whatever goes wrong, the other trials should still run
        return {"name": trial.name, "ok": False, "backend": None, "problem": _first_line(error)}
    mismatched = backend == "torch" and any(failure.is_mismatch for failure in backends.failures.values())
    problem = "a kernel failed its self-check" if mismatched else None
    return {"name": trial.name, "ok": not mismatched, "backend": backend, "problem": problem}


def _reason(backend: str, device: torch.device) -> str:
    """Why backend="auto" chose this back end."""
    if backend != "torch":
        return f"It is the fused back end for {device.type} tensors."
    causes = (failure.cause for failure in backends.failures.values())
    if device.type == "cuda":  # a back end that loads can still be in the wrong mode
        return next(causes, "TRITON_INTERPRET is set, so Triton cannot step GPU tensors. Unset it.")
    return next(causes, f"There are no fused kernels for {device.type} tensors, so steps are slow.")


def examine(device: torch.device) -> dict[str, Any]:
    """Run every trial, time AdamW, and return the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        results = []
        with tqdm(list(trials.trials(device)), unit="check", leave=False) as progress:
            for trial in progress:
                progress.set_description(trial.name)
                results.append(_attempt(trial))
        print("Timing AdamW", file=sys.stderr, flush=True)
        try:
            timing = trials.time_adamw(device)._asdict()
        except (RuntimeError, MemoryError) as error:  # torch has no fused AdamW here, or memory is short
            timing = {"problem": _first_line(error)}
    backend = results[0]["backend"]
    return {
        "ok": all(result["ok"] for result in results),
        "versions": versions.versions(),
        "device": str(device),
        "hardware": versions.hardware(device),
        "backend": backend,
        "reason": _reason(backend, device) if backend else results[0]["problem"],
        "tensor_digest": backends.load_tensor_digest()(backends.Tensors([], [], [])) is not None,
        "checks": results,
        "timing": timing,
        "warnings": list(dict.fromkeys(str(warning.message) for warning in caught)),
    }


def _as_text(report: dict[str, Any]) -> str:
    installed = (f"{name} {version or 'not installed'}" for name, version in report["versions"].items())
    lines = [
        f"Versions:  {', '.join(installed)}",
        f"Device:    {report['device']} ({report['hardware']})",
        f"Back end:  {report['backend'] or 'none'}. {report['reason']}",
        f"Digest:    {'on' if report['tensor_digest'] else 'off, so many small tensors step more slowly'}",
        "",
    ]
    for result in report["checks"]:
        outcome = "ok" if result["ok"] else f"FAILED: {result['problem']}"
        lines.append(f"{result['name']:<42}{result['backend'] or '-':<8}{outcome}")
    timing = report["timing"]
    if "problem" in timing:
        lines.append(f"\nAdamW was not timed ({timing['problem']}).")
    else:
        lines.append(
            f"\nAdamW on {timing['parameters']:,} fp32 parameters: leanstep {timing['leanstep_ms']:.2f} ms, "
            f"torch fused {timing['torch_ms']:.2f} ms. That is {timing['ratio']:.2f} of torch's time."
        )
    lines += [f"Warning: {message}" for message in report["warnings"] if report["reason"] not in message]
    failed = sum(not result["ok"] for result in report["checks"])
    total = len(report["checks"])
    lines.append(f"{failed} of {total} checks FAILED." if failed else f"All {total} checks passed.")
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> None:
    report = examine(devices.choose(arguments.device))
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    if not report["ok"]:
        sys.exit(1)
