"""Prodigy, beside prodigyopt."""

import copy

import prodigyopt
import pytest
import torch
from helpers import (
    assert_same_run,
    clone,
    give_grads,
    guarded,
    make_params,
    params_of,
    through_file,
    travel_error,
    unchanged,
)

import leanstep
from leanstep import Prodigy


def descend(optimizer, steps, first=0, noise=1.0):
    """Noisy gradients towards zero, on which d grows."""
    for step in range(first, first + steps):
        give_grads(params_of(optimizer), step, noise)
        for param in params_of(optimizer):
            param.grad += param.detach()
        optimizer.step()
    return optimizer


def d_of(optimizer):
    return float(optimizer.param_groups[-1]["d"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(use_bias_correction=True, safeguard_warmup=True, weight_decay=0.1, growth_rate=1.2),
        dict(slice_p=11, beta3=0.99, d_coef=0.5, lr=0.5, decouple=False, weight_decay=0.1),
        dict(betas=(0.0, 0.99), d0=1e-4),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_matches_the_package(options, dtype):
    start = [0.02 * param for param in make_params(dtype=dtype)]
    groups = [[{"params": params[:1]}, {"params": params[1:]}] for params in (clone(start), clone(start))]
    ours = descend(Prodigy(groups[0], state_bits=32, **options), 200, noise=0.02)
    theirs = descend(prodigyopt.Prodigy(groups[1], **options), 200, noise=0.02)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-9
    assert travel_error(params_of(ours), params_of(theirs), start) < tolerance
    assert d_of(ours) == pytest.approx(d_of(theirs), rel=tolerance) and d_of(ours) > 2 * ours.defaults["d0"]


@pytest.mark.parametrize(("bits", "dtype"), [(32, torch.float32), (8, torch.bfloat16)])
@pytest.mark.parametrize("slice_p", [11, 700])
def test_the_kernels_keep_every_eleventh_element(kernel, bits, dtype, slice_p):
    if kernel.emulated and slice_p > 11:
        pytest.skip("too slow")
    start = make_params([(4400,), (9, 5), (1,)], dtype, kernel.device)
    options = dict(d0=0.03, state_bits=bits, slice_p=slice_p)
    ours = descend(Prodigy(clone(start), backend=kernel.backend, **options), 1)
    guards = []
    for state in ours.state.values():
        state.update({key: guarded(state[key], 8, guards) for key in ("s", "p0")})
    descend(ours, 3, 1)
    theirs = descend(Prodigy(clone(start), backend="torch", **options), 4)
    assert ours.memory()["backend"] == kernel.backend and ours.skipped() == 0
    assert all((guard == 77).all() for guard in guards)
    assert travel_error(params_of(ours), params_of(theirs), start) < (1e-4 if bits == 32 else 0.02)
    for mine, other, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert torch.equal(ours.state[mine]["p0"], first.flatten()[::slice_p])
        assert travel_error([ours.state[mine]["s"]], [theirs.state[other]["s"]], [torch.zeros(1)]) < 0.01


@pytest.mark.parametrize(
    ("dtype", "slice_p", "size"),
    [(torch.float32, 1, 8.04), (torch.float32, 11, 2.58), (torch.bfloat16, 1, 6.04)],
)
def test_its_size(dtype, slice_p, size):
    optimizer = descend(Prodigy(make_params([(512, 512)], dtype), slice_p=slice_p), 1)
    assert size - 0.01 < optimizer.memory()["total"] / 512**2 <= size


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_d_leaves_d0_with_bfloat16_weights(rounding):
    start = [(0.02 + 0.002 * param).bfloat16() for param in make_params([(256, 256)])]
    exact = descend(prodigyopt.Prodigy(clone(start, torch.float32)), 300, noise=0.02)
    ours = descend(Prodigy(clone(start), weight_rounding=rounding), 300, noise=0.02)
    assert d_of(descend(prodigyopt.Prodigy(clone(start)), 300, noise=0.02)) == 1e-6
    assert d_of(exact) > 1e-4 and d_of(ours) == pytest.approx(d_of(exact), rel=0.25)


@pytest.mark.parametrize("slice_p", [1, 11])
def test_the_packages_checkpoint_loads_and_exports(slice_p):
    start = make_params()
    start[1].detach().zero_()  # the package keeps one zero for its p0
    theirs = descend(prodigyopt.Prodigy(clone(start), slice_p=slice_p, use_bias_correction=True, d0=1e-4), 20)
    ours = Prodigy(clone(params_of(theirs)), state_bits=32)
    ours.load_state_dict(through_file(theirs.state_dict()))
    back = prodigyopt.Prodigy(clone(params_of(descend(ours, 10, 20))))
    back.load_state_dict(through_file(ours.export_state_dict("torch")))
    assert travel_error(params_of(descend(back, 10, 30)), params_of(descend(theirs, 20, 20)), start) < 1e-4
    with pytest.raises(ValueError, match="has 'p0'"):
        leanstep.AdamW(start).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("form", ["packed", "decoded"])
def test_a_sliced_run_resumes_exactly_and_its_moments_can_be_set(form):
    source = descend(Prodigy(make_params([(300, 500), (5,)]), slice_p=11, checkpoint_form=form), 5)
    resumed = Prodigy(clone(params_of(source)))
    resumed.load_state_dict(through_file(source.state_dict()))
    twin = copy.deepcopy(source)
    twin.set_moments(params_of(twin)[0], **twin.moments(params_of(twin)[0]))
    descend(source, 3, 5)
    assert_same_run(descend(resumed, 3, 5), source)
    assert_same_run(descend(twin, 3, 5), source)


@pytest.mark.parametrize("d", [None, float("nan"), -1.0, torch.ones(2)])
def test_a_checkpoint_without_a_sound_d_is_refused(d):
    optimizer = descend(Prodigy(make_params()), 2)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["d"] = d
    with unchanged(optimizer), pytest.raises(ValueError, match="d must be"):
        optimizer.load_state_dict(saved)


def test_a_logged_d_keeps_its_value():
    optimizer = Prodigy(make_params())
    history = [descend(optimizer, 1, step).param_groups[0]["d"] for step in range(20)]
    assert history[0] == 1e-6 and history[-1] > 1e-5 and f"{history[0] * 2:.0e}" == "2e-06"


def test_without_gradients_or_a_learning_rate_nothing_moves():
    params = make_params()
    start = clone(params)
    optimizer = Prodigy([{"params": params[:1]}, {"params": params[1:], "lr": 0}], weight_decay=0.1, d0=0.01)
    give_grads(params, 0, scale=0)
    optimizer.step()
    assert optimizer.param_groups[0]["k"] == 0 and torch.equal(params[0], start[0])
    alone = descend(Prodigy(clone(start[:1]), weight_decay=0.1, d0=0.01, state_bits=32), 9)
    assert d_of(descend(optimizer, 9)) == pytest.approx(d_of(alone), rel=0.05)
    assert torch.equal(params[1], start[1]) and not optimizer.moments(params[1])["exp_avg_sq"].any()


@pytest.mark.parametrize(
    "options", [dict(d0=0), dict(slice_p=0), dict(slice_p=1.5), dict(growth_rate="nan")], ids=str
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Prodigy(make_params(), **options)
