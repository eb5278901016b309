"""Fine-tune distilgpt2 under the observer, and ask which layers can keep 8-bit state.

    python examples/analysis.py FOLDER

It also prints what the observer costs. With --check, a second observer follows every element, to show how
well the sample stands for the whole; that takes about 16 GB and is far slower.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from finetune import load

import leanstep
from leanstep.cli.training import best_device, timed


def check(folder: Path) -> None:
    sampled, exact = (torch.load(path / "drift.pt", weights_only=True) for path in (folder, folder / "all"))
    for number, code in enumerate(sampled["codes"]):
        ratios = sampled["error"][-1, number] / exact["error"][-1, number]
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
    arguments, device = parser.parse_args(), best_device()
    torch.manual_seed(0)
    model, rows = load()
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4, fused=True)

    marks = []  # hooks run in order, so these two enclose the observer's
    optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))
    observers = [leanstep.analysis.observe(optimizer, model, arguments.folder, every=10)]
    optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))
    if arguments.check:
        observers.append(
            leanstep.analysis.observe(optimizer, model, arguments.folder / "all", every=10, blocks=10**9)
        )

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
    else:
        print(f"Observing adds {watching / (step - watching):.1%} to a step, {held:.2f} bytes per parameter.")


if __name__ == "__main__":
    main()
