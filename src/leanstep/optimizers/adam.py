"""Adam and AdamW, with torch.optim's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from leanstep._compat.torch_private import ParamsT
from leanstep.checkpoint import bnb_formats
from leanstep.codecs.relative import QUICK_BETA
from leanstep.engine.hyperparams import CommonOptions, Options
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers import cautious
from leanstep.rule import Flag, Fraction, Hyperparams, Momentum, NonNegative, Square, State, Value, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import FadingMomentum, Slot
from leanstep.rule.parsers import torch_hints

if TYPE_CHECKING:
    from typing_extensions import Unpack


def moments(hp: Hyperparams, amsgrad: bool = False) -> dict[str, Slot]:
    """For a rule that has `MOMENT_FLAGS`."""
    kind = FadingMomentum if hp.momentum_fades else Momentum
    return dict(
        exp_avg=kind(relative_to="exp_avg_sq", min_bits=4 if hp.is_bounded else 16),
        # At 8 bits a running maximum of v would ratchet up on the rounding noise.
        exp_avg_sq=Square(min_bits=16 if amsgrad else 4),
        max_exp_avg_sq=Square(min_bits=16),
    )


def is_bounded(group: Options) -> bool:
    """|m| / √v is bounded only if m² decays faster than v."""
    return float(group["betas"][0]) ** 2 < float(group["betas"][1])


MOMENT_FLAGS: dict[str, Callable[[Options], bool]] = dict(
    is_bounded=is_bounded, momentum_fades=lambda group: float(group["betas"][0]) <= QUICK_BETA
)


def can_take_four_bits(group: Options) -> bool:
    return is_bounded(group) and group.get("block_wise", True) and not group["amsgrad"]


def _check(group: Options) -> None:
    if group["state_bits"] == 4 and not can_take_four_bits(group):
        raise ValueError(
            "state_bits=4 has no code for amsgrad, block_wise=False, or betas with β₁² ≥ β₂. Use 8."
        )


def update_moments(g: Value, state: State, hp: Hyperparams) -> None:
    state.exp_avg = ops.ema(state.exp_avg, g, hp.betas[0])
    state.exp_avg_sq = hp.betas[1] * state.exp_avg_sq + (1 - hp.betas[1]) * g * g


def bias_corrections(state: State, hp: Hyperparams) -> tuple[Value, Value]:
    """What m and √v are divided by."""
    return 1 - hp.betas[0] ** state.step, ops.sqrt(1 - hp.betas[1] ** state.step)


def clamp_momentum(state: State, hp: Hyperparams, root: Value) -> None:
    """No gradients can take exact moments further than this, by the Cauchy–Schwarz inequality."""
    beta1, beta2 = hp.betas
    most = root * abs((1 - beta1) / ops.sqrt((1 - beta2) * (1 - beta1**2 / beta2)))
    state.exp_avg = ops.clamp_size(state.exp_avg, most)


def decay_and_average(p: Value, g: Value, state: State, hp: Hyperparams) -> tuple[Value, Value, Value]:
    """What all variants of Adam share. It returns the decayed weights, m and √v."""
    if hp.decoupled_weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    else:
        g = g + hp.weight_decay * p
    update_moments(g, state, hp)
    if hp.amsgrad:
        state.max_exp_avg_sq = ops.maximum(state.max_exp_avg_sq, state.exp_avg_sq)
    root = ops.sqrt(state.max_exp_avg_sq if hp.amsgrad else state.exp_avg_sq)
    if hp.clamp_momentum:
        clamp_momentum(state, hp, root)
    return p, state.exp_avg, root


@built_in_rule(
    state=lambda hp: moments(hp, hp.amsgrad),
    hyperparams=dict(
        betas=Fraction(length=2),
        eps=NonNegative(),
        weight_decay=NonNegative(),
        amsgrad=Flag(),
        decoupled_weight_decay=Flag(),
    ),
    flags=dict(**MOMENT_FLAGS, clamp_momentum=lambda group: group["state_bits"] == 4),
    check=_check,
    min_bits=4,
)
def adam(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    p, m, root = decay_and_average(p, g, state, hp)
    first, second = bias_corrections(state, hp)
    return p - hp.lr / first * (m / (root / second + hp.eps))


def _cautious_adamw(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    if not (hp.cautious or hp.cautious_decay):
        return adam.update(p, g, state, hp)
    _, m, root = decay_and_average(p, g, state, hp)
    first, second = bias_corrections(state, hp)
    u = m / (root / second + hp.eps)
    if hp.cautious:
        u = cautious.masked(u, m, g)
    return cautious.decayed(p, u, hp, hp.cautious_decay) - hp.lr / first * u


adamw = adam.extend(_cautious_adamw, hyperparams=cautious.OPTIONS)

HINTS = torch_hints("foreach", "fused", "capturable")


class Adam(Optimizer, rule=adam, hints=HINTS):
    """torch.optim.Adam with 2.03 bytes of state per parameter.

    As `AdamW`, except that `weight_decay` defaults to 0 and adds λ·p to the gradient, unless
    `decoupled_weight_decay` is set. It has no cautious options.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """

    _bnb_format = bnb_formats.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        hints = dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused)
        super().__init__(params, lr, decoupled_weight_decay=decoupled_weight_decay, **own, **hints, **common)


class AdamW(Adam, rule=adamw, hints=HINTS, fixed={"decoupled_weight_decay": True}, if_on=cautious.OPTIONS):
    """torch.optim.AdamW with 2.03 bytes of state per parameter.

    At a parameter's step t, with gradient g and weight decay λ::

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        p ← p·(1 − lr·λ) − lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate. A tensor is read on its device, so that a CUDA graph can follow it.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: λ.
        amsgrad: Divide by the largest v so far. The state then takes 5.02 bytes per parameter.
        maximize: Ascend the gradient.
        foreach, fused, capturable: Harmless hints.
        differentiable: Must be False.
        cautious: Move only the weights whose m has the sign of g, and divide by their share of the tensor.
        cautious_decay: Do not decay the weights that the update moves away from zero.
        state_bits: 8, 16 or 32; or 4, for 1.06 bytes per parameter.
        min_quantized_numel: Tensors with fewer elements keep 32-bit state.
        weight_rounding: "stochastic", "nearest" or "compensated", for bfloat16 and float16 weights.
        max_grad_norm: Clip the norm of all gradients to this, inside the step.
        grad_bits: 8 keeps gradients in 1.03 bytes per parameter, through accumulation and clipping.
        checkpoint_form: "auto", "packed" or "decoded": what `state_dict()` holds.
        backend: "auto", "triton", "numba" or "torch".
        offload: Keep state in pinned "host" memory for GPU parameters, or on "disk" for CPU parameters.
        offload_dir: The folder for "disk".
        resident_bytes: So much state stays with the parameters in spite of `offload`.

    Nothing here has run on a GPU. The GPU kernels are tested in an emulator, and graphs and host offload in
    simulation. `leanstep check` tries all three on yours.

    Example:
        >>> import torch, leanstep
        >>> layer = torch.nn.Linear(1024, 1024, bias=False)
        >>> optimizer = leanstep.AdamW(layer.parameters(), lr=1e-3)
        >>> layer(torch.ones(1024)).sum().backward()
        >>> optimizer.step()
        >>> round(optimizer.memory()["total"] / layer.weight.numel(), 2)
        2.03

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    """

    _dialect = cautious.TimmDialect()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious: bool = False,
        cautious_decay: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own = dict(betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        hints = dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused)
        own.update(cautious=cautious, cautious_decay=cautious_decay)
        super(Adam, self).__init__(params, lr, **own, **hints, **common)
