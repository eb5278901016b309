"""Turn saved measurements into a verdict, and into advice that an optimizer can follow."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leanstep.analysis import advice, applying, choice, files, folders, layout, saved
from leanstep.analysis.drift import GRADIENTS
from leanstep.engine.hyperparams import COMMON, DEFAULT_GROUP_DECAY, MACHINE_PARSERS
from leanstep.engine.optimizer import Optimizer
from leanstep.param_groups import parameter_groups
from leanstep.rule import parsers

_DEFAULT_MAX_ERROR = 0.1
_MOST_NAMES = 8
_KERNEL_NOTES = {
    "cpu": "The figures for bitsandbytes simulate its CPU kernel. Its CUDA kernel rounds differently.",
    "cuda": "The figures for bitsandbytes simulate its CUDA kernel from the source, and were never checked "
    "against it on a GPU.",
}


def _drift_verdict(drift: saved.Drift, widths: list[int], limit: float | None) -> str:
    large = [k for k, size in enumerate(drift.sizes) if size >= COMMON["min_quantized_numel"]]
    wider = sum(widths[k] > 8 for k in large)
    narrower = sum(widths[k] < 8 for k in large)
    size = f"{choice.count_bytes(drift.sizes, widths) / sum(drift.sizes):.2f} bytes per parameter"
    run = f"By step {int(drift.step[-1]):,}"
    if not drift.weight.any():
        return f"{run}, no parameter had a gradient, so there is nothing to judge."
    unmeasured = sum(not drift.measured[k] for k in large)
    end = f"; {unmeasured} of the {len(large)} had no gradient, and went unmeasured." if unmeasured else "."
    some = f"{wider} of {len(large)} large tensors"
    if limit is None:
        spent = f"giving {narrower} of {len(large)} large tensors 4 bits" if narrower else f"widening {some}"
        return f"{run}, the budget is best spent on {spent}, for {size}{end}"
    goal = f"within {limit * 100:g}% of fp32's update" + (f", and {narrower} can take 4" if narrower else "")
    if wider:
        return f"{run}, {some} need more than 8 bits to stay {goal}, at {size}{end}"
    kept = f"{len(large) - unmeasured} of {len(large)} large tensors" if unmeasured else "every large tensor"
    return f"{run}, 8-bit state keeps {kept} {goal}, at {size}{end}"


def _gradient_note(drift: saved.Drift, takes: list[bool | None]) -> str:
    if GRADIENTS not in drift.codes:
        return "This file has no measures of 4-bit state or 8-bit gradients. Observe again for those."
    whole = [name for name, own in zip(drift.names, takes, strict=True) if own is False]
    count = takes.count(True)
    note = f"{count} of {count + len(whole)} measured large tensors can take 8-bit gradients"
    return f"{note}. These cannot: {_listed(whole)}." if whole else f"{note}."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _drift_notes(drift: saved.Drift) -> list[str]:
    """What a reader must know to trust the figures."""
    notes = []
    if idle := [name for name, measured in zip(drift.names, drift.measured, strict=True) if not measured]:
        notes.append(f"Not measured, for want of a gradient: {_listed(idle)}.")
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
        grad_bits: 8 for each parameter whose error stays within the limit with 8-bit gradients too, or None.
    """

    def __init__(self, folder: Path, limit: float | None, budget: float | None) -> None:
        self._drift = saved.read_drift(folder / files.DRIFT) if (folder / files.DRIFT).exists() else None
        self._tables = saved.read_tables(folder)
        self._widths: list[int] = []
        self.state_bits: dict[str, int] = {}
        self.grad_bits: dict[str, int | None] = {}
        earlier = folders.earlier_runs(folder)
        self._notes = [f"The run that had this folder before is in {earlier[-1]}."] if earlier else []
        if self._drift:
            limit = _DEFAULT_MAX_ERROR if limit is None and budget is None else limit
            self._widths = choice.state_bits(self._drift, limit, budget)
            self.state_bits = dict(zip(self._drift.names, self._widths, strict=True))
            takes = choice.take_packed_gradients(
                self._drift, self._widths, _DEFAULT_MAX_ERROR if limit is None else limit
            )
            self.grad_bits = {x: 8 if own else None for x, own in zip(self._drift.names, takes, strict=True)}
            self.verdict = _drift_verdict(self._drift, self._widths, limit)
            self._notes += [_gradient_note(self._drift, takes)] if any(self._drift.measured) else []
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
        patterns = advice.patterns(self._observed("groups", model), self._widths, model)
        return parameter_groups(model, weight_decay, {**patterns, "*": 8})

    def apply(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, *, grad_bits: int | None = None
    ) -> Optimizer:
        """Give a running Adam or AdamW the chosen `state_bits`, and return the optimizer to go on with.

        Its moments, step counts, groups and hyperparameters stay, so its scheduler goes on working. One of
        ours is changed in place. One of torch's hands its state over to a new one of ours.

        Args:
            grad_bits: With 8, the parameters that can take them also get 8-bit gradients.
        """
        drift = self._observed("apply", model)
        packs = MACHINE_PARSERS["grad_bits"]("grad_bits", grad_bits)
        if packs and GRADIENTS not in drift.codes:
            raise ValueError(f"{self._folder} has no measures of 8-bit gradients. Observe the run again.")
        params = advice.measured_parameters(drift, self._widths, model)
        packed = {param for k, param in params.items() if self.grad_bits[drift.names[k]]} if packs else None
        return applying.apply(optimizer, {param: self._widths[k] for k, param in params.items()}, packed)

    def _observed(self, method: str, model: nn.Module) -> saved.Drift:
        if not self._drift:
            raise ValueError(_needs_drift(self._folder))
        if not isinstance(model, nn.Module):
            raise TypeError(f"{method} takes the model itself, not a {type(model).__name__}.")
        return self._drift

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
