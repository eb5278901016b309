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

Tables = dict[str, Tensor]
"""AnalysisAdam's sums of absolute errors, sums of relative errors and counts, stacked, by file prefix."""


@dataclass
class Drift:
    """The contents of drift.pt."""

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

    @property
    def spans(self) -> list[int]:
        """For each tensor, the steps from the first record in which it moved to the last."""
        moved = (self.step[own > 0] for own in self.weight.T)
        return [int(steps[-1] - steps[0]) if len(steps) else 0 for steps in moved]

    def _weighted_mean(self, name: str, weights: Tensor, over: int) -> Tensor:
        values = self.measures[name].double()
        weights = weights[:, None].double() * ~values.isnan()
        values = values.square() if name == "error" else values
        mean = (values.nan_to_num(0.0) * weights).sum(over) / weights.sum(over)
        return mean.sqrt() if name == "error" else mean

    def _later_half(self) -> Tensor:
        """For each tensor, the later half of the records in which it moved."""
        moved = self.weight > 0
        return moved & (moved.cumsum(0) > moved.sum(0) // 2)

    def lost_by_tensor(self) -> Tensor:
        return torch.where(self._later_half(), self.lost, torch.nan).nanmean(0)

    def by_tensor(self, name: str) -> Tensor:
        """A measure by code and tensor: the last record for a share, or else the later half of the steps."""
        if name in ("frozen", "zeroed"):
            return self.measures[name][-1].double()
        if name == "largest":
            largest = (self.measures[name].nan_to_num(0.0) * self._later_half()[:, None]).amax(0).double()
            return torch.where(self._later_half().any(0), largest, torch.nan)
        return self._weighted_mean(name, self.weight * self._later_half(), 0)

    def errors(self, code: str) -> list[float]:
        """Each tensor's error: NaN if it did not move, or if the file is older than this code."""
        if code not in self.codes:
            return [torch.nan] * len(self.names)
        return self.by_tensor("error")[self.codes.index(code)].tolist()

    def over_time(self, name: str) -> Tensor:
        """The error, or a share, of the whole model, of shape (records, codes)."""
        sizes = torch.tensor(self.sizes).expand_as(self.weight)
        return self._weighted_mean(name, sizes * self.weight if name == "error" else sizes, 2)

    def overall_error(self) -> Tensor:
        """The whole model's error for each code, over the later half of each tensor's steps."""
        weights = (self.weight * self._later_half()).sum(0) * torch.tensor(self.sizes)
        return ((self.by_tensor("error").nan_to_num(0.0).square() * weights).sum(1) / weights.sum()).sqrt()


def read_drift(path: Path) -> Drift:
    saved = files.load(path)
    if not isinstance(saved, dict) or type(saved.get("format")) is not int:
        raise files.damaged(path, "the observer did not write it")
    if saved["format"] != files.DRIFT_FORMAT:
        raise ValueError(f"{path} has format version {saved['format']}. Upgrade leanstep to read it.")
    for key, kind in (("names", str), ("sizes", int), ("halves", bool), ("codes", str)):
        if not (_is_list(saved.get(key), kind) and saved[key]):
            raise files.damaged(path, f"no list of {key}")
    tensors = len(saved["names"])
    records = getattr(saved.get("step"), "shape", ())[:1] or (-1,)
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
    """The fields of `Drift` that describe the model. For an older file, they are inferred."""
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


def _read_table(path: Path) -> Tensor:
    table = files.load(path)
    if not isinstance(table, Tensor) or table.shape != (256, 256) or table.layout != torch.strided:
        raise files.damaged(path, "not a table of 256 by 256")
    return table.detach().double().nan_to_num(0.0, 0.0, 0.0)  # bitsandbytes could divide by zero


def read_tables(folder: Path) -> Tables:
    suffixes = files.TABLES.values()
    pattern = re.compile(rf"([^.].*)_(?:{'|'.join(suffixes)})\.pkl")
    prefixes = {match[1] for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}
    return {
        prefix: torch.stack([_read_table(folder / f"{prefix}_{suffix}.pkl") for suffix in suffixes])
        for prefix in sorted(prefixes, key=lambda prefix: [part.zfill(12) for part in prefix.split("_")])
    }
