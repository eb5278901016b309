"""Fine-tune distilgpt2 under the observer, and ask which layers can keep 8-bit state.

    python examples/analysis.py FOLDER

It also prints what the observer costs. With --check, a second observer follows every element, to show how
well the sample stands for the whole, and bitsandbytes itself, if it is installed, takes the same gradients.
That takes about 17 GB and is far slower.
"""

import argparse
import importlib.util
import statistics
import time
from pathlib import Path

import torch
from finetune import load

import leanstep
from leanstep.cli.training import best_device, timed

EVERY = 10


class Library:
    """Measures the update error of the real bitsandbytes, on the gradients of another optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        import bitsandbytes

        self.params = optimizer.param_groups[0]["params"]
        self.copies = [torch.nn.Parameter(torch.zeros_like(param)) for param in self.params]
        self.optimizer = bitsandbytes.optim.AdamW8bit(self.copies, lr=1, weight_decay=0)
        self.squares: list[tuple[float, float]] = []
        optimizer.register_step_post_hook(self.step)

    @torch.no_grad()
    def step(self, exact: torch.optim.Optimizer, *_: object) -> None:
        for param, copy in zip(self.params, self.copies, strict=True):
            copy.zero_().grad = param.grad
        self.optimizer.step()
        self.optimizer.zero_grad()
        beta1, beta2 = exact.defaults["betas"]
        wrong = 0.0
        size = 0.0
        for param, copy in zip(self.params, self.copies, strict=True):
            state = exact.state[param]
            root = (state["exp_avg_sq"] / (1 - beta2 ** state["step"])).sqrt() + exact.defaults["eps"]
            update = state["exp_avg"] / (1 - beta1 ** state["step"]) / root
            wrong += (copy + update).square().sum().item()
            size += update.square().sum().item()
        self.squares.append((wrong, size))

    def error(self) -> float:
        """Over the steps of the observer's last record."""
        wrong, size = torch.tensor(self.squares[(len(self.squares) - 1) // EVERY * EVERY :]).sum(0)
        return float((wrong / size).sqrt())


def check(folder: Path) -> None:
    sampled, exact = (torch.load(path / "drift.pt", weights_only=True) for path in (folder, folder / "all"))
    for number, code in enumerate(sampled["codes"]):
        ratios = sampled["error"][-1, number] / exact["error"][-1, number]
        ratios = ratios[exact["error"][-1, number] > 0]  # bitsandbytes keeps small tensors exact
        sizes = torch.tensor(sampled["sizes"])
        overall = [
            (x["error"][-1, number] ** 2 @ (w := x["weight"][-1] * sizes) / w.sum()).sqrt()
            for x in (sampled, exact)
        ]
        print(
            f"{code}: error {overall[0]:.2%} sampled, {overall[1]:.2%} over all elements; "
            f"by tensor, sampled / all is {ratios.min():.2f} to {ratios.max():.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    device = best_device()
    torch.manual_seed(0)
    model, rows = load()
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4, fused=True)

    marks = []  # hooks run in order, so these two enclose the observer's
    optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))
    observers = [leanstep.analysis.observe(optimizer, model, arguments.folder, every=EVERY)]
    optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))
    if arguments.check:
        observers.append(
            leanstep.analysis.observe(optimizer, model, arguments.folder / "all", every=EVERY, blocks=10**9)
        )
    library = Library(optimizer) if arguments.check and importlib.util.find_spec("bitsandbytes") else None

    def train_step() -> None:
        batch = rows[torch.randint(len(rows), (2,))].to(device)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step = statistics.median(timed(train_step, device) for _ in range(arguments.steps))
    watching = statistics.median(end - start for start, end in zip(marks[::2], marks[1::2], strict=True))
    held = observers[0].nbytes / sum(param.numel() for param in model.parameters())
    for observer in observers:
        observer.remove()
    report = leanstep.analysis.report(arguments.folder)
    report.write_html(arguments.folder / "report.html")
    print(report, end="\n\n")
    if arguments.check:
        check(arguments.folder)
        if library:
            print(f"The real bitsandbytes: error {library.error():.2%} over all elements")
    else:
        print(f"Observing adds {watching / (step - watching):.1%} to a step, {held:.2f} bytes per parameter.")


if __name__ == "__main__":
    main()
