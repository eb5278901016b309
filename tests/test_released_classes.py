"""A pickle and a checkpoint of every public class, as earlier releases wrote them, go on."""

import gzip
import io
import pickle

import pytest
import torch
from helpers import DATA, assert_identical, flat, give_grads, params_of, train

import leanstep
import leanstep.bnb as bnb


def read(name):
    return torch.load(io.BytesIO(gzip.decompress((DATA / f"{name}.pt.gz").read_bytes())), weights_only=True)


SAMPLES = read("format_3_classes")
RESAVED = {"first": SAMPLES, "later": read("format_3_later_classes")}
ALGORITHMS = {"bnb.Optimizer1State": ["lion"], "bnb.Optimizer2State": ["adam"]}


def from_checkpoint(name, sample):
    cls = getattr(bnb.optim, name.removeprefix("bnb.")) if "." in name else getattr(leanstep, name)
    params = [torch.nn.Parameter(weights.clone()) for weights in sample["weights"]]
    optimizer = cls(*ALGORITHMS.get(name, ()), params, lr=1.0)
    optimizer.load_state_dict(sample["state_dict"])
    return optimizer


def with_exact_signs(sample):
    """Lion's next weights. That release's rounding turned one sign, so take that weight from float64."""
    params = [weights.clone() for weights in sample["weights"]]
    group = sample["state_dict"]["param_groups"][0]
    beta1, beta2 = group["betas"]
    exact = flat(params).double()
    momentum = flat(x["exp_avg"] for x in sample["moments"]).double()
    for step in (3, 4):
        give_grads(params, step)
        grad = flat(x.grad for x in params).double()
        exact -= group["lr"] * (grad.lerp(momentum, beta1).sign() + group["weight_decay"] * exact)
        momentum = grad.lerp(momentum, beta2)
    saved = flat(sample["next_weights"])
    turned = (saved - exact).abs() > group["lr"] + 2 * torch.finfo(torch.bfloat16).eps * exact.abs()
    assert turned.sum() == 1
    return torch.where(turned, exact.to(saved.dtype), saved)


@pytest.mark.parametrize("way", ["pickle", "checkpoint"])
@pytest.mark.parametrize("release", RESAVED)
@pytest.mark.parametrize("name", SAMPLES)
def test_it_opens_whole_and_takes_the_same_steps(name, release, way):
    sample = SAMPLES[name] | RESAVED[release][name]
    optimizer = pickle.loads(sample["pickle"]) if way == "pickle" else from_checkpoint(name, sample)
    assert_identical([optimizer.moments(param) for param in params_of(optimizer)], sample["moments"])
    params = params_of(train(optimizer, 2, 3))
    if any(x.itemsize == 1 for x in optimizer.state[params[0]].values()):
        # The rounding noise is not that release's. It moves the state a little, and a weight by a gap or two.
        actual, expected, start = map(flat, (params, sample["next_weights"], sample["weights"]))
        if "Lion" in name:
            expected = with_exact_signs(sample)
        gaps = 2 * torch.finfo(params[0].dtype).eps * expected.abs()
        assert ((actual - expected).abs() - gaps).clamp(min=0).norm() < 0.05 * (expected - start).norm()
    else:
        torch.testing.assert_close(params, sample["next_weights"])
    assert optimizer.skipped() == 0
