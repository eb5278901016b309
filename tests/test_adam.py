"""Adam and AdamW against torch.optim, float64 and values worked out by hand."""

import inspect

import pytest
import torch
from helpers import clone, flat, give_grads, make_params, train, travel_error

import leanstep

CLASSES = [(leanstep.Adam, torch.optim.Adam), (leanstep.AdamW, torch.optim.AdamW)]
OPTIONS = [
    {},
    {"weight_decay": 0.1, "maximize": True, "eps": 1e-3},
    {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.9)},
    {"betas": (0.0, 0.0)},
]


@pytest.mark.parametrize(("ours", "theirs"), CLASSES)
def test_the_signature_is_torchs(ours, theirs):
    def describe(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.default, p.kind) for p in parameters if p.kind != p.VAR_KEYWORD]

    added = [(name, False, inspect.Parameter.KEYWORD_ONLY) for name in ("cautious", "cautious_decay")]
    assert describe(ours) == describe(theirs) + (added if ours is leanstep.AdamW else [])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("ours", "theirs"), CLASSES)
def test_32_bit_state_equals_torch(target, ours, theirs, options):
    steps = 4 if target.emulated else 60
    params = make_params([(33, 67), (5,)], device=target.device)
    expected = train(theirs(copies := clone(params), lr=0.01, **options), steps)
    actual = train(ours(params, lr=0.01, state_bits=32, backend=target.backend, **options), steps)
    torch.testing.assert_close(params, copies, rtol=1e-5, atol=2e-6)
    for name, value in actual.moments(params[0]).items():
        torch.testing.assert_close(value, expected.state[copies[0]][name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("cls", "expected"), [(leanstep.AdamW, 0.85), (leanstep.Adam, 0.9)])
def test_where_weight_decay_enters(target, cls, expected):
    param = torch.nn.Parameter(torch.ones(4096, device=target.device))
    param.grad = torch.ones_like(param)
    cls([param], lr=0.1, weight_decay=0.5, backend=target.backend).step()
    torch.testing.assert_close(param.detach(), torch.full_like(param, expected))


def test_eps_is_added_after_bias_correction(target):
    param = torch.nn.Parameter(torch.zeros((), device=target.device))
    param.grad = torch.full_like(param, 1e-8)
    leanstep.Adam([param], lr=1, backend=target.backend).step()
    assert param.item() == pytest.approx(-0.5, rel=1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("bits", "limit", "bias"), [(32, 1e-4, 2.5e-5), (16, 0.025, 0.006), (8, 0.15, 0.09)])
def test_error_does_not_build_up_over_3000_steps(compiled, bits, limit, bias, amsgrad):
    """The gradients shrink tenfold on the way, which freezes a second moment that is rounded to nearest.

    Dither leaves an error of about √(gap / 8), for a relative gap between codes. These blocks span so many
    binades that the gap is near 0.1 at 8 bits. A decaying v also falls too fast by half the gap, because it
    leaves each code at that code's rate. Over these 2.5 e-folds that makes steps 6% long, and noise adds 2%.
    """
    (param,) = params = [torch.nn.Parameter(torch.zeros(4096, device=compiled.device))]
    (exact,) = clone(params, torch.float64)
    ours = leanstep.Adam(params, lr=1, amsgrad=amsgrad, state_bits=bits, backend=compiled.backend)
    theirs = torch.optim.Adam([exact], lr=1, amsgrad=amsgrad)
    sizes, errors, lengths = torch.randn(4096).exp(), [], []
    for step in range(3000):
        grad = (torch.randn(4096) + 0.2) * sizes * (1 if step < 500 else 0.1)
        param.grad, exact.grad = grad.to(compiled.device), grad.double().to(compiled.device)
        param.detach().zero_(), exact.detach().zero_()
        ours.step(), theirs.step()
        if step >= 2500:
            errors.append(float((param - exact).detach().norm() / exact.detach().norm()))
            lengths.append(float(param.detach().norm() / exact.detach().norm()))
    assert max(errors) < limit
    assert sum(lengths) / len(lengths) == pytest.approx(1, abs=bias)


def test_betas_that_leave_the_relative_code_widen_the_first_moment(compiled):
    """With β₁² ≥ β₂, m / √v grows without bound where gradients stop, and would drown its block."""
    params = make_params([(4096,)], device=compiled.device)
    start, copies = clone(params), clone(params)
    ours, theirs = (
        leanstep.Adam(params, eps=0.01, backend=compiled.backend),
        torch.optim.Adam(copies, eps=0.01),
    )
    for optimizer, (param,) in ((ours, params), (theirs, copies)):
        train(optimizer, 3)
        optimizer.param_groups[0]["betas"] = (0.95, 0.3)
        for step in range(60):
            give_grads([param], step)
            param.grad[::256] = 0
            optimizer.step()
    assert ours.state[params[0]]["exp_avg"].dtype == torch.bfloat16
    assert travel_error(params, copies, start) < 0.05


def test_amsgrad_can_be_switched_on_and_off():
    optimizer = train(leanstep.AdamW(params := make_params()), 2)
    optimizer.param_groups[0]["amsgrad"] = True
    moments = train(optimizer, 1, 2).moments(params[0])
    torch.testing.assert_close(moments["max_exp_avg_sq"], moments["exp_avg_sq"], rtol=0.01, atol=0)
    optimizer.param_groups[0]["amsgrad"] = False
    assert set(train(optimizer, 1, 3).moments(params[0])) == {"exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
def test_float64_and_complex_equal_torch(dtype):
    params = [torch.nn.Parameter(torch.randn(70, 70, dtype=dtype)) for _ in range(3)]
    start, lr = params[0].detach().clone(), 1e-3 if dtype == torch.complex64 else 1e-12
    optimizers = [leanstep.AdamW(params[:1], lr, state_bits=32), leanstep.AdamW(params[1:2], lr)]
    optimizers.append(torch.optim.AdamW(params[2:], lr))
    for param in params:
        param.detach().copy_(start)
    for _ in range(5):
        grad = torch.randn_like(start)
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad if optimizer is optimizers[2] else grad.conj().clone().conj()
            optimizer.step()
    full, low, expected = ((param.detach() - start) / lr for param in params)
    assert (full - expected).norm() / expected.norm() < 1e-3
    assert (low - expected).norm() / expected.norm() < 0.05
    torch.testing.assert_close(
        optimizers[0].moments(params[0])["exp_avg"], optimizers[2].state[params[2]]["exp_avg"]
    )
    resumed = leanstep.AdamW(params[2:], state_bits=32)
    resumed.load_state_dict(optimizers[2].state_dict())
    torch.testing.assert_close(
        resumed.export_state_dict("torch")["state"], optimizers[2].state_dict()["state"]
    )


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e25])
def test_clipping_equals_clip_grad_norm(target, scale):
    params = make_params([(4200,), (30, 20), (7,)], device=target.device)
    start, copies = clone(params), clone(params, torch.float64)

    def groups(tensors):
        return [{"params": tensors[:1]}, {"params": tensors[1:], "lr": 0.02}]

    # A large eps makes the update depend on the gradient's size.
    ours = leanstep.AdamW(
        groups(params), 0.01, eps=0.1, max_grad_norm=2, state_bits=32, backend=target.backend
    )
    theirs = torch.optim.AdamW(groups(copies), 0.01, eps=0.1)
    for step in range(3):
        give_grads(params, step, scale), give_grads(copies, step, scale)
        params[1].grad = params[1].grad.t().contiguous().t()
        before = flat(param.grad for param in params)
        torch.nn.utils.clip_grad_norm_(copies, 2)
        ours.step(), theirs.step()
        assert torch.equal(flat(param.grad for param in params), before)
    assert travel_error(params, copies, start) < 2e-3
    torch.testing.assert_close(
        ours.moments(params[0])["exp_avg"], theirs.state[copies[0]]["exp_avg"].float(), rtol=1e-4, atol=1e-9
    )
