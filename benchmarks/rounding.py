"""The blind spots of the rounding: resonance with gradients that repeat, and bias in the length of steps.

tests/rounding_studies.py has the method. The tests run a part of it.
"""

import sys
from pathlib import Path

import torch
from common import print_header, print_machine, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rounding_studies import GRADIENTS, ROUNDED, bias, resonance, weak_elements

PERIODS = list(range(1, 1001))


def print_resonance() -> None:
    columns = [
        f"{error}: {x}" for error in ("update", "weights") for x in ("median", "worst", "periods over 1.25")
    ]
    print_header("Error over random rounding's, at every period up to 1,000", "rounded", *columns)
    for name in ROUNDED:
        cells = []
        for ratios in resonance(name, PERIODS, width=1024, steps=3000):
            over = [period for period, ratio in zip(PERIODS, ratios, strict=True) if ratio > 1.25]
            cells += [f"{ratios.median():.2f}", f"{ratios.max():.2f} at {PERIODS[ratios.argmax()]}"]
            cells.append(f"{len(over)}, up to {over[-1]}" if over else "none")
        print_row([name, *cells])


def print_bias() -> None:
    columns = "gradients", "spread", "β₂", "bias", "in the worst tenth", "update error"
    print_header("Adam at 8 bits over 10,000 steps", *columns)
    for spread in (0.35, 1.0):
        for name in GRADIENTS:
            for beta2 in (0.999, 0.9999):
                tenths, error = bias(name, beta2, spread, size=8192)
                worst = tenths[tenths.abs().argmax()]
                print_row([name, spread, beta2, f"{tenths.mean():+.2%}", f"{worst:+.2%}", f"{error:.2%}"])


def print_weak_elements() -> None:
    print_header("Weak elements beside steady ones, at 8 bits", "β₁", "bias of their travel")
    for beta1 in (0.9, 0.95, 0.96, 0.98, 0.99):
        print_row([beta1, f"{weak_elements(beta1, size=8192):+.2%}"])


def main() -> None:
    print_machine(torch.device("cpu"))
    print_bias()
    print_weak_elements()
    print_resonance()


if __name__ == "__main__":
    main()
