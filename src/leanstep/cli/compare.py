"""`leanstep compare`: train one small GPT with each chosen optimizer."""

import argparse
import importlib.util
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from tqdm import tqdm

from leanstep.cli import contenders, corpus, devices, training
from leanstep.cli.contenders import CONTENDERS
from leanstep.cli.errors import UsageError
from leanstep.cli.gpt import GPT
from leanstep.rule import parsers

SUMMARY = "Train a small GPT with each optimizer, and compare loss, memory and step time."
BATCH_SIZE = 16
PLOT_FORMATS = (".png", ".svg", ".pdf")


class Result(NamedTuple):
    curve: dict[int, float]
    """Held-out loss by step."""
    state_bytes: int
    step_seconds: float
    backend: str


def _within(parse: Callable[[str, Any], Any], low: float, high: float) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = parse("it", text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"it must be from {low} to {high}, not {text}.")
        return value

    return convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = f"any of {', '.join(CONTENDERS)} (default: torch leanstep)"
    add("--optimizers", nargs="+", default=["torch", "leanstep"], metavar="NAME", help=names)
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's standard library)")
    add("--steps", type=_within(parsers.count, 1, 10**7), default=250, metavar="N", help="default: 250")
    add("--lr", type=_within(parsers.finite, 0, 100), help="peak learning rate (default: 3e-3; more for SM3)")
    add("--seed", type=_within(parsers.count, 0, 2**32), default=0, metavar="N", help="default: 0")
    add("--device", help=devices.HELP)
    add("--plot", type=Path, metavar="FILE", help=f"draw the loss curves, as {', '.join(PLOT_FORMATS)}")


def _choose_names(given: list[str]) -> list[str]:
    names = list(dict.fromkeys(" ".join(given).lower().replace(",", " ").split()))
    for name in names or [""]:
        if name not in CONTENDERS:
            raise UsageError(f"there is no optimizer {name!r}. Choose from {', '.join(CONTENDERS)}.")
        if not CONTENDERS[name].installed:
            raise UsageError(f"{name} is not installed. Run: pip install {CONTENDERS[name].package}")
    return names


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in PLOT_FORMATS:
        raise UsageError(f"cannot draw {path}. End the name in one of {', '.join(PLOT_FORMATS)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}. Name a file in a folder that exists and is writable.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib. Run: pip install matplotlib")


def _build(name: str, arguments: argparse.Namespace, device: torch.device) -> tuple[GPT, Optimizer]:
    torch.manual_seed(arguments.seed)
    model = GPT().to(device)
    lr = CONTENDERS[name].lr if arguments.lr is None else arguments.lr
    try:
        return model, CONTENDERS[name].build(
            CONTENDERS[name].parameters_of(model, 0), lr=lr, weight_decay=0.0
        )
    except (ImportError, RuntimeError, ValueError) as error:
        raise UsageError(f"{name} cannot run on {device} ({error}). Leave it out of --optimizers.") from None


def _train(name: str, model: GPT, optimizer: Optimizer, text: corpus.Corpus, steps: int, seed: int) -> Result:
    scheduler = training.schedule(optimizer, steps)
    batches = text.batches(BATCH_SIZE, model.context, seed)
    held_out = text.held_out(128, model.context)
    curve = {}
    seconds = []
    with tqdm(range(1, steps + 1), desc=name, unit="step", leave=False) as progress:
        for step in progress:
            model(next(batches)).backward()
            seconds.append(training.timed(optimizer.step, model.positions.device))
            optimizer.zero_grad()
            scheduler.step()
            if step % max(steps // 16, 25) == 0 or step == steps:
                with torch.no_grad():
                    curve[step] = model(held_out).item()
                progress.set_postfix_str(f"held-out loss {curve[step]:.3f}")
    median = statistics.median(seconds[1:] or seconds)  # the first step compiles kernels
    return Result(curve, contenders.state_bytes(optimizer), median, contenders.backend(optimizer))


def _plot(results: dict[str, Result], parameters: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for index, (name, result) in enumerate(results.items()):
        label = f"{name}, {result.state_bytes / parameters:.2f} bytes per parameter"
        # The curves often coincide, so later curves are dashed to let the first show through.
        axes.plot(list(result.curve), list(result.curve.values()), ".--" if index else "o-", label=label)
    axes.set(xlabel="Step", ylabel="Held-out loss (nats per byte)")
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None


def run(arguments: argparse.Namespace) -> None:
    names = _choose_names(arguments.optimizers)
    device = devices.choose(arguments.device)
    if arguments.plot:
        _check_plot(arguments.plot)
    data = corpus.read_text(arguments.text) if arguments.text else corpus.python_source()
    text = corpus.Corpus(data, device)
    runs = {name: _build(name, arguments, device) for name in names}
    parameters = sum(param.numel() for param in runs[names[0]][0].parameters())
    print(f"GPT of {parameters:,} parameters, {arguments.steps} steps on {text.size:,} bytes, {device}\n")
    print("optimizer      held-out loss   state bytes  per param   step ms  back end", flush=True)
    results = {}
    for name in names:
        result = _train(name, *runs.pop(name), text, arguments.steps, arguments.seed)
        results[name] = result
        print(
            f"{name:<14}{result.curve[arguments.steps]:>14.4f}{result.state_bytes:>14,}"
            f"{result.state_bytes / parameters:>11.2f}{result.step_seconds * 1e3:>10.2f}  {result.backend}",
            flush=True,
        )
    if arguments.plot:
        _plot(results, parameters, arguments.plot)
        print(f"\nCurves: {arguments.plot}")
