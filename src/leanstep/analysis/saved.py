"""Read and check what the observer and AnalysisAdam have saved."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from leanstep.analysis import files
from leanstep.analysis.drift import EIGHT, SIXTEEN
from leanstep.analysis.sample import MEASURES


@dataclass
class Drift:
    names: list[str]
    sizes: list[int]
    halves: list[bool]
    codes: list[str]
    step: Tensor
    measures: dict[str, Tensor]
    """Each of shape (records, codes, tensors). NaN where a tensor did not move."""
    lost: Tensor
    weight: Tensor
    """Of shape (records, tensors). `weight` is the mean squared update, summed over a record's steps."""

    def _pooled(self, name: str, weights: Tensor, over: int) -> Tensor:
        values = self.measures[name].double()
        values, weights = (
            values.square() if name == "error" else values,
            weights[:, None].double() * ~values.isnan(),
        )
        mean = (values.nan_to_num(0.0) * weights).sum(over) / weights.sum(over)
        return mean.sqrt() if name == "error" else mean

    def _late(self) -> Tensor:
        return (torch.arange(len(self.step)) >= len(self.step) // 2)[:, None]

    def by_tensor(self, name: str) -> Tensor:
        """A measure of shape (codes, tensors), over the later half of the run. Shares are the last ones."""
        if name in ("frozen", "zeroed"):
            return self.measures[name][-1].double()
        if name == "largest":
            return (self.measures[name].nan_to_num(0.0) * self._late()[:, None]).amax(0).double()
        return self._pooled(name, self.weight * self._late(), 0)

    def over_time(self, name: str) -> Tensor:
        """The error, or a share, of the whole model, of shape (records, codes)."""
        sizes = torch.tensor(self.sizes).expand_as(self.weight)
        return self._pooled(name, sizes * self.weight if name == "error" else sizes, 2)

    def overall_error(self) -> Tensor:
        """For each code, of the whole model over the later half of the run."""
        weights = (self.weight * self._late()).sum(0) * torch.tensor(self.sizes)
        return ((self.by_tensor("error").nan_to_num(0.0).square() * weights).sum(1) / weights.sum()).sqrt()


def read_drift(path: Path) -> Drift:
    saved = files.load(path)
    if not isinstance(saved, dict) or type(saved.get("format")) is not int:
        raise files.damaged(path, "the observer did not write it")
    if saved["format"] != files.DRIFT_FORMAT:
        raise ValueError(f"{path} has format version {saved['format']}. Upgrade leanstep to read it.")
    for key, kind in (("names", str), ("sizes", int), ("halves", bool), ("codes", str)):
        if not (isinstance(saved.get(key), list) and saved[key] and all(type(x) is kind for x in saved[key])):
            raise files.damaged(path, f"no list of {key}")
    tensors, records = len(saved["names"]), getattr(saved.get("step"), "shape", ())[:1] or (-1,)
    shapes = {"step": records, "lost": (*records, tensors), "weight": (*records, tensors)}
    for key, shape in {**shapes, **dict.fromkeys(MEASURES, (*records, len(saved["codes"]), tensors))}.items():
        if not isinstance(saved.get(key), Tensor) or saved[key].shape != shape or not saved[key].numel():
            raise files.damaged(path, f"{key} is misshapen")
    if saved["codes"][:2] != [EIGHT, SIXTEEN] or not tensors == len(saved["sizes"]) == len(saved["halves"]):
        raise files.damaged(path, "its lists disagree")
    plain = {key: saved[key] for key in ("names", "sizes", "halves", "codes", "step", "lost", "weight")}
    return Drift(**plain, measures={name: saved[name] for name in MEASURES})


def read_tables(folder: Path) -> dict[str, Tensor]:
    """For each tensor, by the start of its files' names: its three tables, stacked in the order of TABLES."""
    pattern = re.compile(rf"(.+)_(?:{'|'.join(files.TABLES.values())})\.pkl")
    stems = {
        match[1]
        for path in folder.iterdir()
        if (match := pattern.fullmatch(path.name)) and path.name[0] != "."
    }
    found = {}
    for stem in sorted(stems, key=lambda stem: [part.zfill(12) for part in stem.split("_")]):
        tables = []
        for word in files.TABLES.values():
            table = files.load(path := folder / f"{stem}_{word}.pkl")
            if not isinstance(table, Tensor) or table.shape != (256, 256) or table.layout != torch.strided:
                raise files.damaged(path, "not a table of 256 by 256")
            tables.append(
                table.detach().double().nan_to_num(0.0, 0.0, 0.0)
            )  # bitsandbytes could divide by zero
        found[stem] = torch.stack(tables)
    return found
