"""How far each optimizer strays from its fp32 form, on models that learn Python's standard library.

loss: the held-out loss after training with the optimizer, less that of fp32 AdamW with the same seed. Both
    use the learning rate that is best for fp32 on the first seed. Each run is added to --results when it
    ends, and is never repeated, so the study can be stopped and started again.
error: ‖u − u₃₂‖ / ‖u₃₂‖ over the second half of one fp32 run, whose gradients every optimizer is fed.
plot: the training losses that --results holds for the task.

The pretrained models need transformers, and are downloaded.
"""

import argparse
import re
import statistics
from collections import defaultdict
from pathlib import Path

import runs
import torch
from common import EXACT, OPTIMIZERS, make_parser, print_header, print_machine, print_row
from tasks import TASKS, Training

from leanstep.cli.training import schedule
from leanstep.codecs import BLOCK

LABELS = {
    "torch": "fp32",
    "leanstep": "leanstep, 8 bits",
    "leanstep-grad8": "with 8-bit gradients",
    "leanstep-stochastic": "with bf16 weights",
    "leanstep-4": "leanstep, 4 bits",
    "bitsandbytes": "bitsandbytes, 8 bits",
    "torchao-4": "torchao, 4 bits",
}

SAMPLED = 1 << 22
"""About so many elements are followed for the error, as random blocks from each tensor."""


def loss(arguments: argparse.Namespace) -> None:
    task = TASKS[arguments.task]
    seeds = range(arguments.seeds)

    def run(name: str, lr: float, seed: int) -> float:
        return runs.find_or_train(arguments, task, name, lr, seed)["loss"]

    print_header(f"{arguments.task}: fp32's held-out loss on the first seed", "lr", "loss")
    for lr in (lrs := arguments.lrs or task.lrs):
        print_row([f"{lr:g}", f"{run('torch', lr, 0):.4f}"])
    lr = min(lrs, key=lambda lr: run("torch", lr, 0))
    columns = [*(f"seed {seed}" for seed in seeds), "mean", "spread"]
    print_header(
        f"{arguments.task}: fp32's loss at lr {lr:g}, and the others' above it", "optimizer", *columns
    )
    for name in dict.fromkeys(["torch", *arguments.optimizers]):
        is_gap = name != "torch"
        values = [run(name, lr, seed) - is_gap * run("torch", lr, seed) for seed in seeds]
        cells = [f"{value:{'+' * is_gap}.4f}" for value in (*values, statistics.mean(values))]
        print_row([name, *cells, f"{max(values) - min(values):.4f}"])


def _squares(arguments: argparse.Namespace, training: Training, blocks: dict[str, torch.Tensor]) -> dict:
    """For each optimizer and sampled block, the sums of (u − u₃₂)² and of u₃₂²."""
    task = TASKS[arguments.task]
    params = dict(training.model.named_parameters())
    driver = OPTIMIZERS["torch"].build(params.values(), lr=(arguments.lrs or task.lrs)[0])
    scheduler = schedule(driver, task.steps)
    exact = {name: EXACT.get(name, "torch") for name in arguments.optimizers}
    shape = sum(map(len, blocks.values())), BLOCK
    # Each follower steps weights that start from zero every time, so that they then hold its update.
    updates = {name: torch.zeros(shape, device=arguments.device) for name in {*exact, *exact.values()}}
    followers = {
        name: OPTIMIZERS[name].build([update.requires_grad_()], lr=1.0, weight_decay=0.0)
        for name, update in updates.items()
    }
    squares = defaultdict(int)
    for step, _ in enumerate(training.losses()):
        grad = torch.cat([params[name].grad.view(-1, BLOCK)[own] for name, own in blocks.items()])
        for name, follower in followers.items():
            follower.zero_grad()
            updates[name].data.zero_()
            updates[name].backward(grad.clone())
            follower.step()
        for name, twin in exact.items() if step >= task.steps // 2 else ():
            difference = updates[name].data - updates[twin].data
            squares[name] += torch.stack([difference, updates[twin].data]).square().sum(2).double()
        driver.step()
        scheduler.step()
    return squares


def error(arguments: argparse.Namespace) -> None:
    training = Training(TASKS[arguments.task], 0, arguments.device, arguments.autocast)
    sizes = {name: x.numel() for name, x in training.model.named_parameters() if x.numel() >= 4096}
    share = SAMPLED / sum(sizes.values())
    blocks = {
        name: torch.randperm(size // BLOCK)[: round(share * size / BLOCK)] for name, size in sizes.items()
    }
    squares = _squares(arguments, training, blocks)
    parts = {name: own.split(list(map(len, blocks.values())), 1) for name, own in squares.items()}

    def print_errors(label: str, members: list[int]) -> None:
        totals = (sum(own[k].sum(1) for k in members) for own in parts.values())
        print_row([label, *(f"{(missed / whole).sqrt():.2%}" for missed, whole in totals)])

    kinds = defaultdict(list)
    for k, name in enumerate(sizes):
        kinds[re.sub(r"\.\d+\.", ".*.", name, count=1)].append(k)
    print_header(f"{arguments.task}: update error", "tensors", *squares)
    for label, members in {"all": list(range(len(sizes))), **kinds}.items():
        print_errors(label, members)
    print_header(f"{arguments.task}: update error by tensor", "tensor", *squares)
    for k, name in enumerate(sizes):
        print_errors(name, [k])


def plot(arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    task = TASKS[arguments.task]
    done = [
        run for run in runs.read(arguments.results) if run.items() >= runs.setting(arguments, task).items()
    ]
    lr = min((x for x in done if (x["optimizer"], x["seed"]) == ("torch", 0)), key=lambda x: x["loss"])["lr"]
    curves = {(run["optimizer"], run["seed"]): torch.tensor(run["curve"]) for run in done if run["lr"] == lr}
    steps = torch.arange(1, runs.POINTS + 1) * task.steps / runs.POINTS
    figure = Figure(figsize=(11, 3.6), dpi=110, layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for number, (name, label) in enumerate(LABELS.items()):
        for seed in sorted(seed for own, seed in curves if own == name):
            style = dict(
                color=f"C{number - 1}" if number else "black", linewidth=1.1, linestyle="--" if seed else "-"
            )
            losses.plot(steps, curves[name, seed], label=None if seed else label, **style)
            gaps.plot(steps, curves[name, seed] - curves["torch", seed], **style)
    losses.set(title=f"Training loss, {arguments.task}", xlabel="Step")
    gaps.set(title="Less fp32's on the same batches", xlabel="Step")
    figure.legend(loc="outside right upper", title="Dashed: later seeds")
    figure.savefig(arguments.output)


def main() -> None:
    studies = {study.__name__: study for study in (loss, error, plot)}
    parser = make_parser(__doc__, list(LABELS)[1:])
    parser.add_argument("study", choices=studies)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("loss.png"), help="the plot")
    runs.add_arguments(parser, "fidelity.jsonl")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
