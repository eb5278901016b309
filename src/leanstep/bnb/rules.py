"""What bitsandbytes adds to the usual formulas, as rules and as wrappers of rules."""

import torch
from torch import Tensor

from leanstep.checkpoint.bitsandbytes import NORM_HISTORY_KEY
from leanstep.optimizers import adam, sgd
from leanstep.rule import Array, Count, Flag, Hyperparams, NonNegative, State, Value, ops
from leanstep.rule.define import Rule, Update
from leanstep.rule.tracing import keep_state_where

NORM_HISTORY = 100
"""How many of a tensor's gradient norms percentile clipping remembers. As a percentile, it turns that off."""


def _limited_lr(p: Value, length: Value, hp: Hyperparams) -> Value:
    """A direction may be at most `max_unorm` times as long as the weights, unless those are all zero."""
    if not hp.limits_update:
        return hp.lr
    limit = hp.max_unorm * ops.norm(p)
    return ops.where((length > limit) & (limit > 0), hp.lr * limit / length, hp.lr)


def _lamb(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    decayed, m, root = adam.decay_and_average(p, g, state, hp)
    first, second = adam.bias_corrections(state, hp) if hp.bias_correction else (1, 1)
    u = m / (root / second + hp.eps)
    # bitsandbytes measures u with both corrections on CUDA, and with neither on the CPU.
    length = ops.norm(u) / (first if hp.corrected_norm else second)
    return decayed - _limited_lr(p, length, hp) / first * u


def _lars(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    u = sgd.direction(p, g, state, hp)
    return p - _limited_lr(p, ops.norm(u), hp) * u


def _limited(inner: Rule, update: Update, **flags: Flag) -> Rule:
    hyperparams = dict(max_unorm=NonNegative(), **flags)
    return inner.extend(update, hyperparams=hyperparams, limits_update=lambda group: group["max_unorm"] > 0)


LAMB = _limited(adam.adam, _lamb, bias_correction=Flag(True), corrected_norm=Flag(False))
LARS = _limited(sgd.sgd, _lars)


def limit_to_percentile(squares: Tensor, history: Tensor, steps: Tensor, ranks: Tensor) -> tuple[Tensor, ...]:
    """Record each tensor's squared norm in its row of `history`. Return the new rows, limits and factors.

    The first norm fills its row. One that is not finite is left out, and a limit of zero does not clip.
    """
    places = torch.arange(NORM_HISTORY, device=history.device) == steps[:, None] % NORM_HISTORY
    empty = (steps == 1) | (history.amax(1) == 0)
    recorded = squares.to(history.dtype)[:, None]
    history = torch.where((places | empty[:, None]) & (recorded < torch.inf), recorded, history)
    limits = history.sort().values.gather(1, ranks.long()[:, None])[:, 0].sqrt()
    norms = squares.sqrt()
    return history, limits, torch.where((norms > limits) & (limits > 0), limits / norms, 1.0)


def with_percentile_clipping(inner: Rule) -> Rule:
    def update(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
        if hp.clips_to_percentile:
            given = ops.sum(g * g), state.gnorm_vec, state.step, hp.percentile_clipping
            state.gnorm_vec, _, factor = ops.on_tensors(limit_to_percentile, 3, *given)
            g = g * factor
        return inner.update(p, g, state, hp)

    return inner.extend(
        update,
        state={NORM_HISTORY_KEY: Array((NORM_HISTORY,))},
        hyperparams=dict(percentile_clipping=Count()),
        clips_to_percentile=lambda group: group["percentile_clipping"] < NORM_HISTORY,
    )


def with_skip_zeros(inner: Rule) -> Rule:
    def update(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
        stepped = inner.update(p, g, state, hp)
        if not hp.skip_zeros:
            return stepped
        keep_state_where(g == 0, state)
        return ops.where(g == 0, p, stepped)

    return inner.extend(update, hyperparams=dict(skip_zeros=Flag()))
