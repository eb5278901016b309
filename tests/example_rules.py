"""A factored rule and a matrix rule, each with no engine code."""

import torch

from leanstep.engine.optimizer import Optimizer
from leanstep.rule import Flag, Fraction, Momentum, NonNegative, Real, Square, Statistic, ops, rule


@rule(
    state=dict(row_var=Statistic("row"), col_var=Statistic("column"), variance=Square(min_bits=32)),
    hyperparams=dict(
        lr=Real(1e-2),
        beta2_decay=Real(-0.8),
        eps=NonNegative((2.0**-23, 1e-3)),
        d=NonNegative(1.0),
        weight_decay=NonNegative(0.0),
    ),
)
def adafactor(p, g, state, hp):
    beta = 1 - state.step**hp.beta2_decay
    eps1, eps2 = hp.eps
    if hp.is_matrix:
        state.row_var = ops.ema(state.row_var, ops.mean(g * g, per="row"), beta)
        state.col_var = ops.ema(state.col_var, ops.mean(g * g, per="column"), beta)
        variance = state.row_var / ops.maximum(ops.mean(state.row_var, per="matrix"), eps1) * state.col_var
    else:
        state.variance = ops.ema(state.variance, g * g, beta)
        variance = state.variance
    u = g / ops.sqrt(ops.maximum(variance, eps1**2))
    size = ops.minimum(hp.lr, state.step**-0.5) * ops.maximum(eps2, ops.rms(p))
    return p * (1 - hp.lr * hp.weight_decay) - size / ops.maximum(1, ops.rms(u) / hp.d) * u


class Adafactor(Optimizer, rule=adafactor):
    """torch.optim.Adafactor."""


def orthogonalized(x):
    _, rows, columns = x.shape
    x = x.mT if rows > columns else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT.float() * (rows / columns) ** 0.5 if rows > columns else x


@rule(
    state=dict(momentum_buffer=Momentum()),
    hyperparams=dict(
        lr=Real(1e-3), weight_decay=NonNegative(0.1), momentum=Fraction(0.95), nesterov=Flag(True)
    ),
    flattens=lambda flags: True,
)
def muon(p, g, state, hp):
    state.momentum_buffer = ops.ema(state.momentum_buffer, g, hp.momentum)
    u = ops.ema(state.momentum_buffer, g, hp.momentum) if hp.nesterov else state.momentum_buffer
    return p * (1 - hp.lr * hp.weight_decay) - hp.lr * ops.on_matrix(orthogonalized, u, torch.bfloat16)


class Muon(Optimizer, rule=muon):
    """torch.optim.Muon."""
