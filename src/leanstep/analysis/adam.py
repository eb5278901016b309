"""AnalysisAdam: fairseq's Adam, which also tabulates what 8-bit state would do to each step."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.analysis import codings, files, folders
from leanstep.analysis.codings import Code, Coding, NearestEntry
from leanstep.codecs import books
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import Group
from leanstep.engine.hyperparams import CommonOptions
from leanstep.optimizers.fairseq import FIXED, FairseqAdam, fairseq_adam
from leanstep.rule import Array, Hyperparams, State, Value, parsers
from leanstep.state import sharding
from leanstep.state.layout import spans, to_blocks
from leanstep.state.schema import local_real_view

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MODES = "dynamic-blockwise", "dynamic", "linear", "quantile", "leanstep", "minifloat"
_ANALYSED = range(8193, 50_000_001)


def _coding(mode: Any, m: Tensor, v: Tensor) -> Coding:
    if mode == "dynamic-blockwise":
        return codings.dynamic(4096)
    if mode in ("leanstep", "minifloat"):
        return codings.EIGHT_BIT if mode == "leanstep" else codings.MINIFLOATS
    if mode == "quantile":
        return Coding(*(NearestEntry(books.quantiles(x, 1 / 512, 256), scale=x.new_ones(())) for x in (m, v)))
    create = books.create_dynamic_map if mode == "dynamic" else books.create_linear_map
    return Coding(*(NearestEntry(create(x is m), scale=x.abs().max()) for x in (m, v)))


def _update(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    for name in _TABLES:  # reading a table has it allocated and saved; `_tabulate` fills it
        getattr(state, name)
    return fairseq_adam.update(p, g, state, hp)


_TABLES = {
    name: Array((256, 256), torch.int64 if name == "counts" else torch.float32) for name in files.TABLES
}
_NO_AMSGRAD = {"amsgrad": parsers.unsupported("use FairseqAdam for it")}


class AnalysisAdam(FairseqAdam, rule=fairseq_adam.extend(_update, _TABLES), hints=_NO_AMSGRAD, fixed=FIXED):
    """The AnalysisAdam of early bitsandbytes releases, in plain torch. The update is `FairseqAdam`'s.

    After each step, the moments of every tensor with 8,193 to 50 million elements are encoded and decoded.
    With u = m / (√v + eps), each element adds |ũ − u|, |ũ − u| / (|u| + 1e-6) and 1 to the tables
    "abserrors", "relerrors" and "counts" in its state, at the row and column of its two codes. That never
    affects training. The tables take 1 MB for each tensor. They show one step's error;
    `leanstep.analysis.observe` shows what builds up.

    Args:
        amsgrad: Must be False.
        bnb_analysis: "dynamic-blockwise", "dynamic", "linear" or "quantile"; leanstep's codes as "leanstep"
            or "minifloat"; or your own one-byte `Code`, or a pair of them for the two moments.
        savedir: Where rank 0 writes a tensor's tables at every 100th of its steps. None or "" writes nothing.
            What an earlier run left there moves to a subfolder.
        foreach, fused, capturable: Harmless hints.
        differentiable: Must be False.
    """

    _folder: folders.Folder | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        bnb_analysis: str | Code | Sequence[Code] = "dynamic-blockwise",
        savedir: str | os.PathLike[str] | None = None,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        # Only checked: a distributed checkpoint must hold every key of a live group.
        hints = dict(foreach=foreach, fused=fused, capturable=capturable, differentiable=differentiable)
        for name, parse in parsers.torch_hints("foreach", "fused", "capturable").items():
            parse(name, hints[name])
        self.analysis: Any = bnb_analysis
        self.savedir = savedir
        self._mode()
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **common)
        self._take_folder()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "analysis": self.analysis, "savedir": self.savedir}

    def _mode(self) -> str | Coding:
        """What `analysis`, which may be assigned at any time, stands for now."""
        if isinstance(self.analysis, str):
            if self.analysis == "my-quantization-routine":
                raise ValueError(
                    "Pass the routine itself as bnb_analysis: an object with encode() and decode()."
                )
            self.analysis = parsers.one_of(*_MODES)("bnb_analysis", self.analysis)
            return self.analysis
        coding = codings.from_user("bnb_analysis", self.analysis)
        if any(code.dtype not in (torch.uint8, torch.int8) for code in coding):
            raise ValueError("The tables have 256 rows, so the dtype of bnb_analysis must be uint8 or int8.")
        return coding

    def _take_folder(self) -> None:
        """Follow `savedir`, which may be assigned at any time. A copy takes its folder at its first step."""
        if self._folder and self.savedir and Path(self._folder.given) == Path(self.savedir):
            return
        if self._folder:
            self._folder.release()
        self._folder = folders.Folder("savedir", self.savedir, folders.TABLES) if self.savedir else None

    def _update(self, groups: Groups, bucket: tuple[int, Groups] | None = None) -> None:
        mode = self._mode()
        self._take_folder()
        super()._update(groups, bucket)
        due: dict[str, Tensor] = {}
        for group in bucket[1] if bucket else groups:
            for param in group.params:
                if param.grad is None or param.numel() not in _ANALYSED:
                    continue
                self._tabulate(param, mode, float(group.source["eps"]))
                if self._folder and files.is_writer() and int(self.state[param]["step"]) % 100 == 0:
                    due |= self._table_files(group, param)
        if self._folder:
            self._folder.save(due)

    def _table_files(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        prefix = [f"group{group.number}"] if group.number else []
        stem = "_".join(map(str, [*prefix, group.position_of(param), *param.shape]))
        tables = {key: self.state[param][key].cpu() for key in files.TABLES}
        tables["counts"] = tables["counts"].double()
        return {f"{stem}_{word}.pkl": tables[key] for key, word in files.TABLES.items()}

    def _tabulate(self, param: Tensor, mode: str | Coding, eps: float) -> None:
        state, moments = self.state[param], self.moments(param)
        m, v = (local_real_view(moments[name]).float().view(-1) for name in ("exp_avg", "exp_avg_sq"))
        if sharding.is_sharded(param) and len(m) < 256:
            return
        coding = mode if isinstance(mode, Coding) else _coding(mode, m, v)
        for span in spans(m):
            size, exact = span.stop - span.start, (to_blocks(m[span]), to_blocks(v[span]))
            index = to_blocks(torch.arange(span.start, span.stop, device=m.device))
            first, second = coding.round_trip(*exact, index, state["step"])
            u = exact[0] / (exact[1].sqrt() + eps)
            error = (first.values / (second.values.sqrt() + eps) - u).abs().nan_to_num(0.0, 0.0)
            row, column = (
                x.codes.long() + (128 if x.codes.dtype == torch.int8 else 0) for x in (first, second)
            )
            cells = (row * 256 + column).view(-1)[:size]
            for key, added in zip(
                files.TABLES, (error, error / (u.abs() + 1e-6), torch.ones_like(u)), strict=True
            ):
                # Summed apart first, or small terms would be lost beside the total. A span has fewer than 2²⁴
                # elements, so float32 counts it exactly.
                sums = u.new_zeros(256 * 256).index_add_(0, cells, added.view(-1)[:size].nan_to_num(0.0))
                state[key] += sums.view(256, 256).to(state[key].dtype)
