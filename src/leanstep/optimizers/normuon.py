"""NorMuon, with dion's arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint.dialect import Entries
from leanstep.engine.hyperparams import CommonOptions
from leanstep.optimizers import cautious, muon, newton_schulz
from leanstep.rule import (
    Flag,
    Fraction,
    Hyperparams,
    State,
    Statistic,
    Value,
    ops,
    parsers,
)
from leanstep.rule.kinds import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack

_EPS = 1e-8


def _normalized(o: Value, state: State, hp: Hyperparams) -> Value:
    """Give each row the same size over time, and keep the matrix's norm."""
    squares = ops.sum(o * o, per="row")
    state.variance_neuron = ops.ema(state.variance_neuron, squares / ops.matrix_shape()[1], hp.muon_beta2)
    factor = 1 / (ops.sqrt(state.variance_neuron) + _EPS)
    before = ops.sqrt(ops.sum(squares, per="matrix"))
    after = ops.sqrt(ops.sum(squares * factor**2, per="matrix"))
    return o * (factor * before / ops.maximum(after, _EPS))


def _update(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    if muon.is_muon(hp):
        u = _normalized(muon.orthogonalized_momentum(g, state, hp), state, hp) * muon.scale(hp)
    else:
        u = muon.adamw_direction(g, state, hp)
    return cautious.decayed(p, u, hp, hp.cautious_wd) - hp.lr * u


def _state(hp: Hyperparams) -> dict[str, Kind]:
    rows = dict(variance_neuron=Statistic("row", signed=False)) if muon.is_muon(hp) else {}
    return {**muon.state_of(hp), **rows}


normuon = dataclasses.replace(
    muon.muon,
    name="normuon",
    update=_update,
    state=_state,
    hyperparams={**muon.HYPERPARAMS, "muon_beta2": Fraction(), "cautious_wd": Flag()},
    flags={**muon.muon.flags, "scaling": lambda group: group["adjust_lr"]},
)

_ALIASES = {"mu": "momentum", "epsilon": "eps"}
_ADAMW_KEYS = {"momentum": "exp_avg", "variance": "exp_avg_sq"}


class _Dialect(muon.MuonDialect):
    """dion counts steps in the group, and keeps Muon's momentum as a sum where we keep an average."""

    def read_group(self, group: Entries) -> Entries:
        return {_ALIASES.get(key, key): x for key, x in super().read_group(group).items() if key != "step"}

    def read_state(self, state: Entries, group: Entries) -> Entries:
        own = {"step": group.get("step"), **state}
        if "variance_neuron" not in own:
            return {_ADAMW_KEYS.get(key, key): x for key, x in own.items()}
        if isinstance(own.get("momentum"), Tensor):
            own["momentum_buffer"] = own.pop("momentum").float() * (
                1 - parsers.fraction("mu", group.get("mu"))
            )
        return own

    def write_group(self, group: Entries, step: int) -> Entries:
        theirs = {alias: group[name] for alias, name in _ALIASES.items()}
        theirs.update(zip(("beta1", "beta2"), group["betas"], strict=True))
        theirs.update(algorithm="normuon" if group["use_muon"] else "adamw", step=step)
        return {**group, **theirs, "flatten": group["flatten"] is not False}

    def write_state(self, state: Entries, group: Entries) -> Entries:
        own = {key: x for key, x in state.items() if key != "step"}
        if "momentum_buffer" in own:
            own["momentum"] = own.pop("momentum_buffer") / (1 - group["momentum"])
        theirs = {name: key for key, name in _ADAMW_KEYS.items()}
        return {theirs.get(key, key): x for key, x in own.items()}


_HINTS = {**muon.HINTS, "adjust_lr": parsers.optional(parsers.one_of("spectral_norm", "rms_norm"))}


class NorMuon(muon.MuonBase, rule=normuon, hints=_HINTS, aliases=_ALIASES):
    """Muon whose rows move equally far, with one more float32 for each row: 1.02 bytes per parameter.

    With O as in `Muon`::

        v ← β₂·v + (1 − β₂)·mean of O² in each row
        N ← O / (√v + 10⁻⁸)
        p ← p·(1 − lr·λ) − lr·s · N·‖O‖/‖N‖

    Args:
        distributed_mesh: A harmless hint. Each parameter says how it is sharded.
        mu, epsilon: Muon's momentum and eps. Groups hold them under those names, and may be given either.
        muon_beta2: β₂.
        cautious_wd: Decay only the weights that the update moves towards zero.
        adjust_lr: "spectral_norm" has s = √(R/C), "rms_norm" has s = 0.2·√max(R, C), and None has s = 1.
        use_muon, betas, flatten, ns_coefficients, ns_steps, maximize, common: As for `Muon`. A group may
            also say `algorithm="adamw"`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
        >>> weight.grad = torch.tensor([[1.0, 0.0], [0.0, 0.01]])
        >>> leanstep.NorMuon([weight]).step()
        >>> torch.allclose(weight[0, 0], weight[1, 1])
        True

    Li et al., "NorMuon: Making Muon more efficient and scalable", 2025.
    """

    _dialect = _Dialect()

    def __init__(
        self,
        params: ParamsT,
        distributed_mesh: Any = None,
        lr: float | Tensor = 0.01,
        mu: float = 0.95,
        muon_beta2: float = 0.95,
        betas: Sequence[float] = (0.9, 0.95),
        weight_decay: float = 0.01,
        cautious_wd: bool = False,
        epsilon: float = 1e-8,
        nesterov: bool = False,
        adjust_lr: str | None = "spectral_norm",
        flatten: bool | None = None,
        *,
        use_muon: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = newton_schulz.COEFFICIENTS,
        ns_steps: int = 5,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        if isinstance(distributed_mesh, int | float | str | Tensor):
            raise TypeError("NorMuon's second argument is distributed_mesh, as in dion. Pass lr by keyword.")
        own: dict[str, Any] = dict(momentum=mu, muon_beta2=muon_beta2, betas=betas, weight_decay=weight_decay)
        own.update(
            cautious_wd=cautious_wd, eps=epsilon, nesterov=nesterov, adjust_lr=adjust_lr, flatten=flatten
        )
        own.update(use_muon=use_muon, ns_coefficients=ns_coefficients, ns_steps=ns_steps, maximize=maximize)
        super().__init__(params, lr, **{**own, **common})
