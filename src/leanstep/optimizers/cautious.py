"""Cautious updates (Liang et al., 2024) and cautious weight decay (Chen et al., 2025).

Both test a sign times a value, since the product of two small values could underflow.
"""

from leanstep.checkpoint.dialect import Dialect, Entries
from leanstep.rule import Flag, Hyperparams, Value, ops

OPTIONS = dict(cautious=Flag(False), cautious_decay=Flag(False))

_LEAST_SHARE = 1e-3


def masked(update: Value, momentum: Value, g: Value) -> Value:
    """Keep the elements whose momentum has the gradient's sign, and divide by their share of the tensor."""
    agrees = ops.sign(momentum) * g > 0
    return ops.where(agrees, update, 0) / ops.maximum(ops.mean(agrees), _LEAST_SHARE)


def decayed(p: Value, update: Value, hp: Hyperparams, is_cautious: bool) -> Value:
    """Cautious decay spares the weights that the update moves away from zero."""
    smaller = p * (1 - hp.lr * hp.weight_decay)
    return ops.where(ops.sign(update) * p < 0, p, smaller) if is_cautious else smaller


class TimmDialect(Dialect):
    """timm says `caution`."""

    def read_group(self, group: Entries) -> Entries:
        return {"cautious" if key == "caution" else key: x for key, x in group.items()}

    def write_group(self, group: Entries, step: int) -> Entries:
        return {"caution" if key == "cautious" else key: x for key, x in group.items()}
