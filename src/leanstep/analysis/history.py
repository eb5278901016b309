"""The observer's records so far. Tensors may join or leave between records."""

from collections.abc import Sequence

import torch
from torch import Tensor

Record = dict[str, Tensor]
"""What `Sample.record` gives. The last axis runs over the tensors."""

_MOST_RECORDS = 400


def _merged(first: Record, second: Record) -> Record:
    """One record that covers the steps of both records."""
    weight = first["weight"] + second["weight"]

    def mean(name: str, power: int) -> Tensor:
        return torch.stack([x[name] ** power * x["weight"] for x in (first, second)]).nansum(0) / weight

    return {
        **second,
        "error": mean("error", 2).sqrt(),
        "bias": mean("bias", 1),
        "largest": first["largest"].fmax(second["largest"]),
        "lost": torch.stack([first["lost"], second["lost"]]).nanmean(0),
        "weight": weight,
    }


class History:
    def __init__(self, every: int) -> None:
        self.every = every
        self._steps: list[int] = []
        self._records: list[Record] = []

    def append(self, step: int, record: Record) -> None:
        self._steps.append(step)
        self._records.append(record)
        if len(self._records) > _MOST_RECORDS:  # a long run keeps a file of bounded size
            self._records[1:] = map(_merged, self._records[1::2], self._records[2::2])
            self._steps = self._steps[::2]
            self.every *= 2

    def rearrange(self, sources: Sequence[int]) -> None:
        """Reorder the tensors. `sources` has each tensor's earlier position, or −1 for a new tensor."""
        for record in self._records:
            for name, values in record.items():
                padded = torch.nn.functional.pad(values, (0, 1), value=0 if name == "weight" else torch.nan)
                record[name] = padded[..., list(sources)]

    def stacked(self) -> dict[str, Tensor]:
        measures = {name: torch.stack([x[name] for x in self._records]) for name in self._records[0]}
        return {**measures, "step": torch.tensor(self._steps, device="cpu")}
