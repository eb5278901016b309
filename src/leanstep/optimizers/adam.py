"""Adam and AdamW, with torch.optim's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.checkpoint import bnb_formats
from leanstep.engine.hyperparams import CommonOptions, HyperparamSpec, Options
from leanstep.engine.optimizer import FusedOptimizer
from leanstep.rule import parsers
from leanstep.rules import adam

if TYPE_CHECKING:
    from typing_extensions import Unpack

PARSERS = {
    "betas": parsers.fractions(2),
    "eps": parsers.non_negative,
    "amsgrad": parsers.flag,
    "decoupled_weight_decay": parsers.flag,
    "state_bits": parsers.one_of(32, 16, 8, 4),
    **parsers.SHARED,
}


class AdamFamily(FusedOptimizer):
    """The optimizers whose groups hold the options in PARSERS."""

    _rule = adam.ADAM
    _bnb_format = bnb_formats.ADAM

    @staticmethod
    def _arguments(group: Options) -> tuple[tuple[float | Tensor, ...], adam.Options]:
        (beta1, beta2), coarse = map(float, group["betas"]), group["state_bits"] == 4
        if coarse and (group["amsgrad"] or beta1**2 >= beta2 or not group.get("block_wise", True)):
            raise ValueError(
                "state_bits=4 has no code for amsgrad, block_wise=False, or betas with β₁² ≥ β₂. Use 8."
            )
        settings = group["lr"], beta1, beta2, group["eps"], group["weight_decay"]
        return settings, adam.Options(group["decoupled_weight_decay"], group["amsgrad"], coarse)


class Adam(AdamFamily):
    """torch.optim.Adam with 2.03 bytes of state per parameter.

    As `AdamW`, except that `weight_decay` defaults to 0 and adds λ·p to the gradient, unless
    `decoupled_weight_decay` is set.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """

    _settings = HyperparamSpec({**PARSERS, **parsers.torch_hints("foreach", "fused", "capturable")})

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
        rule = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )
        hints = dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused)
        super().__init__(params, {**rule, **hints, "decoupled_weight_decay": decoupled_weight_decay}, common)


class AdamW(Adam):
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
        state_bits: 8, 16 or 32; or 4, for 1.06 bytes per parameter.
        min_quantized_numel: Tensors with fewer elements keep 32-bit state.
        weight_rounding: "stochastic", "nearest" or "compensated", for bfloat16 and float16 weights.
        max_grad_norm: Clip the norm of all gradients to this, inside the step.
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

    _settings = HyperparamSpec(Adam._settings.parsers, fixed={"decoupled_weight_decay": True})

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
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **common,
        )
