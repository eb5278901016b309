"""Prove a back end's kernels on a small synthetic batch, before they are given a user's tensors.

The torch back end steps the same batch on the CPU. All of the batch lies in one buffer, with guard bytes
around each tensor, so that it crosses to the device and back in one copy each way.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from leanstep.backends.base import RESIDUAL, Backend, Inputs, KernelSpec, Tensors
from leanstep.backends.reference import TorchRunner
from leanstep.codecs import BLOCK, choice, residual
from leanstep.state.layout import to_blocks
from leanstep.state.schema import accumulator_key, accumulator_shape

CPU = torch.device("cpu")

SHAPES = (17, 256), (9, 3, 77), (45,)
"""The first has a clean tile, a tile with a NaN and a part of one. The others end in a part of a block."""

UNALIGNED = 1
"""The tensor whose weights and gradient start one element past a 16-byte boundary."""

GUARD_BYTES = 8192
"""A whole tile of float32, so that a kernel which ignores a tail still stays inside the buffer."""

GUARD = 77

Named = dict[tuple[int, str], Tensor]
"""A batch's tensors, by the number of their parameter and by "weights", "gradient" or their key in state."""


class Mismatch(Exception):
    """A kernel's result is not the reference's. The message says what differs."""


def is_enabled() -> bool:
    return os.environ.get("LEANSTEP_SELF_CHECK", "").strip().lower() not in ("0", "false", "no", "off")


def differs(actual: Tensor, expected: Tensor, stored_as: torch.dtype) -> bool:
    """Whether two results of one step are further apart than float32 rounding can explain.

    In a format narrower than float32, the last place may tip a rare element into the next code, or a single
    block into the next scale.
    """
    if not actual.isfinite().all():
        return True
    actual = actual.flatten().float()
    expected = expected.flatten().float()
    error = (actual - expected).abs()
    size = torch.maximum(actual.abs(), expected.abs())
    apart = ~(error <= 1e-4 * size + 1e-5 * size.mean())
    if stored_as.itemsize >= 4:
        return bool(apart.any())
    spoiled_blocks = (to_blocks(apart).sum(1) > BLOCK // 32).sum()
    gap = 2 * torch.finfo(stored_as).eps if stored_as.is_floating_point else 0.8
    return bool(spoiled_blocks > 1 or (to_blocks(error) > gap * to_blocks(size).amax(1, keepdim=True)).any())


def _batch(named: Named) -> Tensors:
    states: list[dict[str, Tensor]] = [{} for _ in SHAPES]
    for (number, key), tensor in named.items():
        states[number][key] = tensor
    params = [state.pop("weights") for state in states]
    grads = [state.pop("gradient") for state in states]
    return Tensors(params, grads, states)


def _inputs(spec: KernelSpec) -> Inputs:
    """Settings between 0 and 1 suit every rule. They rise, so β₁ < β₂, and no terms cancel exactly."""
    settings = [math.sqrt((k + 1.1) / (spec.settings + 1.3)) for k in range(spec.settings)]
    clip = torch.tensor([0.9, 0.7, 0.8], dtype=torch.float64, device=CPU)
    return Inputs(settings, clip if spec.clipped else None)


def _synthesize(spec: KernelSpec, inputs: Inputs) -> Named:
    """A batch on the CPU whose state has had one step, with new gradients."""
    generator = torch.Generator(CPU).manual_seed(0)

    def draw(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU).to(dtype)

    named: Named = {}
    for number, shape in enumerate(SHAPES):
        named[number, "weights"] = draw(shape, spec.weights)
        named[number, "gradient"] = draw(shape, spec.grads)
        named[number, "step"] = torch.tensor(number, device=CPU)
        state = spec.layout.tensors(shape)
        for axis in range(len(shape)) if spec.rule.factored else ():
            state[accumulator_key(axis)] = accumulator_shape(shape, axis), torch.float32
        for key, (size, dtype) in state.items():
            named[number, key] = torch.zeros(size, dtype=dtype, device=CPU)
    TorchRunner(spec).step(_batch(named), inputs, torch.tensor(0, device=CPU))
    for number, shape in enumerate(SHAPES):
        named[number, "gradient"] = draw(shape, spec.grads)
        named[number, "gradient"].view(-1)[5::97] = 0
    named[0, "gradient"][9, 9] = math.nan
    named[1, "gradient"][8, 2, 70] = -math.inf
    return named


def _views(buffer: Tensor, named: Named) -> Named:
    """A place in `buffer` for each tensor."""
    views: Named = {}
    start = GUARD_BYTES
    for (number, key), tensor in named.items():
        first = start + tensor.itemsize * (number == UNALIGNED and key in ("weights", "gradient"))
        views[number, key] = buffer[first : first + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += tensor.nbytes // 16 * 16 + GUARD_BYTES
    return views


def _decoded(
    spec: KernelSpec, param: Tensor, state: Mapping[str, Tensor]
) -> dict[str, tuple[Tensor, Tensor]]:
    """The weights and each part of the state: their values, and the tensor that stores them."""
    size = param.numel()
    slots = spec.layout.read(state, slice(0, size), CPU)
    if choice.is_relative(spec.layout.codes[0]):  # it is defined only beside positive second moments
        undefined = to_blocks(slots[1].view(-1)[:size] <= 0).any(1, keepdim=True)
        slots[0] = slots[0].masked_fill(undefined, 0)
    weights = residual.join(param, state[residual.KEY]) if spec.compensated else param
    parts = {"weights": (weights, weights)}
    for name, values in zip(spec.layout.names[:RESIDUAL], slots, strict=False):
        if name in state:
            parts[name] = values.view(-1)[:size], state[name]
    for key in (key for key in map(accumulator_key, range(param.dim())) if key in state):
        parts[key] = state[key], state[key]
    return parts


def _compare(spec: KernelSpec, actual: Tensors, expected: Tensors) -> None:
    for number, (param, grad, state) in enumerate(zip(*actual, strict=True)):
        if not torch.equal(grad.view(torch.uint8), expected.grads[number].view(torch.uint8)):
            raise Mismatch("it wrote to a gradient")
        if state["step"] != expected.states[number]["step"]:
            raise Mismatch("the step count differs")
        wanted = _decoded(spec, expected.params[number], expected.states[number])
        for name, (values, stored) in _decoded(spec, param, state).items():
            if differs(values, wanted[name][0], stored.dtype):
                raise Mismatch(f"the values of {name} differ")


def _compare_norms(actual: Tensor, expected: Tensor) -> None:
    if not torch.allclose(actual.cpu(), expected, rtol=1e-4, atol=0):
        raise Mismatch("the norms differ")


@contextlib.contextmanager
def _waiting_allowed(device: torch.device) -> Iterator[None]:
    """A program may have told torch to raise where the host waits for the GPU. This check waits, once."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def run(backend: Backend, spec: KernelSpec, device: torch.device) -> None:
    """Raise Mismatch unless each kernel that `spec` needs gives the reference's result on `device`."""
    inputs = _inputs(spec)
    named = _synthesize(spec, inputs)
    size = GUARD_BYTES + sum(tensor.nbytes + GUARD_BYTES for tensor in named.values())
    buffer = torch.full((size,), GUARD, dtype=torch.uint8, device=CPU)
    for key, view in _views(buffer, named).items():
        view.copy_(named[key])
    reference = TorchRunner(spec)
    expected = _batch(named)
    expected_skips = torch.tensor(0, device=CPU)

    with _waiting_allowed(device):
        buffer = buffer.to(device)
        actual = _batch(_views(buffer, named))
        skips = torch.tensor(0, device=device)
        runner = backend.prepare(spec, actual)
        if spec.clipped:
            _compare_norms(runner.squared_norms(actual.grads), reference.squared_norms(expected.grads))
        if spec.rule.measured:
            norms = reference.measure(expected, inputs)
            _compare_norms(runner.measure(actual, inputs), norms)
            inputs = inputs._replace(norms=norms)
        runner.step(actual, inputs, skips)
        reference.step(expected, inputs, expected_skips)
        buffer = buffer.cpu()
        skips = skips.cpu()

    views = _views(buffer, named)
    _compare(spec, _batch(views), expected)
    if skips != expected_skips:
        raise Mismatch("the count of skipped elements differs")
    for view in views.values():
        view.view(-1).view(torch.uint8).fill_(GUARD)
    if (buffer != GUARD).any():
        raise Mismatch("it wrote outside its tensors")
