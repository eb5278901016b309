"""Read and check what the observer and AnalysisAdam have saved."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import FSDP_WRAPPER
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
    model: list[str] | None
    """The names of all the model's parameters. Older files have none."""
    aliases: list[list[str]]
    """Each tensor's names in the model: none if it is not there, and several if it is tied."""
    shapes: list[list[int] | None]
    """None for a flat shard. Older files give only the size, as the one axis."""
    kernels: list[str]
    """Which of bitsandbytes' kernels were simulated. Older files have none."""

    @property
    def measured(self) -> list[bool]:
        """Whether each tensor has had an update."""
        return (self.weight > 0).any(0).tolist()

    def _pooled(self, name: str, weights: Tensor, over: int) -> Tensor:
        values = self.measures[name].double()
        values, weights = (
            values.square() if name == "error" else values,
            weights[:, None].double() * ~values.isnan(),
        )
        mean = (values.nan_to_num(0.0) * weights).sum(over) / weights.sum(over)
        return mean.sqrt() if name == "error" else mean

    def _late(self) -> Tensor:
        """For each tensor, the later half of the records in which it moved."""
        moved = self.weight > 0
        return moved & (moved.cumsum(0) > moved.sum(0) // 2)

    def lost_by_tensor(self) -> Tensor:
        return torch.where(self._late(), self.lost, torch.nan).nanmean(0)

    def by_tensor(self, name: str) -> Tensor:
        """A measure of shape (codes, tensors), over the later half of their steps. Shares are the last."""
        if name in ("frozen", "zeroed"):
            return self.measures[name][-1].double()
        if name == "largest":
            largest = (self.measures[name].nan_to_num(0.0) * self._late()[:, None]).amax(0).double()
            return torch.where(self._late().any(0), largest, torch.nan)
        return self._pooled(name, self.weight * self._late(), 0)

    def over_time(self, name: str) -> Tensor:
        """The error, or a share, of the whole model, of shape (records, codes)."""
        sizes = torch.tensor(self.sizes).expand_as(self.weight)
        return self._pooled(name, sizes * self.weight if name == "error" else sizes, 2)

    def overall_error(self) -> Tensor:
        """For each code, of the whole model, over the later half of each tensor's steps."""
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
    begun = (saved["weight"] > 0).cumsum(0)[:, None] > 0
    measures = {name: torch.where(begun, saved[name], torch.nan) for name in MEASURES}
    return Drift(**plain, **_read_model(saved, path), measures=measures)


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _read_model(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    """What the file says of the model, or what can be made out from an older file."""
    if "model" not in saved:
        pairs = zip(saved["names"], saved["sizes"], strict=True)
        return {
            "model": None,
            "aliases": [[] if re.fullmatch(r"unnamed \d+", name) else [name] for name in saved["names"]],
            "shapes": [None if FSDP_WRAPPER in name else [size] for name, size in pairs],
            "kernels": [],
        }
    found: dict[str, Any] = {key: saved.get(key) for key in ("model", "aliases", "shapes", "kernels")}
    if not (
        _is_list(found["model"], str)
        and _is_list(found["kernels"], str)
        and _is_list(found["aliases"], list)
        and isinstance(found["shapes"], list)
        and len(found["aliases"]) == len(found["shapes"]) == len(saved["names"])
        and all(shape is None or _is_list(shape, int) for shape in found["shapes"])
        and all(name in found["model"] for own in found["aliases"] for name in own)
    ):
        raise files.damaged(path, "its lists disagree")
    return found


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
