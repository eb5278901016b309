"""Rules that reduce over rows, matrices and the whole optimizer, against their references."""

import copy

import pytest
import torch
from example_rules import Adafactor, Muon
from helpers import (
    assert_same_run,
    clone,
    give_grads,
    make_params,
    params_of,
    through_file,
    train,
    travel_error,
)

import leanstep
from leanstep import Prodigy

MATRICES = [(96, 64), (40, 130), (96, 64), (33, 33)]


@pytest.mark.parametrize("options", [{}, dict(lr=0.3, weight_decay=0.1, d=2.0, maximize=True)], ids=str)
def test_adafactor_matches_torchs(options):
    start = make_params([*MATRICES, (70,), (), (3, 4, 5, 6)])
    ours = train(Adafactor(clone(start), **options), 100)
    theirs = train(torch.optim.Adafactor(clone(start), **options), 100)
    assert travel_error(params_of(ours), params_of(theirs), start) < 1e-4
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        expected = {key: x for key, x in theirs.state[other].items() if key != "step"}
        torch.testing.assert_close(ours.moments(mine), expected)


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_matches_torchs(nesterov):
    start = make_params(MATRICES)
    ours = train(Muon(clone(start), 0.02, nesterov=nesterov, state_bits=32), 20)
    theirs = train(torch.optim.Muon(clone(start), 0.02, nesterov=nesterov), 20)
    assert travel_error(params_of(ours), params_of(theirs), start) < 0.02


def descend(optimizer, steps):
    """Noisy gradients towards zero, on which Prodigy's d grows."""
    for step in range(steps):
        give_grads(params_of(optimizer), step)
        for param in params_of(optimizer):
            param.grad += param.detach()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("cls", [Adafactor, Muon, Prodigy])
@pytest.mark.parametrize("form", ["packed", "decoded"])
def test_a_resume_and_a_copy_are_exact(cls, form):
    source = descend(cls(make_params(MATRICES, torch.bfloat16), max_grad_norm=50, checkpoint_form=form), 4)
    resumed = cls(clone(params_of(source)))
    resumed.load_state_dict(through_file(source.state_dict()))
    twin = copy.deepcopy(source)
    descend(source, 3)
    assert_same_run(descend(resumed, 3), source)
    assert_same_run(descend(twin, 3), source)


@pytest.mark.parametrize("cls", [Adafactor, Muon, Prodigy])
def test_one_nan_spoils_no_row_matrix_or_total(cls):
    start = make_params(MATRICES)
    runs = [cls(clone(start), state_bits=32) for _ in range(2)]
    for optimizer, value in zip(runs, (torch.nan, 0.0), strict=True):
        give_grads(params_of(optimizer), 0)
        params_of(optimizer)[0].grad[3, 5] = value
        optimizer.step()
    assert runs[0].skipped() == 1 and params_of(runs[0])[0][3, 5] == start[0][3, 5]
    params_of(runs[1])[0].data[3, 5] = start[0][3, 5]
    torch.testing.assert_close(*map(params_of, runs))


def test_only_a_rule_with_totals_cannot_step_in_backward():
    with pytest.raises(RuntimeError, match="cannot run prodigy, which needs every gradient at once"):
        Prodigy(make_params()).step_in_backward()
    ours, plain = (Adafactor(make_params()) for _ in range(2))
    with ours.step_in_backward(bucket_bytes=1):
        for optimizer in (ours, plain):
            sum(param.sin().sum() for param in params_of(optimizer)).backward()
            optimizer.step()
    assert_same_run(ours, plain)


def test_a_checkpoint_of_another_rule_is_refused_by_the_slots_that_it_names():
    saved = descend(Prodigy(make_params()), 1).state_dict()
    with pytest.raises(ValueError, match="has 'p0', which this optimizer"):
        leanstep.AdamW(make_params()).load_state_dict(saved)
