"""Adafactor, CAME, Muon, Prodigy and schedule-free AdamW beside their references: time, and loss at 8 bits.

It needs the packages of the test extra. The loss is that of a GPT of 3.3M parameters on Python's standard
library. Each optimizer takes the learning rate that is best for its 32-bit form on the first seed.
"""

import argparse
import statistics

import runs
from common import OPTIMIZERS, make_parser, print_header, print_machine, print_row
from tasks import TASKS
from workloads import parameters

from leanstep.cli.training import timed

REFERENCES = {
    "adafactor": "adafactor-torch",
    "fairseq-adafactor": "adafactor-transformers",
    "came": "came-original",
    "muon": "muon-torch",
    "prodigy": "prodigy-original",
    "prodigy-11": "prodigy-original-11",
    "schedule-free": "schedule-free-original",
}
TASK = TASKS["gpt-3.3m"]._replace(steps=600)
RATES = {
    "came": (6e-5, 1.25e-4, 2.5e-4),
    "muon": (2e-3, 4e-3, 8e-3),
    "normuon": (2e-3, 4e-3, 8e-3),
    "prodigy": (1.0,),
    "schedule-free": (1e-3, 2e-3, 4e-3),
}


def time(arguments: argparse.Namespace) -> None:
    print_header("Step time", "optimizer", "workload", "reference", "its ms", "our ms", "time / reference")
    for workload in arguments.workloads:
        cases = [(name, "") for name in arguments.optimizers if name in REFERENCES]
        for name, part in cases + [("muon", ", without the embedding")] * ("muon" in arguments.optimizers):
            params = parameters(workload, arguments.device)[bool(part) :]
            params = [param for param in params if param.dim() == 2 or name != "muon"]
            pair = [OPTIMIZERS[x].build(params, lr=1e-4) for x in (REFERENCES[name], name)]
            if name == "schedule-free":
                pair[0].train()
            rounds = [[timed(x.step, arguments.device) for x in pair] for _ in range(2 + arguments.rounds)]
            del rounds[:2]
            times = (f"{1e3 * statistics.median(column):.0f}" for column in zip(*rounds, strict=True))
            ratio = statistics.median(ours / theirs for theirs, ours in rounds)
            print_row([name, workload + part, REFERENCES[name], *times, f"{ratio:.2f}"])


def loss(arguments: argparse.Namespace) -> None:
    print_header(f"Held-out loss after {TASK.steps} steps", "optimizer", "lr", "seed", "loss")

    def run(name: str, lr: float, seed: int) -> float:
        result = runs.find_or_train(arguments, TASK, name, lr, seed)["loss"]
        print_row([name, f"{lr:g}", seed, f"{result:.4f}"])
        return result

    for name in filter(RATES.__contains__, arguments.optimizers):
        lr = min(arguments.lrs or RATES[name], key=lambda lr: run(f"{name}-32", lr, 0))
        for seed in range(3):
            if seed:
                run(f"{name}-32", lr, seed)
            run(name, lr, seed)


def main() -> None:
    parser = make_parser(__doc__, [*REFERENCES, "normuon"])
    parser.add_argument("study", choices=("time", "loss"))
    parser.add_argument("--workloads", nargs="+", default=("llama-fp32", "llama-bf16"))
    parser.add_argument("--rounds", type=int, default=7)
    runs.add_arguments(parser, "losses.jsonl")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    (time if arguments.study == "time" else loss)(arguments)


if __name__ == "__main__":
    main()
