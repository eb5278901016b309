"""The observer's judgement of 4-bit state and 8-bit gradients, and applying its advice in mid-run."""

import copy

import pytest
import torch
from helpers import (
    assert_same_run,
    clone,
    make_params,
    params_of,
    through_file,
    train,
    travel_error,
    unchanged,
)
from torch import nn

import leanstep
from leanstep.analysis import observe, report
from leanstep.engine.packed_gradient import PackedGradient

SHAPES = [(4096,), (4096,), (4096,), (4096,), (9,)]


def bag():
    return nn.ParameterList(make_params(SHAPES))


@pytest.mark.parametrize(
    ("code", "options"),
    [("leanstep-4", {"state_bits": 4}), ("leanstep-grad8", {"state_bits": 32, "grad_bits": 8})],
)
def test_the_observed_error_is_the_real_optimizers(tmp_path, code, options):
    model = nn.ParameterList(make_params([(9000,)]))
    watched = leanstep.Adam(model.parameters(), lr=1, state_bits=32)
    real = leanstep.Adam(clone(model), lr=1, **options)
    sizes = torch.randn(9000).exp()
    with observe(watched, model, tmp_path, every=199, blocks=100):
        for _ in range(200):
            grad = torch.randn(9000) * sizes
            for optimizer in (watched, real):
                optimizer.zero_grad()
                params_of(optimizer)[0].detach().zero_()
                params_of(optimizer)[0].backward(grad.clone())
                optimizer.step()
    saved = torch.load(tmp_path / "drift.pt")
    error = travel_error(params_of(real), params_of(watched), [torch.zeros(9000)])
    assert float(saved["error"][-1, saved["codes"].index(code), 0]) == pytest.approx(error, rel=0.02)


@pytest.fixture
def folder(tmp_path):
    """Within 10%, the first three tensors need 4, 8 and 16 bits. The fourth has had no gradient."""
    model = bag()
    optimizer = torch.optim.AdamW(model.parameters())
    with observe(optimizer, model, tmp_path, every=1):
        model[0].grad, model[1].grad, model[2].grad = torch.randn(3, 4096)
        optimizer.step()
        optimizer.step()
    assert 4 not in report(tmp_path, max_error=0.9).state_bits.values()  # it is too early to tell
    saved = torch.load(tmp_path / "drift.pt")
    saved["step"] *= 100
    errors = {
        "leanstep-4": [0.05, 0.3, 0.5],
        "leanstep-8": [0.01, 0.09, 0.2],
        "leanstep-16": [0.001, 0.01, 0.02],
        "leanstep-grad8": [0.01, 0.05, 0.05],
    }
    for code, values in errors.items():
        saved["error"][:, saved["codes"].index(code), :3] = torch.tensor(values)
    torch.save(saved, tmp_path / "drift.pt")
    return tmp_path


def widths(optimizer):
    moments = (optimizer.state[param]["exp_avg"] for param in params_of(optimizer))
    return [8 * m.nbytes // param.numel() for m, param in zip(moments, params_of(optimizer), strict=True)]


def test_the_advice_names_the_tensors_that_take_4_bits_and_8_bit_gradients(folder):
    found = report(folder)
    assert list(found.state_bits.values()) == [4, 8, 16, 8, 32]
    assert list(found.grad_bits.values()) == [8, None, 8, None, None]
    assert "1 can take 4" in found.verdict
    assert "2 of 3 measured large tensors can take 8-bit gradients. These cannot: 1." in str(found)
    model = bag()
    for optimizer in (leanstep.AdamW(found.groups(model)), eval(str(found).splitlines()[-1])):
        assert sorted(widths(train(optimizer, 1))) == [4, 8, 8, 16, 32]


def test_a_budget_below_8_bits_narrows_what_suffers_least(folder):
    found = report(folder, max_bytes=26_000)
    assert list(found.state_bits.values()) == [4, 4, 8, 8, 32]
    assert train(leanstep.AdamW(found.groups(bag())), 1).memory()["total"] <= 26_000


def test_an_older_file_advises_neither(folder):
    saved = torch.load(folder / "drift.pt")
    older = {key: x[:, :3] for key, x in saved.items() if getattr(x, "ndim", 0) == 3}
    torch.save(saved | older | {"codes": saved["codes"][:3]}, folder / "drift.pt")
    found = report(folder)
    assert list(found.state_bits.values()) == [8, 8, 16, 8, 32] and "Observe again" in str(found)
    model = bag()
    with pytest.raises(ValueError, match="no measures of 8-bit gradients"):
        found.apply(leanstep.AdamW(model.parameters()), model, grad_bits=8)


def start(cls, **options):
    model = bag()
    groups = [{"params": list(model)[:2], "lr": 0.02, "betas": (0.8, 0.99)}, {"params": list(model)[2:]}]
    optimizer = cls(groups, lr=0.01, weight_decay=0.3, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    advance(optimizer, scheduler, range(10))
    return model, optimizer, scheduler


def advance(optimizer, scheduler, steps):
    for step in steps:
        train(optimizer, 1, step)
        scheduler.step()


@pytest.mark.parametrize(
    ("cls", "exact"),
    [
        (torch.optim.AdamW, torch.optim.AdamW),
        (torch.optim.Adam, torch.optim.Adam),
        (leanstep.AdamW, torch.optim.AdamW),
    ],
)
def test_applying_keeps_the_state_the_hyperparameters_and_the_scheduler(folder, cls, exact):
    model, before, scheduler = start(cls)
    expected_model, expected, expected_scheduler = start(exact)
    origin = clone(expected_model)

    optimizer = report(folder).apply(before, model)

    assert widths(optimizer) == [4, 8, 16, 8, 32]
    advance(optimizer, scheduler, range(10, 14))
    optimizer.load_state_dict(optimizer.state_dict())
    advance(optimizer, scheduler, range(14, 18))
    advance(expected, expected_scheduler, range(10, 18))
    for ours, theirs in zip(optimizer.param_groups, expected.param_groups, strict=True):
        assert all(ours[key] == theirs[key] for key in ("lr", "betas", "weight_decay"))
    for k, limit in enumerate([0.3, 0.1, 0.1, 0.1, 1e-4]):
        assert travel_error([model[k]], [expected_model[k]], [origin[k]]) < limit
    if cls is leanstep.AdamW:
        assert optimizer is before
    else:
        assert not before.state
        with pytest.raises(RuntimeError, match="handed its state over"):
            before.step()


@pytest.mark.parametrize("form", ["packed", "decoded"])
def test_the_widths_are_in_a_checkpoint(folder, form):
    model, optimizer, _ = start(leanstep.AdamW, checkpoint_form=form)
    report(folder).apply(optimizer, model)
    params = clone(model)
    resumed = leanstep.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same_run(train(resumed, 2, 10), train(optimizer, 2, 10))
    assert widths(resumed) == [4, 8, 16, 8, 32]


@pytest.mark.parametrize("cls", [torch.optim.AdamW, leanstep.AdamW])
def test_advice_can_come_before_the_first_step_and_be_changed(folder, cls):
    model = bag()
    optimizer = report(folder).apply(cls(model.parameters()), model)
    assert widths(train(optimizer, 1)) == [4, 8, 16, 8, 32]
    report(folder, max_error=0.015).apply(optimizer, model)
    assert widths(train(optimizer, 1)) == [8, 16, 32, 8, 32]


def test_only_the_tensors_that_can_take_them_get_8_bit_gradients(folder):
    model, optimizer, _ = start(torch.optim.AdamW)
    optimizer = report(folder).apply(optimizer, model, grad_bits=8)
    for own in (optimizer, copy.deepcopy(optimizer)):
        own.zero_grad()
        sum(param.square().sum() for param in params_of(own)).backward()
        assert [isinstance(p.grad, PackedGradient) for p in params_of(own)] == [
            True,
            False,
            True,
            False,
            False,
        ]
        own.step()


def test_what_cannot_take_the_advice_is_refused_unchanged(folder):
    model, optimizer, _ = start(leanstep.AdamW, amsgrad=True)
    with unchanged(optimizer), pytest.raises(ValueError, match="cannot take 4 bits"):
        report(folder).apply(optimizer, model)
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        report(folder).apply(optimizer, bag())
    with pytest.raises(TypeError, match="not SGD"):
        report(folder).apply(torch.optim.SGD(model.parameters()), model)
