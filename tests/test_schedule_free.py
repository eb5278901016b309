"""AdamWScheduleFree, beside the package schedulefree."""

import copy

import pytest
import schedulefree
import torch
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    make_params,
    params_of,
    through_file,
    train,
    travel_error,
    unchanged,
)

from leanstep import AdamWScheduleFree


def package(params, **options):
    optimizer = schedulefree.AdamWScheduleFree(params, **options)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize(
    "options",
    [{}, dict(lr=0.02, warmup_steps=30, r=0.5, weight_lr_power=1, weight_decay=0.1, betas=(0.5, 0.9))],
    ids=str,
)
def test_it_matches_the_package_in_both_modes(options):
    start = [0.1 * param for param in make_params()]
    runs = AdamWScheduleFree(clone(start), state_bits=32, **options), package(clone(start), **options)
    for optimizer in runs:
        train(optimizer, 100)
        optimizer.param_groups[0]["lr"] /= 2
        train(optimizer, 100, 100)
    assert travel_error(*map(params_of, runs), start) < 1e-4
    for optimizer in runs:
        optimizer.eval()
    assert travel_error(*map(params_of, runs), start) < 1e-4


@pytest.mark.parametrize("steps", [200, 2000])
def test_small_steps_survive_8_bits(steps):
    """The offset is a sum, so its rounding errors add up as a random walk. The docs give this rate."""
    start = [0.02 * param for param in make_params([(64, 128)])]
    runs = AdamWScheduleFree(clone(start), 1e-5), package(clone(start, torch.float64), lr=1e-5)
    for optimizer in runs:
        train(optimizer, steps).eval()
    assert travel_error(*map(params_of, runs), start) < 0.002 * steps**0.5


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [
        *((dtype, "stochastic") for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.complex64)),
        (torch.bfloat16, "compensated"),
    ],
)
def test_evaluating_leaves_no_trace(dtype, rounding):
    def build():
        params = [
            torch.nn.Parameter(0.1 * x.detach().T) for x in make_params([(300, 500), (9, 5), (0, 3)], dtype)
        ]
        return AdamWScheduleFree(params, 0.05, weight_rounding=rounding)

    evaluated = build()
    for step in range(6):
        y = clone(params_of(train(evaluated, 1, step)))
        evaluated.eval()
        x = clone(params_of(evaluated))
        evaluated.eval()
        assert_identical(params_of(evaluated), x)
        evaluated.train(), evaluated.train()
    assert not torch.equal(x[0], y[0])
    assert_same_run(evaluated, train(build(), 6))


def test_weights_that_are_loaded_in_evaluation_stay():
    optimizer = train(AdamWScheduleFree(params := make_params(dtype=torch.bfloat16), 0.5), 9)
    optimizer.eval()
    assert len(optimizer.state[params[0]]["rounded_in_eval"]["indices"])
    params[0].detach().fill_(100)
    optimizer.train()
    assert (params[0] > 95).all()


def test_the_mode_is_saved_and_a_step_in_evaluation_is_refused():
    source = train(AdamWScheduleFree(make_params(dtype=torch.bfloat16), 0.1), 9)
    source.eval()
    resumed = AdamWScheduleFree(clone(params_of(source)))
    resumed.load_state_dict(through_file(source.state_dict()))
    with unchanged(resumed), pytest.raises(RuntimeError, match=r"Call optimizer\.train\(\)"):
        train(resumed, 1)
    for optimizer in (resumed, copy.deepcopy(source)):
        optimizer.train()
        assert_same_run(
            train(optimizer, 3, 9), train(AdamWScheduleFree(make_params(dtype=torch.bfloat16), 0.1), 12)
        )


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_packages_checkpoint_loads_before_the_weights_and_exports(mode):
    start = make_params()
    theirs = train(package(clone(start), lr=0.05, warmup_steps=15), 10)
    getattr(theirs, mode)()
    ours = AdamWScheduleFree(make_params(seed=5), state_bits=32)
    ours.load_state_dict(through_file(theirs.state_dict()))
    for param, saved in zip(params_of(ours), params_of(theirs), strict=True):
        param.detach().copy_(saved)
    ours.train(), theirs.train()
    getattr(train(ours, 10, 10), mode)()
    back = package(clone(params_of(ours)))
    back.load_state_dict(through_file(ours.export_state_dict("torch")))
    back.train()
    assert travel_error(params_of(train(back, 10, 20)), params_of(train(theirs, 20, 10)), start) < 1e-4


def test_a_beta1_of_zero_is_refused():
    with pytest.raises(ValueError, match="cannot be recovered"):
        AdamWScheduleFree(make_params(), betas=(0, 0.999))
