"""Options that any rule can take, as functions from a rule to a rule."""

from leanstep.rule import ops
from leanstep.rule.define import Rule
from leanstep.rule.hyperparams import Flag, NonNegative
from leanstep.rule.ops import Value
from leanstep.rule.tracing import Hyperparams, State

CLIP_EPS = 1e-6
"""What torch.nn.utils.clip_grad_norm_ adds to the norm."""


def with_maximize(inner: Rule) -> Rule:
    def update(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
        return inner.update(p, -g if hp.maximize else g, state, hp)

    return inner.extend(update, hyperparams=dict(maximize=Flag(False)))


def with_max_grad_norm(inner: Rule) -> Rule:
    """The kernels scale each gradient as they read it, so `p.grad` is never rewritten."""

    def update(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
        if hp.max_grad_norm is not None:
            g = g * ops.minimum(hp.max_grad_norm / (ops.norm(g, per="optimizer") + CLIP_EPS), 1)
        return inner.update(p, g, state, hp)

    return inner.extend(update, hyperparams=dict(max_grad_norm=NonNegative(None)))
