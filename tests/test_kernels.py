"""The fast back ends against the torch reference, one step at a time."""

import random

import pytest
import torch
from helpers import (
    DTYPES,
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    guarded,
    make_params,
    thread_count,
    train,
)
from test_codes import random_moments

import leanstep
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import Flag, Momentum, Real, Square, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import FadingMomentum


@built_in_rule(
    state=lambda hp: dict(
        m=(Momentum if hp.lasts else FadingMomentum)(relative_to=None if hp.lone else "v"),
        v=Square(min_bits=16 if hp.wide else 4),
    ),
    hyperparams=dict(lr=Real(0.0), **dict.fromkeys(("wide", "lone", "holds", "lasts"), Flag(False))),
    min_bits=4,
)
def toy(p, g, state, hp):
    """Stores its inputs, by exact operations: the weight as m, and the gradient as v."""
    state.m = ops.where(g == 0, state.m, p) if hp.holds else p
    if not hp.lone:
        state.v = abs(g)
    return ops.where(g > 0, p + hp.lr * ops.sign(p), p)


class Toy(Optimizer, rule=toy):
    pass


@pytest.mark.parametrize(
    ("bits", "options"),
    [
        (8, {}),
        (8, {"wide": 1}),
        (8, {"lone": 1}),
        (8, {"holds": 1}),
        (8, {"lasts": 1}),
        (16, {}),
        (32, {}),
        (4, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_encoders_agree_bit_for_bit(kernel, bits, options, dtype):
    if dtype == torch.bfloat16 and kernel.emulated:
        pytest.skip("only the CPU kernel orders its lanes by the dtype")
    m, v = (values.flatten()[:-77] for values in random_moments(80 if kernel.emulated else 2000))
    v[:256], m[:256] = 0, 0
    v[256:259], m[256:259] = torch.tensor([[2.0**126, 2.0**-126, 2.0**-127], [-(2.0**62), 1e-19, 1e-40]])
    runs = []
    for backend, device in (kernel, ("torch", "cpu")):
        param = torch.nn.Parameter(m.to(device, dtype, copy=True))
        param.grad = v.to(device, dtype)
        runs.append(Toy([{"params": [param], **options}], state_bits=bits, backend=backend))
        runs[-1].step()
        runs[-1].step()
    assert_same_run(*runs)


@built_in_rule(state=dict(m=Momentum(relative_to="v"), v=Square()))
def doubling(p, g, state, hp):
    """It reads its state into the weights, by exact operations."""
    old = state.m
    state.m = 2 * old + g
    state.v = 4 * state.v + abs(p)
    return ops.where(g == 0, old, p)


class Doubling(Optimizer, rule=doubling):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_decoders_agree_at_every_size_of_the_moments(kernel, dtype):
    sizes = torch.linspace(-58, 58, 16 if kernel.emulated else 400).exp2()[:, None]
    grad = (torch.randn(len(sizes), 256) * sizes * (torch.arange(256) % 3 > 0)).to(dtype)
    squares = ((torch.rand(grad.shape) + 0.1) * sizes**2).to(dtype)
    runs = []
    for backend, device in (kernel, ("torch", "cpu")):
        param = torch.nn.Parameter(squares.to(device, copy=True))
        runs.append(Doubling([param], 1, backend=backend))
        for factor in (1, 0):
            param.data.copy_(squares)
            param.grad = grad.to(device) * factor
            runs[-1].step()
    assert_same_run(*runs)
    assert not param[grad == 0].any() and ((param - grad).abs() < sizes / 4).all()


@pytest.mark.parametrize("options", [{}, {"wide": 1}, {"lasts": 1}], ids=str)
def test_a_momentum_far_past_its_root_keeps_its_sign_and_stays_finite(kernel, options):
    m = torch.randn(3, 2048)
    v = torch.rand(3, 2048) + 1
    m[:, 5] = torch.tensor([3.0, -1e30, 1e37])
    v[:, 5] = torch.tensor([0, 1e-30, 1])
    runs = []
    for backend, device in (kernel, ("torch", "cpu")):
        param = torch.nn.Parameter(m.to(device, copy=True))
        param.grad = v.to(device)
        runs.append(Toy([{"params": [param], **options}], backend=backend))
        runs[-1].step()
    assert_same_run(*runs)
    stored = runs[-1].moments(param)["m"]
    assert stored.isfinite().all() and torch.equal(stored[:, 5].sign(), m[:, 5].sign())


@built_in_rule(
    state=dict(
        a=Momentum(relative_to="v", min_bits=4),
        v=Square(min_bits=4),
        b=Momentum(relative_to="v", min_bits=4),
        w=Square(min_bits=16),
        c=Momentum(relative_to="w"),
    ),
    min_bits=4,
)
def three_relative(p, g, state, hp):
    """No product feeds a sum, so no back end can round otherwise."""
    state.v += abs(g)
    state.w += abs(p)
    state.a += g
    state.b -= ops.clamp_size(g, 0.5)
    state.c += p
    return p - g


class ThreeRelative(Optimizer, rule=three_relative):
    pass


@built_in_rule(
    state=dict(
        wide=Momentum(relative_to="short", min_bits=8),
        short=Square(min_bits=4),
        narrow=Momentum(relative_to="long", min_bits=4),
        long=Square(min_bits=8),
    ),
    min_bits=4,
)
def mixed_widths(p, g, state, hp):
    state.short += abs(g)
    state.long += abs(g)
    state.wide += g
    state.narrow += g
    return p - g


class MixedWidths(Optimizer, rule=mixed_widths):
    pass


def test_a_momentum_may_be_wider_or_narrower_than_its_reference(kernel):
    grads = torch.randn(2, 2100).sign() * (torch.rand(2, 2100) + 0.1)
    runs = []
    for backend, device in (kernel, ("torch", "cpu")):
        param = torch.nn.Parameter(torch.zeros(2100, device=device))
        runs.append(MixedWidths([param], 1, state_bits=4, min_quantized_numel=2, backend=backend))
        for grad in grads:
            param.grad = grad.to(device)
            runs[-1].step()
    assert_same_run(*runs)


@pytest.mark.parametrize("bits", [8, 4])
def test_relative_slots_are_stored_in_their_own_blocks_at_every_edge_of_a_piece(bits):
    """The CPU kernel stores them one block late."""
    sizes = [2, 256, 257, 512, 700, *(32768 + more for more in (-1, 0, 1, 256, 257))]
    runs = []
    for backend in ("numba", "torch"):
        params = make_params([(size,) for size in sizes])
        runs.append(ThreeRelative(params, 1, state_bits=bits, min_quantized_numel=2, backend=backend))
        for step in range(3):
            give_grads(params, step)
            for param in params:
                param.grad[step::700] = torch.nan
            runs[-1].step()
    assert_same_run(*runs)
    assert runs[0].skipped() == runs[1].skipped() > 0


@pytest.mark.parametrize("rounding", ["stochastic", "nearest", "compensated"])
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("bits", [32, 16])
def test_weights_are_rounded_bit_for_bit_alike(kernel, dtype, rounding, bits):
    if bits == 16 and (kernel.emulated or dtype == torch.float16):
        pytest.skip("the width matters only to the CPU kernel's order of lanes, for bfloat16")
    halves = torch.arange(-(2**15), 2**15, 7 if kernel.emulated else 1).short().view(dtype)
    halves = halves[(halves.float().abs() > 1e-37) | (halves == 0) | halves.isnan()]
    runs = []
    for backend, device in (kernel, ("torch", "cpu")):
        param = torch.nn.Parameter(halves.to(device, copy=True))
        param.grad = torch.ones_like(param)
        runs.append(Toy([param], weight_rounding=rounding, state_bits=bits, backend=backend))
        for lr in (2e-8, 3e-4, 20.0):
            runs[-1].param_groups[0]["lr"] = lr
            runs[-1].step()
    assert_same_run(*runs)
    assert runs[0].skipped() == runs[1].skipped() > 0


@pytest.mark.parametrize("case", range(18))
def test_one_step_equals_the_reference_and_stays_in_bounds(kernel, case):
    choose = random.Random(case).choice
    dtype, bits = DTYPES[case % 3], (8, 16, 32)[case // 3 % 3]
    sizes = [1, 255, 256, 257, 2048, 4095, 4096, 4097] + [32768, 70001] * (not kernel.emulated)
    options = dict(
        lr=0.01,
        weight_decay=choose([0, 0.1]),
        betas=choose([(0.9, 0.999), (0.0, 0.9), (0.95, 0.5)]),
        amsgrad=choose([False, False, True]),
        maximize=choose([False, True]),
        decoupled_weight_decay=choose([False, True]),
        max_grad_norm=choose([None, 3.0]),
        weight_rounding=choose(["stochastic", "nearest"]),
        state_bits=bits,
        min_quantized_numel=2,
    )
    params = make_params([(choose(sizes),) for _ in range(4)], dtype, kernel.device)
    reference = train(leanstep.Adam(params, backend="torch", **options), 3)
    ours = leanstep.Adam(copies := clone(params), backend=kernel.backend, **options)
    ours.load_state_dict(reference.state_dict())
    give_grads(params, 9), give_grads(copies, 9)
    guards = []
    for param in copies:
        offsets = choose([[16], [1, 3, 16]])
        param.data, param.grad = (guarded(x, choose(offsets), guards) for x in (param.data, param.grad))
        ours.state[param] = {key: guarded(x, choose(offsets), guards) for key, x in ours.state[param].items()}

    reference.step(), ours.step()

    assert ours.memory()["backend"] == kernel.backend
    assert all((guard == 77).all() for guard in guards)
    for a, b in zip(copies, params, strict=True):
        assert_identical(a.grad, b.grad)
        torch.testing.assert_close(a, b, rtol=2 * torch.finfo(dtype).eps, atol=1e-7)
        for name, expected in reference.moments(b).items():
            # Rounding in the last place may tip a rare element into the neighbouring code.
            actual = ours.moments(a)[name]
            assert (~actual.isclose(expected, rtol=1e-5, atol=1e-8)).sum() <= (bits < 32) * (
                1 + a.numel() // 500
            )
            assert (actual - expected).abs().max() <= 0.1 * expected.abs().max()


def test_gradients_may_have_another_dtype_than_the_weights(target):
    params = make_params([(5000,)], device=target.device)
    expected = train(leanstep.AdamW(clone(params), backend=target.backend), 1)
    give_grads(params, 0)
    grad, params[0].grad = params[0].grad.bfloat16(), None
    params[0].grad_dtype = torch.bfloat16
    params[0].grad = grad
    optimizer = leanstep.AdamW(params, backend=target.backend)
    optimizer.step()
    assert_same_run(optimizer, expected)


def run_on_threads(threads, cls, **options):
    """With enough pieces for a thread to claim several at a time."""
    with thread_count(threads):
        return train(cls(make_params([(1500, 1001), (5,), (40000,)]), **options), 3)


@pytest.mark.parametrize("pool", ["openmp", "python"])
def test_the_number_of_threads_changes_nothing(pool, monkeypatch):
    if pool == "python":
        monkeypatch.setattr("leanstep.llvm.threads._openmp", None)
    assert_same_run(*(run_on_threads(n, leanstep.AdamW, max_grad_norm=1) for n in (1, 3)))


@pytest.mark.parametrize("cls", [leanstep.Adafactor, leanstep.SM3])
def test_the_number_of_threads_changes_no_row_or_column(cls):
    assert_same_run(*(run_on_threads(n, cls) for n in (1, 3)))


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_add_each_piece_of_an_8_bit_gradient_once(threads):
    param = torch.nn.Parameter(torch.zeros(32768 * 70 + 7))
    optimizer = leanstep.SGD([param], lr=1, grad_bits=8, backend="numba")
    with thread_count(threads):
        for _ in range(2):
            param.sum().backward()
        optimizer.step()
    torch.testing.assert_close(param, torch.full_like(param, -2), rtol=0.03, atol=0)


def test_threads_claim_each_piece_once():
    """SGD's step shows a piece that was left out or stepped twice."""
    sizes = [32768 * count + 7 * count for count in (1, 70, 2, 0, 3, 130, 1)]
    params = [torch.nn.Parameter(torch.zeros(size)) for size in sizes]
    optimizer = leanstep.SGD(params, lr=1, backend="numba")
    for param in params:
        param.grad = torch.ones_like(param)
    for steps, threads in enumerate((1, 2, 3, 7, 64), 1):
        with thread_count(threads):
            optimizer.step()
        assert all((param == -steps).all() for param in params)
