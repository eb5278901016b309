"""Adagrad, with torch.optim's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.checkpoint.dialect import Dialect, Entries
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import Hyperparams, NonNegative, Square, State, Value, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.parsers import torch_hints

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=dict(sum=Square()),
    hyperparams=dict.fromkeys(
        ("lr_decay", "initial_accumulator_value", "eps", "weight_decay"), NonNegative()
    ),
    flags=dict(is_lazy=lambda group: group["weight_decay"] == 0),
    sparse=True,
)
def adagrad(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    g = g + hp.weight_decay * p
    state.sum = ops.where(state.sum == 0, hp.initial_accumulator_value, state.sum) + g * g
    return p - hp.lr / (1 + (state.step - 1) * hp.lr_decay) * (g / (ops.sqrt(state.sum) + hp.eps))


class _Dialect(Dialect):
    def write_state(self, state: Entries, group: Entries) -> Entries:
        """A sum that no gradient has reached is zero here."""
        if "sum" not in state or not group["initial_accumulator_value"]:
            return state
        return {**state, "sum": state["sum"] + (state["sum"] == 0) * group["initial_accumulator_value"]}


class Adagrad(Optimizer, rule=adagrad, hints=torch_hints("foreach", "fused")):
    """torch.optim.Adagrad with 1.02 bytes of state per parameter.

    At a parameter's step t, with g the gradient plus weight_decay·p::

        s ← s + g²                              (from initial_accumulator_value)
        p ← p − lr/(1 + (t − 1)·lr_decay) · g / (√s + eps)

    A sparse step costs only what it touches, unless there is weight decay, which moves every row. The other
    options are those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> weight = torch.nn.Parameter(torch.zeros(()))
        >>> weight.grad = torch.tensor(3.0)
        >>> leanstep.Adagrad([weight], lr=1, initial_accumulator_value=7).step()
        >>> weight.item()
        -0.75

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", 2011.
    """

    _bnb_format = bnb_formats.ADAGRAD
    _dialect = _Dialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps)
        hints = dict(foreach=foreach, differentiable=differentiable, fused=fused)
        super().__init__(params, lr, weight_decay=weight_decay, maximize=maximize, **own, **hints, **common)

    def share_memory(self) -> None:
        """Create the state now, in shared memory, so that several processes can step it (Hogwild).

        As with the weights, two processes that write at once can undo one another. With 8-bit state that can
        also distort the sums in a block of 256. A step still never moves a weight by more than `lr`.
        """
        if self.defaults["offload"] == "disk":
            raise ValueError('State on disk cannot move to shared memory. Remove offload="disk".')
        with self._stepper.lock:
            self._sync_state_with_options(self._params())
            for group in self._groups():
                for param in group.params:
                    for key in self.state[param].keys() & group.config.keys():
                        self.state[param][key].share_memory_()
