"""Outliers, values that are not finite, and half-precision weights."""

import math

import pytest
import torch
from helpers import DTYPES, assert_identical, assert_same_run, clone, give_grads, make_params, train

import leanstep


def zeros(size, target, dtype=torch.float32):
    return torch.nn.Parameter(torch.zeros(size, dtype=dtype, device=target.device))


@pytest.mark.parametrize("scale", [1.0, 1e-20, 1e15])
def test_no_step_passes_adams_own_bound(compiled, scale):
    param, sizes = zeros(4096, compiled), torch.full((4096,), 1e-5)
    sizes[::256] = 1
    optimizer = leanstep.Adam([param], lr=1, backend=compiled.backend)
    for _ in range(200):
        param.detach().zero_()
        param.grad = (sizes * (1 + torch.randn(4096)) * scale).to(compiled.device)
        optimizer.step()
        assert param.abs().max() <= 7.3
    assert all(moment.isfinite().all() for moment in optimizer.moments(param).values())
    assert optimizer.skipped() == 0


def test_an_outlier_does_not_throw_its_neighbours(target):
    param = zeros(4096, target)
    optimizer = leanstep.Adam([param], lr=1, backend=target.backend)
    for step in range(5):
        param.detach().zero_()
        give_grads([param], step)
        param.grad[100] = 1e4 if step == 1 else 1
        optimizer.step()
        assert param.abs().max() < 1.5


def test_a_rare_row_travels_as_far_as_in_fp32(compiled):
    params = [zeros((1000, 48), compiled) for _ in range(2)]
    optimizers = leanstep.Adam(params[:1], backend=compiled.backend), torch.optim.Adam(params[1:])
    for step in range(500):
        grad = torch.zeros(1000, 48)
        grad[:10], grad[10] = 1 + 0.1 * torch.randn(10, 48), 1e-3 * (step % 100 == 0)
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad.to(compiled.device)
            optimizer.step()
    torch.testing.assert_close(params[0][10], params[1][10], rtol=0.3, atol=0)
    assert not params[0][11:].any()


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_gradient_element_is_skipped_and_harms_no_other(target, dtype, bits):
    (param,) = params = make_params([(4200,)], dtype, target.device)
    options = dict(lr=0.1, state_bits=bits, max_grad_norm=1e30, backend=target.backend)
    optimizer = train(leanstep.AdamW(params, **options), 1)
    clean = leanstep.AdamW(copies := clone(params), **options)
    clean.load_state_dict(optimizer.state_dict())
    before, moments = param.detach().clone(), optimizer.moments(param)
    give_grads(params, 1), give_grads(copies, 1)
    bad = [5, 300, 301, 4199]
    # The last is finite in most dtypes, but its square is not.
    param.grad[bad] = torch.tensor([math.nan, math.inf, -math.inf, 1e25]).to(param)

    optimizer.step(), clean.step()

    assert (optimizer.skipped(), clean.skipped()) == (4, 0)
    expected = copies[0].detach().clone()
    expected[bad] = before[bad]
    assert_identical(param.detach(), expected)
    for name, moment in optimizer.moments(param).items():
        torch.testing.assert_close(
            moment[bad], moments[name][bad], rtol=0.15 * (bits == 8), atol=2e-3 * (bits == 8)
        )
        assert (moment - clean.moments(copies[0])[name]).norm() < 0.1 * moment.norm()
    assert param.isfinite().all() and train(optimizer, 1, 2).skipped() == 4


def test_the_clipping_norm_leaves_out_bad_elements(target):
    runs = []
    for value in (math.nan, 0.0):
        (param,) = make_params([(4200,)], device=target.device)
        runs.append(param)
        give_grads([param], 0)
        param.grad[7] = value
        leanstep.Adam([param], lr=1, eps=1, max_grad_norm=1, backend=target.backend).step()
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_that_are_not_finite_stay_so_and_none_overflows(target, dtype):
    largest = torch.finfo(dtype).max
    weights = torch.tensor([math.nan, math.inf, -math.inf, largest]).to(target.device, dtype).repeat(1024)
    param = torch.nn.Parameter(weights.clone())
    param.grad = -torch.ones_like(param)
    optimizer = leanstep.Adam([param], lr=largest / 1000, backend=target.backend)
    optimizer.step()
    assert_identical(param.detach(), weights)
    assert optimizer.skipped() == 4096


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_lone_weight_that_would_overflow_stays_while_its_neighbours_move(target, dtype):
    largest = torch.finfo(dtype).max
    lr = largest / 1000
    weights = torch.zeros(4200, device=target.device, dtype=dtype)
    weights[::517] = -largest
    param = torch.nn.Parameter(weights.clone())
    param.grad = torch.ones_like(param)
    optimizer = leanstep.Adam([param], lr=lr, backend=target.backend)
    optimizer.step()
    torch.testing.assert_close(param.detach(), weights.where(weights < 0, -lr), rtol=0.01, atol=0)
    assert_identical(param.detach()[::517], weights[::517])
    assert optimizer.skipped() == 9


def test_zero_eps_with_a_zero_gradient_is_a_skip(target):
    param = zeros(4100, target)
    param.grad = torch.ones_like(param)
    param.grad[:3] = 0
    optimizer = leanstep.Adam([param], lr=1, eps=0, backend=target.backend)
    optimizer.step()
    torch.testing.assert_close(param.detach(), -param.grad)
    assert optimizer.skipped() == 3


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_state_decays_to_zero_without_denormals(compiled, bits):
    optimizer = leanstep.Adam(
        [param := zeros(4096, compiled)], betas=(0.4, 0.5), state_bits=bits, backend=compiled.backend
    )
    train(optimizer, 1)
    param.grad.zero_()
    for _ in range(200):
        optimizer.step()
    assert not any(moment.any() for moment in optimizer.moments(param).values())


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("rounding", "expected"), [("stochastic", 0.9), ("nearest", 1.0)])
def test_updates_below_the_last_place_add_up(compiled, dtype, rounding, expected):
    param = torch.nn.Parameter(torch.ones(8192, dtype=dtype, device=compiled.device))
    param.grad = torch.ones_like(param)
    optimizer = leanstep.Adam([param], lr=1e-4, weight_rounding=rounding, backend=compiled.backend)
    for _ in range(1000):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(expected, abs=0.001)
    assert (param.float() - expected).abs().max() < 0.02


def test_dither_neither_reads_nor_moves_the_global_generator(compiled):
    runs = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        params = make_params(dtype=torch.bfloat16, device=compiled.device)
        runs.append(train(leanstep.AdamW(params, backend=compiled.backend), 20))
        assert torch.equal(torch.get_rng_state(), before)
    assert_same_run(*runs)


def test_float16_gradients_whose_squares_are_out_of_range(target):
    param = zeros(4096, target, torch.float16)
    (exact,) = clone([param], torch.float32)
    optimizers = leanstep.Adam([param], backend=target.backend), torch.optim.Adam([exact])
    for size in (1e-6, 1000):
        param.grad = torch.full_like(param, size)
        exact.grad = param.grad.float()
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(param.float(), exact, rtol=2e-3, atol=0)
