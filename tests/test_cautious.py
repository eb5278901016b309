"""Cautious updates and cautious weight decay."""

import pytest
import torch
from catalog import Paper, average, orthogonal
from helpers import assert_same_run, clone, make_params, params_of, through_file, train, travel_error

import leanstep

CLASSES = [leanstep.AdamW, leanstep.Lion, leanstep.Muon]


def papers(p, g, state, t, lr, weight_decay, cls, cautious, cautious_decay):
    if cls is leanstep.Lion:
        u = (0.9 * state.get("m", 0) + 0.1 * g).sign()
        average(state, "m", g, 0.99)
    elif cls is leanstep.Muon:
        u = orthogonal(0.05 * g + 0.95 * average(state, "m", g, 0.95))
    else:
        v = average(state, "v", g * g, 0.999) / (1 - 0.999**t)
        u = average(state, "m", g, 0.9) / (1 - 0.9**t) / (v.sqrt() + 1e-8)
    if cautious:
        mask = (u * g > 0).double()
        u = u * mask / mask.mean().clamp(min=1e-3)
    return p - lr * (u + weight_decay * p * (u * p >= 0 if cautious_decay else 1))


def run(optimizer, steps):
    for step in range(steps):  # so that no sum is exactly zero
        train(optimizer, 1, step, scale=(2 + step) ** 0.5)
    return params_of(optimizer)


@pytest.mark.parametrize(("cautious", "cautious_decay"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("cls", CLASSES)
def test_it_follows_the_papers(target, cls, cautious, cautious_decay):
    if target.emulated and not (cautious and cautious_decay):
        pytest.skip("too slow")
    steps = 2 if target.emulated else 200 if cls is not leanstep.Muon else 20
    start = make_params([(30, 140)], device=target.device)
    options = dict(lr=0.01, weight_decay=0.1, cautious=cautious, cautious_decay=cautious_decay)
    ours = cls(clone(start), state_bits=32, backend=target.backend, **options)
    theirs = Paper(papers, clone(start, torch.float64), cls=cls, **options)
    # Muon iterates in bfloat16, which tips a few signs of the decay.
    assert travel_error(run(ours, steps), run(theirs, steps), start) < (0.1 if cls is leanstep.Muon else 1e-4)
    assert ours.memory()["backend"] == target.backend


def test_tiny_values_keep_their_signs_and_a_few_agreeing_elements_are_bounded():
    param = torch.nn.Parameter(torch.zeros(4000))
    param.grad = torch.zeros(4000)
    param.grad[0] = 1e-30
    leanstep.Lion([param], 1, cautious=True).step()
    assert param[0].item() == pytest.approx(-1000) and not param[1:].any()


@pytest.mark.parametrize("cls", CLASSES)
def test_the_options_belong_to_a_group_and_leave_no_key_while_off(cls):
    params = make_params()
    mixed = cls([{"params": params[:1], "cautious": "False"}, {"params": params[1:]}], cautious=True)
    plain = train(cls(make_params()), 3)
    careful = train(cls(make_params(), cautious=True), 3)
    train(mixed, 3)
    assert torch.equal(params[0], params_of(plain)[0]) and torch.equal(params[1], params_of(careful)[1])
    assert not torch.equal(params[1], params_of(plain)[1])
    assert not any("cautious" in key for key in (*plain.state_dict()["param_groups"][0], *plain.defaults))

    resumed = cls(clone(params_of(careful)))
    resumed.load_state_dict(through_file(careful.state_dict()))
    assert_same_run(train(resumed, 2, 3), train(careful, 2, 3))


def test_a_group_can_switch_it_on_in_mid_run():
    live, built = (train(leanstep.AdamW(make_params()), 2) for _ in range(2))
    live.param_groups[0]["cautious"] = True
    loaded = leanstep.AdamW(params_of(built), cautious=True)
    loaded.load_state_dict(built.state_dict())
    assert_same_run(train(live, 2, 2), train(loaded, 2, 2))


def test_timms_name_for_it_is_read_and_written():
    saved = train(torch.optim.AdamW(make_params()), 1).state_dict()
    saved["param_groups"][0]["caution"] = True
    ours = leanstep.AdamW(make_params())
    ours.load_state_dict(saved)
    assert ours.param_groups[0]["cautious"] is True
    assert ours.export_state_dict("torch")["param_groups"][0]["caution"] is True
