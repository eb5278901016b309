"""weight_rounding="compensated"."""

import pytest
import torch
from helpers import DTYPES, assert_identical, clone, make_params, params_of, through_file, train, unchanged

import leanstep
from leanstep.codecs import residual


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_pair_stands_for_a_finer_float_and_comes_back(dtype):
    patterns = torch.cat([torch.arange(1, 2100), torch.arange(2100, 0x7BFF, 13)]).short()
    weights, rest = torch.broadcast_tensors(patterns.view(dtype)[:, None], torch.arange(-128, 128).char())
    above, below = ((patterns[:, None] + k).view(dtype).double() for k in (1, -1))
    exact = weights + torch.where(rest < 0, weights - below, above - weights) * rest / 256
    for sign in (1, -1):
        assert torch.equal(residual.join(sign * weights, rest).double(), sign * exact)
        for noise in (0, 2**32 - 1):
            assert_identical(
                residual.split(sign * exact.float(), torch.tensor(noise), dtype), (sign * weights, rest)
            )


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("cls", [leanstep.AdamW, leanstep.SGD, leanstep.SM3])
def test_tiny_updates_stay_50_times_closer_than_with_nearest_rounding(compiled, cls, dtype):
    if compiled.backend == "torch" and cls is not leanstep.SGD:
        pytest.skip("slow, and its rounding does not depend on the rule")
    start = (1 + torch.rand(64, 80)).to(compiled.device, dtype)
    lr = torch.finfo(dtype).eps / 100 * (16 if cls is leanstep.SM3 else 1)  # SM3's steps shrink as 1/√t
    kinds = (dtype, "compensated"), (dtype, "nearest"), (torch.float32, "nearest")
    options = dict(weight_decay=0, state_bits=32, backend=compiled.backend)
    runs = [cls(clone([start], kind), lr, weight_rounding=rounding, **options) for kind, rounding in kinds]
    trend = torch.randn_like(start).sign()
    for _ in range(1000):
        grad = trend * (0.5 + torch.rand_like(start))
        for optimizer in runs:
            params_of(optimizer)[0].grad = grad.to(params_of(optimizer)[0].dtype)
            optimizer.step()
    ours, nearest, exact = (optimizer.full_weights(params_of(optimizer)[0]) for optimizer in runs)
    assert 50 * (ours - exact).norm() < (nearest - exact).norm()
    assert ((params_of(runs[0])[0] - ours).abs() <= torch.finfo(dtype).eps * ours.abs() / 2).all()
    assert runs[0].memory()["total"] - runs[1].memory()["total"] == start.numel()


@pytest.mark.parametrize("dtype", DTYPES)
def test_full_weights_are_loaded_read_and_saved(dtype):
    master, (param,) = torch.randn(64, 130).t(), make_params([(64, 130)], dtype)
    param.data = param.data.t()
    optimizer = leanstep.AdamW([param], weight_rounding="Compensated")
    optimizer.load_full_weights(param, master)
    torch.testing.assert_close(
        optimizer.full_weights(param), master, rtol=torch.finfo(dtype).eps / 512, atol=1e-9
    )
    resumed = leanstep.AdamW(copies := clone([param]))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_identical(train(resumed, 2).full_weights(copies[0]), train(optimizer, 2).full_weights(param))
    assert optimizer.export_state_dict("torch")["state"][0].keys() == {"step", *optimizer.moments(param)}
    assert list(optimizer.moments(param)) == ["exp_avg", "exp_avg_sq"]
    for bad, message in ((master[:5], "shape"), (master / 0, "NaN"), ([1.0], "tensor")):
        with unchanged(optimizer), pytest.raises(ValueError, match=message):
            optimizer.load_full_weights(param, bad)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_weights_may_be_overwritten_and_the_option_changed(target, dtype):
    (param,) = params = make_params([(4200,)], dtype, target.device)
    optimizer = train(leanstep.SGD(params, 0.01, weight_rounding="compensated", backend=target.backend), 1)
    param.data.mul_(0)  # zeros of both signs, beside their old residuals
    param.data[0] = torch.inf
    train(optimizer, 1, scale=0)
    assert not param[1:].any() and param[0].isinf() and optimizer.skipped() == 1
    for rounding in ("nearest", "compensated"):
        optimizer.param_groups[0]["weight_rounding"] = rounding
        assert ("weight_residual" in train(optimizer, 1).state[param]) == (rounding == "compensated")


def test_sparse_steps_are_compensated():
    tables = [
        torch.nn.Embedding.from_pretrained(torch.ones(9, 8, dtype=x), False, sparse=True) for x in DTYPES[:2]
    ]
    runs = [leanstep.SM3(table.parameters(), 1e-3, weight_rounding="compensated") for table in tables]
    for table, optimizer in zip(tables * 20, runs * 20, strict=True):
        optimizer.zero_grad()
        table(torch.tensor([1, 4])).sum().backward()
        optimizer.step()
    torch.testing.assert_close(runs[1].full_weights(tables[1].weight), tables[0].weight, rtol=0, atol=1e-4)
