"""The rounding has no blind spot: not for gradients that repeat or decay, and not for outliers."""

import pytest
import torch
from rounding_studies import GRADIENTS, ROUNDED, bias, resonance, weak_elements
from torch.optim.lr_scheduler import OneCycleLR

import leanstep
import leanstep.bnb
from leanstep.codecs import BLOCK, dither
from leanstep.codecs.relative import QUICK_BETA

# The denominators of the fractions that lie nearest to the golden ratio, √2 and √3, and some that no rate
# would resonate with.
PERIODS = [
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    13,
    21,
    29,
    34,
    41,
    55,
    56,
    68,
    70,
    89,
    144,
    153,
    169,
    200,
    209,
    233,
    377,
    408,
    610,
    780,
    987,
]


@pytest.mark.parametrize("name", ROUNDED)
def test_no_period_resonates_and_most_gain(name):
    updates, weights = resonance(name, PERIODS, width=2048, steps=2000)
    errors = updates if "weights" not in name and "gradients" not in name else weights
    assert errors.max() <= 1.25 and errors.median() < 1
    assert weights.max() <= 1.25


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_the_mean_update_is_within_a_hundredth_of_fp32s(name, beta2):
    tenths, _ = bias(name, beta2, spread=0.5, size=4096)
    assert tenths.abs().max() < 0.01


def test_the_update_error_on_steady_noise():
    assert bias("steady noise", 0.999, spread=0.35, size=8192, steps=6000)[1] < 0.036


@pytest.mark.parametrize(("beta1", "limit"), [(0.9, 0.005), (QUICK_BETA, 0.01), (0.99, 0.01)])
def test_the_smallest_codes_of_a_momentum_are_not_biased(beta1, limit):
    assert abs(weak_elements(beta1, size=4096)) < limit


def test_a_schedule_may_take_beta1_from_one_rounding_to_the_other_and_back():
    ours, exact = (torch.nn.Parameter(torch.zeros(16, BLOCK)) for _ in range(2))
    optimizers = leanstep.Adam([ours]), torch.optim.Adam([exact])
    schedulers = [OneCycleLR(x, 0.1, total_steps=60, max_momentum=0.99) for x in optimizers]
    for _ in range(59):
        ours.grad = exact.grad = torch.randn(ours.shape)
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    assert (ours - exact).norm() < 0.03 * exact.norm()


def idle_error(build, as_gradient):
    """How far the momentum of some elements strays, over 1,000 steps that change only their neighbours."""
    param = torch.nn.Parameter(torch.zeros(16, BLOCK))
    optimizer = build([param])
    optimizer.param_groups[0]["betas"] = 0.9, 0.95
    for step in range(1050):
        if step == 50:
            before = optimizer.moments(param)["exp_avg"][:, :8]
        param.grad = as_gradient(torch.randn(param.shape) * (torch.arange(BLOCK) >= 8 * (step >= 50)))
        optimizer.step()
    return float((optimizer.moments(param)["exp_avg"][:, :8] - before).norm() / before.norm())


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}], ids=str)
def test_a_momentum_that_skip_zeros_holds_does_not_wander(options):
    def build(params):
        optimizer = leanstep.bnb.optim.AdamW8bit(params, **options)
        optimizer.param_groups[0]["skip_zeros"] = True
        return optimizer

    assert idle_error(build, torch.clone) < 0.03


def test_a_momentum_that_a_sparse_gradient_leaves_out_does_not_wander():
    assert idle_error(leanstep.SparseAdam, torch.Tensor.to_sparse) < 0.03


def test_the_noise_is_even_in_time_for_every_element_and_differs_between_streams():
    index = torch.arange(2 * BLOCK)
    steps = torch.arange(1000)[:, None]
    streams = torch.stack([dither.noise_at(index, steps, dither.Stream(k)) for k in range(16)]) / 2**32
    assert ((streams < 0.1).sum(1) - 100).abs().max() <= 6  # random numbers would be off by up to 35
    centred = streams - 0.5
    correlations = 12 * torch.einsum("ati,bti->abi", centred, centred) / len(steps)
    assert (correlations - torch.eye(16)[:, :, None]).abs().mean() < 0.025  # as for random numbers


def update_error(change, steps):
    """Of the ordinary elements. `change` sets the gradients of the first in each block."""
    ours, exact = (torch.nn.Parameter(torch.zeros(16, BLOCK)) for _ in range(2))
    optimizers = leanstep.Adam([ours], lr=1), torch.optim.Adam([exact], lr=1)
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        grad = torch.randn(ours.shape, generator=generator)
        grad[:, 0] *= change(step)
        for param, optimizer in zip((ours, exact), optimizers, strict=True):
            param.grad = grad
            param.data.zero_()
            optimizer.step()
    return float((ours - exact).data[:, 1:].norm() / exact.data[:, 1:].norm())


@pytest.mark.parametrize(
    ("size", "limit"), [(1e-2, 1.3), (1e-4, 1.3), (1e-8, 1.3 * 2**0.5), (1e-16, 1.3 * 2)]
)
def test_a_tiny_element_does_not_coarsen_its_block(size, limit):
    """The core's gap is at least a 64th of the others, so it doubles at 32 and at 64 binades."""
    assert update_error(lambda _: size, 400) < limit * update_error(lambda _: 1, 400)


@pytest.mark.parametrize("size", [1e3, 1e6, 1e12, 1e18])
def test_a_spike_does_not_damp_its_block(size):
    assert update_error(lambda step: size if step == 100 else 1, 400) < 0.04
