"""The time of an SM3 step that touches 1,000 rows of an embedding, as the table grows tenfold."""

import statistics

import torch
from common import make_parser, print_header, print_machine, print_row

import leanstep
from leanstep.cli.training import timed


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    tables = [torch.nn.Embedding(rows, 128, sparse=True, device=device) for rows in (100_000, 1_000_000)]
    optimizers, times = [leanstep.SM3(table.parameters()) for table in tables], ([], [])
    for _ in range(101):
        for table, optimizer, seconds in zip(tables, optimizers, times, strict=True):
            optimizer.zero_grad()
            table(torch.randint(table.num_embeddings, (1000,), device=device)).sum().backward()
            seconds.append(timed(optimizer.step, device))
    print_header("1,000 rows of 128", "rows in the table", "ms", "time / first")
    for table, seconds in zip(tables, times, strict=True):
        median = statistics.median(seconds)
        print_row(
            [
                f"{table.num_embeddings:,}",
                f"{median * 1e3:.2f}",
                f"{median / statistics.median(times[0]):.2f}",
            ]
        )


if __name__ == "__main__":
    main()
