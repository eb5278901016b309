"""The time of a step that touches 100 rows of an embedding: beside torch's, and on a larger table."""

import statistics

import torch
from common import make_parser, print_header, print_machine, print_row

import leanstep
from leanstep.cli.training import timed

ROWS = 200_000
TOUCHED = 100


def median_times(cases: list[tuple[type, int]], width: int, device: torch.device) -> list[float]:
    """For each class and number of rows. They take turns, each after its own backward pass."""
    tables = [torch.nn.Embedding(rows, width, sparse=True, device=device) for _, rows in cases]
    optimizers = [cls(table.parameters()) for (cls, _), table in zip(cases, tables, strict=True)]
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(1001):
        for table, optimizer, seconds in zip(tables, optimizers, times, strict=True):
            optimizer.zero_grad()
            table(torch.randint(table.num_embeddings, (TOUCHED,), device=device)).square().sum().backward()
            seconds.append(timed(optimizer.step, device))
    return list(map(statistics.median, times))


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    columns = "optimizer", "row length", "our ms", "time / torch", "time on ten times the rows / time"
    print_header(f"{TOUCHED} rows of {ROWS:,}", *columns)
    for name in ("SparseAdam", "Adagrad", "SGD", "SM3"):
        for width in (64, 256):
            cases = [(getattr(leanstep, name), rows) for rows in (ROWS, 10 * ROWS)]
            cases += [(getattr(torch.optim, name), ROWS)] if hasattr(torch.optim, name) else []
            ours, larger, *theirs = median_times(cases, width, device)
            ratio = f"{ours / theirs[0]:.2f}" if theirs else "-"
            print_row([name, width, f"{1e3 * ours:.2f}", ratio, f"{larger / ours:.2f}"])


if __name__ == "__main__":
    main()
