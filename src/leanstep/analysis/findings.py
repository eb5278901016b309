"""From saved measurements to a verdict, and a width for each tensor."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from leanstep.analysis import advice, files, folders, layout, saved
from leanstep.engine.hyperparams import COMMON, DEFAULT_GROUP_DECAY
from leanstep.param_groups import parameter_groups
from leanstep.rule import parsers

_BYTES = {8: 2 + 1 / 32, 16: 4, 32: 8}
_DEFAULT_LIMIT = 0.1
_MOST_NAMED = 8


def _bytes(size: int, bits: int) -> float:
    return size * _BYTES[bits]


def _choose(drift: saved.Drift, limit: float | None, budget: float | None) -> list[int]:
    """The narrowest widths within the limit, or the ones that the budget buys the least error with."""
    errors = [{8: a, 16: b, 32: 0.0} for a, b in drift.by_tensor("error")[:2].nan_to_num(0.0).T.tolist()]
    widths = [8 if size >= COMMON["min_quantized_numel"] else 32 for size in drift.sizes]
    if budget is None:
        return [
            min(b for b in _BYTES if b >= w and e[b] <= (limit or 0))
            for w, e in zip(widths, errors, strict=True)
        ]
    left = budget - sum(map(_bytes, drift.sizes, widths))
    if left < 0:
        raise ValueError(f"max_bytes is too small: at 8 bits the state takes {budget - left:,.0f} bytes.")
    gains = [
        ((e[b] ** 2 - e[2 * b] ** 2) / (_BYTES[2 * b] - _BYTES[b]), k, b)
        for k, e in enumerate(errors)
        for b in (8, 16)
    ]
    for gain, k, bits in sorted(gains, reverse=True):
        cost = _bytes(drift.sizes[k], 2 * bits) - _bytes(drift.sizes[k], bits)
        if widths[k] == bits and gain > 0 and cost <= left:
            widths[k], left = 2 * bits, left - cost
    return widths


def _drift_verdict(drift: saved.Drift, widths: list[int], limit: float | None) -> str:
    large = [k for k, size in enumerate(drift.sizes) if size >= COMMON["min_quantized_numel"]]
    wider = sum(widths[k] > 8 for k in large)
    size = f"{sum(map(_bytes, drift.sizes, widths)) / sum(drift.sizes):.2f} bytes per parameter"
    run = f"By step {int(drift.step[-1]):,}"
    if not drift.weight.any():
        return f"{run}, no parameter had a gradient, so there is nothing to judge."
    unmeasured = sum(not drift.measured[k] for k in large)
    end = f"; {unmeasured} of the {len(large)} had no gradient, and went unmeasured." if unmeasured else "."
    some = f"{wider} of {len(large)} large tensors"
    if limit is None:
        return f"{run}, the budget is best spent on widening {some}, for {size}{end}"
    goal = f"within {limit * 100:g}% of fp32's update"
    if wider:
        return f"{run}, {some} need more than 8 bits to stay {goal}, at {size}{end}"
    kept = f"{len(large) - unmeasured} of {len(large)} large tensors" if unmeasured else "every large tensor"
    return f"{run}, 8-bit state keeps {kept} {goal}, at {size}{end}"


def _drift_notes(drift: saved.Drift) -> list[str]:
    """What a reader must know to trust the figures."""
    notes = []
    if idle := [name for name, measured in zip(drift.names, drift.measured, strict=True) if not measured]:
        more = f" and {len(idle) - _MOST_NAMED} more" if len(idle) > _MOST_NAMED else ""
        notes.append(f"Not measured, for want of a gradient: {', '.join(idle[:_MOST_NAMED])}{more}.")
    if "cpu" in drift.kernels:
        notes.append(
            "The figures for bitsandbytes simulate its CPU kernel. Its CUDA kernel rounds differently."
        )
    if "cuda" in drift.kernels:
        notes.append(
            "The figures for bitsandbytes simulate its CUDA kernel from the source, and were never checked "
            "against it on a GPU."
        )
    if not drift.kernels:
        notes.append(
            "An older leanstep wrote this file, and its figures for bitsandbytes can be far too high. "
            "Observe again to correct them."
        )
    return notes


def _tables_verdict(tables: dict[str, Tensor]) -> str:
    errors = {name: float(table[0].sum() / table[2].sum().clamp(min=1)) for name, table in tables.items()}
    worst = max(errors, key=errors.__getitem__)
    return (
        f"In a single step the code moves the update by at most {errors[worst]:.2g} learning rates on "
        f"average, in {worst}; what builds up over many steps shows only under leanstep.analysis.observe."
    )


def _earlier_notes(folder: Path) -> list[str]:
    earlier = folders.earlier_runs(folder)
    return [f"The run that had this folder before is in {path}." for path in earlier[-1:]]


class Report:
    """What `report` returns. `print` it for a short table.

    Attributes:
        verdict: The finding, in one sentence.
        state_bits: The width for each parameter by name. Empty unless the observer has run. One that never
            had a gradient has AdamW's default.
    """

    def __init__(self, folder: Path, limit: float | None, budget: float | None) -> None:
        self._drift = saved.read_drift(folder / files.DRIFT) if (folder / files.DRIFT).exists() else None
        self._tables, self._widths = saved.read_tables(folder), []
        self.state_bits: dict[str, int] = {}
        self._notes = _earlier_notes(folder)
        if self._drift:
            limit = _DEFAULT_LIMIT if limit is None and budget is None else limit
            self._widths = _choose(self._drift, limit, budget)
            self.state_bits = dict(zip(self._drift.names, self._widths, strict=True))
            self.verdict = _drift_verdict(self._drift, self._widths, limit)
            self._notes += _drift_notes(self._drift)
        elif not self._tables:
            problem = f"{folder} holds no {files.DRIFT} and no tables."
            cure = "Give the folder of observe or AnalysisAdam, once its run has saved."
            raise ValueError(" ".join([problem, cure, *self._notes]))
        elif limit is not None or budget is not None:
            raise ValueError(_needs_drift(folder))
        else:
            self.verdict = _tables_verdict(self._tables)
        self._folder = folder

    def groups(self, model: nn.Module, weight_decay: float = DEFAULT_GROUP_DECAY) -> list[dict[str, Any]]:
        """`leanstep.parameter_groups` of the model, each with its `state_bits`, for `leanstep.AdamW`.

        The model must be the observed one or a copy. Either may be compiled or wrapped, whole or in part.
        """
        if not self._drift:
            raise ValueError(_needs_drift(self._folder))
        if not isinstance(model, nn.Module):
            raise TypeError(f"groups takes the model itself, not a {type(model).__name__}.")
        wider = advice.patterns(self._drift, self._widths, model)
        return parameter_groups(model, weight_decay, {**wider, "*": 8})

    def __str__(self) -> str:
        return layout.as_text(self.verdict, self._drift, self._widths, self._tables, self._notes)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page. It needs matplotlib, from the extra `plot`."""
        from leanstep.analysis import page

        text = page.render(self.verdict, self._drift, self._widths, self._tables, self._notes)
        files.replace(Path(path), lambda file: file.write(text.encode(errors="replace")))


def _needs_drift(folder: Path) -> str:
    return f"{folder} has only one step's errors, which cannot choose widths. Run leanstep.analysis.observe."


def report(
    folder: str | os.PathLike[str], *, max_error: float | None = None, max_bytes: float | None = None
) -> Report:
    """Judge what `observe` or `AnalysisAdam` saved in `folder`.

    Args:
        max_error: The update error that each tensor may have, as 0.05 or "5%". The default is 10%.
        max_bytes: In its place, a budget for all of AdamW's state.
    """
    if max_error is not None and max_bytes is not None:
        raise ValueError("Give max_error or max_bytes, not both.")
    given: Any = max_error
    if isinstance(given, str) and given.strip().endswith("%"):
        given = parsers.finite("max_error", given.strip()[:-1]) / 100
    limit = None if given is None else parsers.non_negative("max_error", given)
    if limit is not None and limit >= 1:
        raise ValueError(
            f'max_error is a share below 1, not {max_error!r}. For five percent write 0.05 or "5%".'
        )
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder. Give the folder of observe or AnalysisAdam.")
    return Report(path, limit, parsers.optional(parsers.positive)("max_bytes", max_bytes))
