"""What FairseqAdafactor and CAME share: averages that are kept for each row and each column."""

from leanstep.rule import Hyperparams, Square, State, Statistic, Value, ops
from leanstep.rule.kinds import Kind
from leanstep.rule.ops import Operand


def factors(name: str) -> dict[str, Kind]:
    return {f"{name}_row": Statistic("row", signed=False), f"{name}_col": Statistic("column", signed=False)}


def second_moments(hp: Hyperparams) -> dict[str, Kind]:
    return factors("exp_avg_sq") if hp.is_matrix else dict(exp_avg_sq=Square(min_bits=32))


def inverse_roots(state: State, name: str, x: Value, beta: Operand, eps: Value) -> tuple[Value, Value]:
    """Average x² + eps by row and by column. The product of the two results is 1 / √(that average)."""
    rows = ops.ema(getattr(state, f"{name}_row"), ops.mean(x * x, per="row") + eps, beta)
    columns = ops.ema(getattr(state, f"{name}_col"), ops.mean(x * x, per="column") + eps, beta)
    setattr(state, f"{name}_row", rows)
    setattr(state, f"{name}_col", columns)
    return (rows / ops.mean(rows, per="matrix")) ** -0.5, columns**-0.5


def clipped_update(g: Value, state: State, hp: Hyperparams, beta: Operand) -> Value:
    """g over the root of its second moment, with an rms of at most `clip_threshold`."""
    if hp.is_matrix:
        by_row, by_column = inverse_roots(state, "exp_avg_sq", g, beta, hp.eps[0])
        u = g * by_row * by_column
    else:
        state.exp_avg_sq = ops.ema(state.exp_avg_sq, g * g + hp.eps[0], beta)
        u = g / ops.sqrt(state.exp_avg_sq)
    return u / ops.maximum(1, ops.rms(u) / hp.clip_threshold)
