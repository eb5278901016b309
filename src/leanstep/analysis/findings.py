"""Turn saved measurements into a verdict, and choose the bits of each tensor's state."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from leanstep.analysis import advice, files, folders, layout, saved
from leanstep.engine.hyperparams import COMMON, DEFAULT_GROUP_DECAY
from leanstep.param_groups import parameter_groups
from leanstep.rule import parsers

_BYTES_PER_PARAM = {8: 2 + 1 / 32, 16: 4, 32: 8}
_DEFAULT_MAX_ERROR = 0.1
_MOST_NAMES = 8
_KERNEL_NOTES = {
    "cpu": "The figures for bitsandbytes simulate its CPU kernel. Its CUDA kernel rounds differently.",
    "cuda": "The figures for bitsandbytes simulate its CUDA kernel from the source, and were never checked "
    "against it on a GPU.",
}


def _bytes(size: int, bits: int) -> float:
    return size * _BYTES_PER_PARAM[bits]


def _choose_bits(drift: saved.Drift, limit: float | None, budget: float | None) -> list[int]:
    """Each tensor's bits: the fewest that keep its error within `limit`, or the best use of `budget`."""
    errors = [{8: a, 16: b, 32: 0.0} for a, b in drift.by_tensor("error")[:2].nan_to_num(0.0).T.tolist()]
    widths = [8 if size >= COMMON["min_quantized_numel"] else 32 for size in drift.sizes]
    if budget is None:
        pairs = zip(widths, errors, strict=True)
        return [min(b for b in error if b >= least and error[b] <= (limit or 0)) for least, error in pairs]
    left = budget - sum(map(_bytes, drift.sizes, widths))
    if left < 0:
        raise ValueError(f"max_bytes is too small: at 8 bits the state takes {budget - left:,.0f} bytes.")
    # How much squared error each byte saves when a tensor's bits double.
    gains = [
        ((e[b] ** 2 - e[2 * b] ** 2) / (_BYTES_PER_PARAM[2 * b] - _BYTES_PER_PARAM[b]), k, b)
        for k, e in enumerate(errors)
        for b in (8, 16)
    ]
    for gain, k, bits in sorted(gains, reverse=True):
        cost = _bytes(drift.sizes[k], 2 * bits) - _bytes(drift.sizes[k], bits)
        if widths[k] == bits and gain > 0 and cost <= left:
            widths[k] = 2 * bits
            left -= cost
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
        more = f" and {len(idle) - _MOST_NAMES} more" if len(idle) > _MOST_NAMES else ""
        notes.append(f"Not measured, for want of a gradient: {', '.join(idle[:_MOST_NAMES])}{more}.")
    if not drift.kernels:
        notes.append(
            "An older leanstep wrote this file, and its figures for bitsandbytes can be far too high. "
            "Observe again to correct them."
        )
    return notes + [note for kernel, note in _KERNEL_NOTES.items() if kernel in drift.kernels]


def _tables_verdict(tables: saved.Tables) -> str:
    worst, (error, _) = max(layout.mean_errors(tables).items(), key=lambda item: item[1][0])
    return (
        f"In a single step the code moves the update by at most {error:.2g} learning rates on "
        f"average, in {worst}; what builds up over many steps shows only under leanstep.analysis.observe."
    )


class Report:
    """What `report` returns. `print` it for a short table.

    Attributes:
        verdict: The finding, in one sentence.
        state_bits: The bits of each parameter's state, by name. It is empty unless the observer has run. A
            parameter that never had a gradient has AdamW's default.
    """

    def __init__(self, folder: Path, limit: float | None, budget: float | None) -> None:
        self._drift = saved.read_drift(folder / files.DRIFT) if (folder / files.DRIFT).exists() else None
        self._tables = saved.read_tables(folder)
        self._widths: list[int] = []
        self.state_bits: dict[str, int] = {}
        earlier = folders.earlier_runs(folder)
        self._notes = [f"The run that had this folder before is in {earlier[-1]}."] if earlier else []
        if self._drift:
            limit = _DEFAULT_MAX_ERROR if limit is None and budget is None else limit
            self._widths = _choose_bits(self._drift, limit, budget)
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
    """Report on the measurements that `observe` or `AnalysisAdam` saved in `folder`.

    Args:
        max_error: The update error that each tensor may have, as 0.05 or "5%". The default is 10%.
        max_bytes: A budget for all of AdamW's state, in place of `max_error`.
    """
    if max_error is not None and max_bytes is not None:
        raise ValueError("Give max_error or max_bytes, not both.")
    given: Any = max_error
    if isinstance(given, str) and given.strip().endswith("%"):
        given = parsers.finite("max_error", given.strip()[:-1]) / 100
    limit = None if given is None else parsers.non_negative("max_error", given)
    if limit is not None and limit >= 1:
        cure = 'For five percent write 0.05 or "5%".'
        raise ValueError(f"max_error is a share below 1, not {max_error!r}. {cure}")
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder. Give the folder of observe or AnalysisAdam.")
    return Report(path, limit, parsers.optional(parsers.positive)("max_bytes", max_bytes))
