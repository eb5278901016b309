"""Prove a back end's kernels on a small synthetic batch, before they are given a user's tensors.

The torch back end steps the same batch on the CPU. All of the batch lies in one buffer, with guard bytes
around each tensor, so that it crosses to the device and back in one copy each way.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

import leanstep.backends.reference as reference
from leanstep.backends.base import Backend, Inputs, KernelSpec, Tensors
from leanstep.backends.reference import TorchRunner
from leanstep.codecs import BLOCK, gradient, residual
from leanstep.state.layout import Layout, to_blocks
from leanstep.state.schema import accumulator_key, accumulators, reduced_shape

CPU = torch.device("cpu")

SHAPES = (25, 256), (9, 3, 77), (45,)
"""The first has a clean piece, one with a NaN in its second half, one with OUTLIER, and a part of one. The
others end in a part of a block."""

OUTLIER = 5 + 45 * 97
"""An element with tiny state and no gradient, which gives its block a deep core."""

MATRICES = 2, 35, 80
"""The shape of all three, for a pass that uses shapes."""

GROUPS = 0, 1, 0

UNALIGNED = 1
"""The tensor whose weights and gradient start one element past a 16-byte boundary."""

GUARD_BYTES = 8192
"""A whole piece of float32, so that a kernel which ignores a tail still stays inside the buffer."""

GUARD = 77

Named = dict[tuple[int, str], Tensor]
"""A batch's tensors, by the number of their parameter and by "weights", "gradient" or their key in state.

The memory of an 8-bit gradient is "packed".
"""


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


def _shapes(spec: KernelSpec) -> Sequence[tuple[int, ...]]:
    return [MATRICES] * len(SHAPES) if spec.pass_.uses_shape else SHAPES


def _batch(named: Named) -> Tensors:
    states: list[dict[str, Tensor]] = [{} for _ in SHAPES]
    for (number, key), tensor in named.items():
        states[number][key] = tensor
    params = [state.pop("weights") for state in states]
    grads = [
        gradient.codes_in(state.pop("packed"), param.shape) if "packed" in state else state.pop("gradient")
        for state, param in zip(states, params, strict=True)
    ]
    return Tensors(params, grads, states)


def _inputs(spec: KernelSpec, device: torch.device) -> Inputs:
    """Hyperparameters between 0 and 1 suit every rule. They rise, so β₁ < β₂, and no terms cancel exactly.

    A rule whose hyperparameter must be negative takes -abs() of it.
    """
    count = spec.pass_.num_hyperparams
    hyperparams = [math.sqrt((k + 1.1) / (count + gap)) for gap in (1.3, 1.9) for k in range(count)]
    shape = len(SHAPES), len(spec.pass_.scalars)
    scalars = torch.arange(math.prod(shape), dtype=torch.float64, device=device).view(shape) * 0.7 + 2
    generator = torch.Generator(CPU).manual_seed(1)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64, device=CPU).add(0.5).to(device)

    vectors = [draw(*x.extent.shape(MATRICES), len(SHAPES)) for x in spec.pass_.vectors]
    matrices = [draw(len(SHAPES), *MATRICES).sub(1).to(x.detail[1]) for x in spec.pass_.matrices]
    return Inputs(hyperparams, torch.tensor(0, device=device), MATRICES, scalars, vectors, matrices)


def _synthesize(spec: KernelSpec) -> Named:
    """A batch of random weights, gradients and state on the CPU."""
    generator = torch.Generator(CPU).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU)

    named: Named = {}
    for number, shape in enumerate(_shapes(spec)):
        size = math.prod(shape)
        wanted = spec.layout.tensors(shape)
        state = {key: torch.zeros(x, dtype=dtype, device=CPU) for key, (x, dtype) in wanted.items()}
        state["step"] = torch.tensor(number + 1, device=CPU)
        values = {name: draw(size) if x.signed else draw(size).exp() for name, x in spec.pass_.slots.items()}
        for key, slot in spec.pass_.slots.items():
            values[key][OUTLIER : OUTLIER + 1] *= 1e-6 if slot.signed else 1e-12
        values[residual.KEY] = draw(size).mul(20).round()
        blocks = {name: to_blocks(x) for name, x in values.items()}
        spec.layout.write(state, [(slice(0, size), blocks)], state["step"], {})
        for axis in range(len(shape)) if (name := spec.pass_.accumulator) else ():
            state[accumulator_key(str(name), axis)] = draw(*reduced_shape(shape, [axis])).exp()
        state["weights"] = draw(*shape).to(torch.float32 if spec.accumulates else spec.weights)
        state["gradient"] = draw(*shape).to(torch.float32 if spec.packed else spec.grads)
        state["gradient"].view(-1)[5::97] = 0
        named |= {(number, key): tensor for key, tensor in state.items()}
    named[0, "gradient"].view(-1)[3337] = math.nan
    named[1, "gradient"].view(-1)[-7] = -math.inf
    for number, shape in enumerate(_shapes(spec) if spec.packed or spec.accumulates else ()):
        floats = named.pop((number, "gradient")) if spec.packed else named[number, "weights"]
        memory = torch.zeros(gradient.count_bytes(floats.numel()), dtype=torch.int8, device=CPU)
        reference.accumulate(gradient.codes_in(memory, shape), floats, named[number, "step"], 0)
        named[number, "packed"] = memory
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
    weights = residual.join(param, state[residual.KEY]) if spec.compensated else param
    parts = {"weights": (weights, weights)}
    for slot in spec.slots:
        values = slots[slot.name]
        if slot.reference:  # it is defined only beside positive second moments
            has_zero = to_blocks(slots[slot.reference].view(-1)[:size] <= 0).any(1, keepdim=True)
            values = values.masked_fill(has_zero, 0)
        parts[slot.name] = values.view(-1)[:size], state[slot.name]
    for axis, accumulator in enumerate(accumulators(state, spec.pass_.accumulator or "")):
        parts[f"accumulator {axis}"] = accumulator, accumulator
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


def _check_step(backend: Backend, spec: KernelSpec, named: Named, buffer: Tensor) -> Tensor:
    expected = _batch(named)
    expected_inputs = _inputs(spec, CPU)
    expected_sums = TorchRunner(spec, GROUPS).run(expected, expected_inputs)
    actual = _batch(_views(buffer, named))
    inputs = _inputs(spec, buffer.device)
    sums = [x.cpu() for x in backend.prepare(spec, actual, GROUPS).run(actual, inputs)]
    buffer = buffer.cpu()
    for found, wanted in zip(sums, expected_sums, strict=True):
        if spec.pass_.sweep == "copy":
            if differs(found, wanted, wanted.dtype):
                raise Mismatch("the matrices differ")
        elif not torch.allclose(found, wanted, rtol=1e-4, atol=1e-5 * float(wanted.abs().max())):
            raise Mismatch("the norms differ")
    _compare(spec, _batch(_views(buffer, named)), expected)
    if inputs.skipped.cpu() != expected_inputs.skipped:
        raise Mismatch("the count of skipped elements differs")
    return buffer


def _check_accumulation(backend: Backend, spec: KernelSpec, named: Named, buffer: Tensor) -> Tensor:
    """The first tensor is added to, and the others are replaced and then added to."""
    for own, tensors in ((reference, named), (backend, _views(buffer, named))):
        for number, shape in enumerate(SHAPES):
            codes = gradient.codes_in(tensors[number, "packed"], shape)
            for writes in (0, 1) if number else (3,):
                own.accumulate(codes, tensors[number, "gradient"], tensors[number, "step"], writes)
    buffer = buffer.cpu()
    for number, shape in enumerate(SHAPES):
        both = [gradient.codes_in(x[number, "packed"], shape) for x in (_views(buffer, named), named)]
        values = [gradient.read(x, slice(0, x.numel())).nan_to_num(9.0, 8.0, 7.0) for x in both]
        if differs(values[0], values[1], torch.int8):
            raise Mismatch("the accumulated gradients differ")
        if not torch.allclose(gradient.headers(both[0]), gradient.headers(both[1]), 0.03, equal_nan=True):
            raise Mismatch("the norms of the accumulated gradients differ")
    return buffer


def run(backend: Backend, spec: KernelSpec, device: torch.device) -> None:
    """Raise Mismatch unless the kernels of `spec` give the reference's result on `device`."""
    spec = spec._replace(layout=Layout(slot._replace(row=0) for slot in spec.layout))  # the same kernels
    named = _synthesize(spec)
    size = GUARD_BYTES + sum(tensor.nbytes + GUARD_BYTES for tensor in named.values())
    buffer = torch.full((size,), GUARD, dtype=torch.uint8, device=CPU)
    for key, view in _views(buffer, named).items():
        view.copy_(named[key])
    with _waiting_allowed(device):
        check = _check_accumulation if spec.accumulates else _check_step
        buffer = check(backend, spec, named, buffer.to(device))
    for view in _views(buffer, named).values():
        view.view(-1).view(torch.uint8).fill_(GUARD)
    if (buffer != GUARD).any():
        raise Mismatch("it wrote outside its tensors")
