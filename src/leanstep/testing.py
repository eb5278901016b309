"""Test an optimizer that was written as a rule."""

import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanstep.engine.optimizer import Optimizer
from leanstep.rule import passes

__all__ = ["check_optimizer"]

_SHAPES = (64, 128), (40, 130), (300,)
_LONG_RUN = 200
_SHORT_RUN = 5

Build = Callable[..., Optimizer]


def _weights(device: torch.device, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)
    values = (0.05 * torch.randn(shape, generator=generator, device="cpu") for shape in _SHAPES)
    return [x.to(device, dtype).requires_grad_() for x in values]


def _train(optimizer: Optimizer, steps: range) -> Optimizer:
    """Noisy gradients that point away from zero, and whose size differs from row to row."""
    for step in steps:
        generator = torch.Generator("cpu").manual_seed(1 + step)
        for param in optimizer._params():
            noise = torch.randn(param.shape, generator=generator, device="cpu").to(param.device)
            sizes = torch.logspace(-2, 0, len(param), device=param.device).view(-1, *[1] * (param.dim() - 1))
            grad = (sizes * (param.detach() + 0.2 * noise)).to(param.dtype)
            param.grad = grad.to_sparse(1) if optimizer._spec.rule.needs_sparse else grad
        optimizer.step()
    return optimizer


def _joined(params: Sequence[Tensor]) -> Tensor:
    return torch.cat([param.detach().cpu().double().flatten() for param in params])


def _error(optimizer: Optimizer, reference: Optimizer) -> float:
    """The distance between their weights, over the distance that the reference has moved."""
    expected = _joined(reference._params())
    moved = (expected - _joined(_weights(torch.device("cpu")))).norm()
    if not moved:
        raise AssertionError("The weights did not move. Pass a larger lr, and return the new weights.")
    return float((_joined(optimizer._params()) - expected).norm() / moved)


def _check_finite(optimizer: Optimizer) -> Optimizer:
    if count := optimizer.skipped():
        raise AssertionError(
            f"{count} updates were not finite, from finite gradients. Look for a division by zero, or for "
            "the root or logarithm of a negative number."
        )
    return optimizer


def _tolerance(optimizer: Optimizer) -> float:
    """Torch code in `on_matrix` may be in bfloat16, and may magnify the last bit of its argument."""
    config = optimizer._groups()[0].config
    return 0.05 if passes.cut(config.rule.trace(config.flags, True, False)).calls_on_matrix else 1e-3


def _compare_back_ends(build: Build, device: torch.device, bits: int) -> None:
    """Each step starts from the reference's state, so that rounding errors cannot add up."""
    reference = build(_weights(torch.device("cpu")), state_bits=bits, backend="torch")
    fused = build(_weights(device), state_bits=bits)
    for step in range(_SHORT_RUN):
        for param, twin in zip(fused._params(), reference._params(), strict=True):
            param.detach().copy_(twin)
        fused.load_state_dict(reference.state_dict())
        for optimizer in (reference, fused):
            _check_finite(_train(optimizer, range(step, step + 1)))
    for optimizer in (reference, fused):  # this step shows the state that the last one wrote
        _train(optimizer, range(_SHORT_RUN, _SHORT_RUN + 1))
    if not (error := _error(fused, reference)) <= _tolerance(fused) * (1 if bits == 32 else 5):
        raise AssertionError(
            f"At {bits} bits the {fused.memory()['backend']} back end is {error:.2%} of the distance moved "
            "from the torch back end. Look for a difference of nearly equal numbers, or a division by one."
        )


def _check_resume(build: Build, device: torch.device, form: str) -> None:
    source = _train(build(_weights(device, torch.bfloat16), checkpoint_form=form), range(_SHORT_RUN))
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    resumed = build([param.detach().clone().requires_grad_() for param in source._params()])
    resumed.load_state_dict(torch.load(file, weights_only=True))
    for optimizer in (source, resumed):
        _train(optimizer, range(_SHORT_RUN, 2 * _SHORT_RUN))
    if not torch.equal(_joined(source._params()), _joined(resumed._params())):
        raise AssertionError(
            f"A run that resumes from a {form} checkpoint differs. Keep all that a step remembers in "
            "`state`, and use no random numbers."
        )


def check_optimizer(
    cls: type[Optimizer], *, device: torch.device | str = "cpu", **options: Any
) -> dict[int, float]:
    """Raise AssertionError unless the back ends agree, every update is finite, and a resume is exact.

    It prints and returns the error at 16 and 8 bits: how far 200 steps on noisy gradients end from those with
    32-bit state, over the distance that those have moved.

    Args:
        cls: A subclass of `leanstep.Optimizer`.
        device: Where the fused kernels run. They are compared with the torch back end on the CPU.
        options: Keyword arguments of the class.

    Example:
        >>> import leanstep
        >>> errors = leanstep.testing.check_optimizer(leanstep.AdamW)  # doctest: +ELLIPSIS
        AdamW: the back ends agree, and a resume is exact.
        32 bits: 8.00 bytes of state per parameter
        16 bits: 4.00 bytes of state per parameter, error 0...%
         8 bits: 2.03 bytes of state per parameter, error ...%
        >>> errors[8] < 0.05
        True
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"check_optimizer takes a subclass of leanstep.Optimizer, not {cls!r:.80}.")
    for name in sorted(options.keys() & {"state_bits", "backend", "checkpoint_form"}):
        raise TypeError(f"check_optimizer tries the values of {name} itself. Leave it out.")
    device = torch.device(device)
    build: Build = partial(cls, **options)
    for bits in (32, 8):
        _compare_back_ends(build, device, bits)
    for form in ("packed", "decoded"):
        _check_resume(build, device, form)
    print(f"{cls.__name__}: the back ends agree, and a resume is exact.")

    runs = {bits: build(_weights(device), state_bits=bits) for bits in (32, 16, 8)}
    errors = {}
    for bits, optimizer in runs.items():
        _check_finite(_train(optimizer, range(_LONG_RUN)))
        state = optimizer.state[optimizer._params()[0]]
        size = sum(tensor.nbytes for tensor in state.values()) / math.prod(_SHAPES[0])
        line = f"{bits:2} bits: {size:.2f} bytes of state per parameter"
        if bits < 32:
            errors[bits] = _error(optimizer, runs[32])
            line += f", error {errors[bits]:.1%}"
        print(line)
    return errors
