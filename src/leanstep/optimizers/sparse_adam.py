"""SparseAdam, with torch.optim's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint.dialect import Dialect, Entries
from leanstep.engine.hyperparams import CommonOptions
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers import adam
from leanstep.rule import Fraction, Hyperparams, NonNegative, State, Value, ops
from leanstep.rule.define import built_in_rule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@built_in_rule(
    state=lambda hp: {name: adam.moments(hp)[name] for name in ("exp_avg", "exp_avg_sq")},
    hyperparams=dict(betas=Fraction(length=2), eps=NonNegative()),
    flags=dict(**adam.MOMENT_FLAGS, is_lazy=lambda group: True),
    sparse=True,
    needs_sparse=True,
)
def sparse_adam(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    adam.update_moments(g, state, hp)
    first, second = adam.bias_corrections(state, hp)
    return p - hp.lr * second / first * (state.exp_avg / (ops.sqrt(state.exp_avg_sq) + hp.eps))


class _Dialect(Dialect):
    def write_state(self, state: Entries, group: Entries) -> Entries:
        return {**state, "step": int(state["step"])}


class SparseAdam(Optimizer, rule=sparse_adam):
    """torch.optim.SparseAdam with 2.03 bytes of state per parameter, or 2 + 8/C for rows of C up to 256.

    Repeated indices are summed. Then, only where the gradient has entries, and with the tensor's step t::

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        p ← p − lr · √(1 − β₂ᵗ)/(1 − β₁ᵗ) · m / (√v + eps)

    An absent row keeps its weights and state exactly. Dense gradients are refused. The other options are
    those of `AdamW`.

    Example:
        >>> import torch, leanstep
        >>> table = torch.nn.Embedding(1000, 64, sparse=True)
        >>> optimizer = leanstep.SparseAdam(table.parameters())
        >>> table(torch.tensor([7, 7, 40])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.moments(table.weight)["exp_avg"].any(1).nonzero().flatten().tolist()
        [7, 40]
    """

    _dialect = _Dialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, maximize=maximize, **common)
