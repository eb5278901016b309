"""grad_bits=8: the codec and its kernels, and the tensor that p.grad becomes."""

import copy
import math

import pytest
import torch
from catalog import ENTRIES
from helpers import (
    DTYPES,
    assert_identical,
    clone,
    flat,
    make_params,
    plant,
    run_python,
    thread_count,
    through_file,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import leanstep
import leanstep.bnb as bnb
from leanstep.codecs import gradient

SHAPES = [(1,), (255,), (257,), (16, 512), (33, 300), (5, 4, 3, 3)]


def backward(params, grads):
    torch.autograd.backward(
        params, [grad.to(p.device, p.dtype, copy=True) for p, grad in zip(params, grads, strict=True)]
    )


def is_packed(param):
    return type(param.grad).__name__ == "PackedGradient"


def error(actual, expected):
    return float((flat(actual) - flat(expected)).norm() / flat(expected).norm())


def packed(*grads, **options):
    """A parameter that has had these gradients, and its optimizer."""
    param = torch.nn.Parameter(torch.zeros_like(grads[0]))
    optimizer = leanstep.SGD([param], lr=1, grad_bits=8, min_quantized_numel=0, **options)
    for grad in grads:
        backward([param], [grad])
    assert is_packed(param)
    return param, optimizer


@pytest.mark.parametrize("tail", [0, 1, 2.5], ids=["normal", "lognormal", "very heavy"])
def test_the_error_of_a_sum(compiled, tail):
    scales = (tail * torch.randn(256)).exp().to(compiled.device)
    total = torch.zeros(128, 256, dtype=torch.float64, device=compiled.device)
    param, _optimizer = packed(total.float(), backend=compiled.backend)
    param.grad.zero_()
    for count in range(1, 65):
        backward([param], [grad := torch.randn_like(param) * scales])
        total += grad
        if limit := {1: 0.02, 16: 0.05, 64: 0.08}.get(count):
            assert error([param.grad], [total]) < limit
            assert param.grad.norm().item() == pytest.approx(total.norm().item(), rel=0.01)


def test_increments_far_below_a_code_add_up(compiled):
    first = torch.ones(64, 256, device=compiled.device)
    first[:, 0] = 2
    param, _optimizer = packed(first, *[torch.full_like(first, 1e-4)] * 2000, backend=compiled.backend)
    assert param.grad[:, 1:].mean().item() == pytest.approx(1.2, abs=0.002)


def test_rounding_a_constant_gradient_is_unbiased_over_steps(compiled):
    grad = (torch.randn(4096) * torch.randn(4096).exp()).to(compiled.device)
    param, optimizer = packed(grad, backend=compiled.backend)
    for _ in range(2000):
        optimizer.step()
        optimizer.zero_grad()
        backward([param], [grad])
    assert error([param / -2000], [grad]) < 2e-4


def test_micro_batches_that_repeat_drift_no_further_than_under_random_rounding():
    grads = torch.randn(2, 8, 256)
    param, optimizer = packed(*grads)
    for _ in range(2000):
        optimizer.step()
        optimizer.zero_grad()
        for grad in grads:
            backward([param], [grad])
    sums = 0
    for grad in grads:
        sums = gradient.round_trip(sums + grad.repeat(2000, 1), torch.randint(1 << 32, (16000, 256)))
    random = error([sums.view(2000, 8, 256).mean(0)], [grads.sum(0)])
    assert error([param / -2000], [grads.sum(0)]) <= 1.25 * random


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernels_add_as_the_reference_does(kernel, dtype):
    ours = make_params(SHAPES, dtype, kernel.device)
    theirs = make_params(SHAPES, dtype)
    options = dict(grad_bits=8, min_quantized_numel=0)
    _both = (
        leanstep.SGD(ours, backend=kernel.backend, **options),
        leanstep.SGD(theirs, backend="torch", **options),
    )
    for turn in range(3):
        grads = [torch.randn(shape) * torch.randn(shape).exp() for shape in SHAPES]
        grads[3][1] = 0
        grads[3][turn + 2, :3] = grads[2][turn : turn + 3] = torch.tensor([math.inf, math.nan, -math.inf])
        backward(theirs, grads)
        backward(ours, grads)
        if turn == 1:  # from an address that is not aligned
            grad = torch.randn(1 + ours[3].numel()).to(dtype)
            grad[513:1025] = 0
            ours[3].grad += grad.to(kernel.device)[1:].view(SHAPES[3])
            theirs[3].grad += grad[1:].view(SHAPES[3])
    actual, expected = (flat(p.grad for p in params) for params in (ours, theirs))
    assert_identical(actual[~expected.isfinite()], expected[~expected.isfinite()])
    assert (
        ~actual.isclose(expected, rtol=0.008 if dtype != torch.float32 else 1e-5, equal_nan=True)
    ).sum() < 30
    assert not ours[3].grad[1].any()
    norms = [torch.stack([p.grad.norm().cpu() for p in params]) for params in (ours, theirs)]
    torch.testing.assert_close(*norms, rtol=0.01, atol=0, equal_nan=True)


BUILDERS = {
    **{name: entry.build for name, entry in ENTRIES.items() if name != "SparseAdam"},
    "SM3": leanstep.SM3,
    "FairseqAdam": leanstep.FairseqAdam,
    "AnalysisAdam": leanstep.AnalysisAdam,
    "bnb": lambda params, **options: bnb.optim.AdamW8bit(params, percentile_clipping=5, **options),
}


def assert_steps_on_the_decoded_gradients(build, target, dtype):
    ours = make_params(SHAPES, dtype, target.device)
    ours[-1].data = ours[-1].data.contiguous(memory_format=torch.channels_last)
    theirs = clone(ours)
    options = dict(backend=target.backend, min_quantized_numel=0, max_grad_norm=3.0)
    optimizer = build(ours, grad_bits=8, **options)
    reference = build(theirs, **options)
    start = flat(ours)
    for step in range(2):
        optimizer.zero_grad()
        grads = [torch.randn(shape) for shape in SHAPES]
        grads[3][0, :3] = torch.tensor([math.inf, math.nan, -math.inf]) * step
        backward(ours, grads)
        for a, b in zip(ours, theirs, strict=True):
            a.grad.mul_(-0.5)
            b.grad = a.grad.clone()
        optimizer.step()
        reference.step()
    assert all(map(is_packed, ours)) and optimizer.memory()["backend"] == reference.memory()["backend"]
    assert optimizer.skipped() == reference.skipped() == 6
    assert error([flat(ours) - start], [flat(theirs) - start]) < (2e-3 if dtype == torch.float32 else 0.06)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_optimizer_steps_on_the_codes(compiled, name):
    assert_steps_on_the_decoded_gradients(BUILDERS[name], compiled, torch.float32)


@pytest.mark.parametrize("name", ["AdamW", "SM3"])
def test_half_precision_weights_step_on_the_codes(kernel, name):
    assert_steps_on_the_decoded_gradients(BUILDERS[name], kernel, torch.bfloat16)


@pytest.mark.emulated
def test_a_wrong_kernel_fails_its_self_check(tmp_path):
    plant(tmp_path, "gradient.py", "values += read(", "values -= read(")
    program = """
import torch, leanstep
param = torch.nn.Parameter(torch.ones(5000))
optimizer = leanstep.SGD([param], grad_bits=8, backend="triton")
try:
    param.sum().backward()
except RuntimeError as error:
    print(error)
"""
    assert (
        "failed its self-check"
        in run_python("-c", program, TRITON_INTERPRET="1", PYTHONPATH=str(tmp_path)).stdout
    )


def test_the_result_does_not_depend_on_the_threads():
    grads = torch.randn(2, 300_000)
    results = []
    for threads in (1, 3):
        with thread_count(threads):
            results.append(packed(*grads)[0].grad.clone())
    assert_identical(results[0], results[1])


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_sizes(compiled, size):
    grad = torch.randn(4096, device=compiled.device) * size
    assert error([packed(grad, grad, backend=compiled.backend)[0].grad], [2 * grad]) < 0.02


@pytest.mark.parametrize("clip", [None, clip_grad_norm_, clip_grad_value_])
@pytest.mark.parametrize("values", [(math.nan, 1), (math.inf, 1), (1, -math.inf), (math.inf, -math.inf)])
def test_values_that_are_not_finite_do_what_they_do_in_a_whole_gradient(values, clip):
    grads = torch.randn(3, 4096)
    grads[:2, 7] = torch.tensor(values)
    param, optimizer = packed(*grads)
    reference = leanstep.SGD([whole := torch.nn.Parameter(torch.zeros(4096))], lr=1)
    whole.grad = grads.sum(0)
    if clip:
        torch.testing.assert_close(clip(param, 1.0), clip(whole, 1.0), equal_nan=True)
    torch.testing.assert_close(param.grad.clone(), whole.grad, atol=0.3, rtol=0, equal_nan=True)
    optimizer.step()
    reference.step()
    assert optimizer.skipped() == reference.skipped()


READS = {
    "norms": lambda g: torch.stack([g.norm(), g.data.norm(2), g.norm(1), g.norm(math.inf), g.norm(dim=0)[3]]),
    "foreach": lambda g: torch.stack(torch._foreach_norm([g, torch.ones(3), g])),
    "statistics": lambda g: torch.stack([g.mean(), g.abs().max(), g.detach().cpu().double().std().float()]),
    "views": lambda g: torch.cat([g.view(-1)[3:9], g.t()[2], g.split(4)[1].flatten(), g.reshape(2, -1)[1]]),
    "numpy": lambda g: torch.tensor(g.detach().cpu().numpy()),
    "list": lambda g: torch.tensor([g.tolist()[1][2], g[0, 0].item(), float(g[1][1])]),
    "saved": through_file,
    "copied": copy.deepcopy,
    "product": lambda g: g @ g.T + torch.zeros_like(g)[0, 0],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_reading(name, mode):
    param, _optimizer = packed(torch.randn(16, 300))
    values = param.grad.clone()
    with mode():
        result = READS[name](param.grad)
    assert type(values) is type(result) is torch.Tensor and "PackedGradient" in repr(param.grad)
    torch.testing.assert_close(result, READS[name](values), rtol=1e-5, atol=1e-5)


WRITES = {
    "scale": lambda p: p.grad.mul_(-3).div_(torch.tensor(7.0)),
    "data": lambda p: p.grad.data.mul_(0.5),
    "assign data": lambda p: setattr(p.grad, "data", p.grad.data * 0.5),
    "assign": lambda p: setattr(p, "grad", p.grad * 0.5),
    "add": lambda p: p.grad.add_(torch.ones(16, 300), alpha=2).add_(torch.ones(300)).add_(p.grad).sub_(9),
    "mask": lambda p: p.grad.mul_(torch.arange(300) % 2),
    "rows": lambda p: p.grad.__setitem__(torch.tensor([1, 5]), 0),
    "slice": lambda p: p.grad[2:].t()[:200].zero_(),
    "flat": lambda p: p.grad.view(-1).chunk(2)[1].neg_(),
    "contiguous": lambda p: p.grad.contiguous().to(torch.float32).flatten().mul_(2),
    "a copy": lambda p: p.grad.to(torch.float64).zero_(),
    "copy_": lambda p: p.grad.copy_(torch.linspace(-1, 1, 300)),
    "out": lambda p: torch.mul(p.grad, 3, out=p.grad),
    "nan_to_num": lambda p: torch.nan_to_num_(p.grad).clamp_(-0.5, 1),
    "foreach": lambda p: (
        torch._foreach_mul_([torch.ones(1), p.grad], [2, 3]),
        torch._foreach_abs_([p.grad]),
    ),
    "clip by norm": lambda p: clip_grad_norm_(p, 1.0, foreach=True),
    "clip by largest": lambda p: clip_grad_norm_(p, 1.0, math.inf),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_the_step(name, mode):
    param, optimizer = packed(torch.randn(16, 300))
    whole = torch.nn.Parameter(torch.zeros(16, 300))
    whole.grad = param.grad.clone()
    with mode():
        WRITES[name](param)
        WRITES[name](whole)
    optimizer.step()
    assert error([-param], [whole.grad]) < 0.03
    assert not param[whole.grad == 0].any()


def test_a_view_sees_later_gradients():
    param, _optimizer = packed(torch.ones(16, 300))
    row = param.grad[3]
    backward([param], [torch.ones(16, 300)])
    assert_identical(row.clone(), torch.full((300,), 2.0))


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_by_value_is_a_bound(foreach):
    param, _optimizer = packed(torch.randn(64, 300))
    clip_grad_value_(param, 0.7, foreach)
    assert param.grad.abs().max() == 0.7


@pytest.mark.parametrize(
    "write",
    [
        lambda g: g.resize_(3),
        lambda g: g.t_(),
        lambda g: g.set_(torch.zeros(16, 300)),
        lambda g: torch.ones(3, out=g),
        lambda g: g.data_ptr(),
        lambda g: g.numpy().fill(0),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more")
def test_a_write_that_cannot_be_followed_is_an_error(write):
    param, _optimizer = packed(torch.randn(16, 300))
    before = param.grad.clone()
    with pytest.raises((RuntimeError, ValueError)):
        write(param.grad)
    assert_identical(param.grad.clone(), before)


def test_a_write_to_the_replaced_tensor_is_an_error():
    param, optimizer = packed(torch.ones(4096))
    param.grad = held = torch.zeros(4096)
    backward([param], [torch.ones(4096)])
    held.mul_(0.5)
    with pytest.raises(RuntimeError, match="would miss that change"):
        optimizer.step()
    assert not param.any()


def test_a_view_of_a_flat_buffer_stays_whole():
    param, _optimizer = packed(torch.ones(4096))
    param.grad = (buffer := torch.zeros(5000))[:4096]
    with pytest.warns(UserWarning, match="view of another tensor"):
        backward([param], [torch.ones(4096)])
    assert not is_packed(param) and buffer.sum() == 4096
