"""One training run, and the file of finished runs that lets a study resume."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from common import OPTIMIZERS
from tasks import Task, Training

from leanstep.cli.training import schedule

Run = dict[str, Any]

POINTS = 20
"""A run's curve has the mean training loss of so many stretches."""


def train(task: Task, name: str, lr: float, seed: int, device: torch.device, autocast: bool) -> Run:
    """An optimizer with `weight_rounding` steps bf16 weights, which the model gets a copy of."""
    training = Training(task, seed, device, autocast)
    contender = OPTIMIZERS[name]
    params = list(training.model.parameters())
    halves = {}
    if "weight_rounding" in contender.options:
        halves = {param: torch.nn.Parameter(param.detach().bfloat16()) for param in params}
    groups = list(halves.values()) or contender.parameters_of(training.model, 0.01)
    optimizer = contender.build(groups, lr=lr, weight_decay=0.01)
    averages = hasattr(optimizer, "eval")  # a schedule-free optimizer warms itself up, and needs no decay
    constant = torch.optim.lr_scheduler.ConstantLR
    scheduler = constant(optimizer, 1) if averages else schedule(optimizer, task.steps)
    losses = []
    for loss in training.losses():
        for param, half in halves.items():
            half.grad = param.grad.bfloat16()
        optimizer.step()
        scheduler.step()
        for param, half in halves.items():
            param.detach().copy_(half.detach())
        losses.append(loss.item())
    if averages:
        optimizer.eval()
    curve = [round(part.mean().item(), 4) for part in torch.tensor(losses).tensor_split(POINTS)]
    return {"loss": round(training.held_out_loss(), 5), "curve": curve}


def read(path: Path) -> list[Run]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def add_arguments(parser: argparse.ArgumentParser, file: str) -> None:
    parser.add_argument("--lrs", type=float, nargs="+", help="the rates to try, in place of the usual ones")
    parser.add_argument("--autocast", action="store_true", help="matrix products in bfloat16")
    default = Path(__file__).parent / "results" / file
    parser.add_argument(
        "--results", type=Path, default=default, help="the finished runs; name a new file to repeat them"
    )


def setting(arguments: argparse.Namespace, task: Task) -> Run:
    """What the runs of one study share, as JSON gives it back."""
    model = task.model if isinstance(task.model, str) else list(task.model)
    sizes = {"steps": task.steps, "batch": task.batch, "context": task.context}
    return {"autocast": arguments.autocast, "model": model, **sizes}


def find_or_train(arguments: argparse.Namespace, task: Task, name: str, lr: float, seed: int) -> Run:
    """Look the run up among the results, or train it and add a line there."""
    facts = {"optimizer": name, "lr": lr, "seed": seed, **setting(arguments, task)}
    for run in read(arguments.results):
        if run.items() >= facts.items():
            return run
    run = facts | train(task, name, lr, seed, arguments.device, arguments.autocast)
    with arguments.results.open("a", encoding="utf-8") as file:
        print(json.dumps(run), file=file)
    return run
