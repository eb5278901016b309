"""What is particular to SGD, RMSprop, Adagrad, LAMB and LARS."""

import inspect

import pytest
import torch
from helpers import clone, make_params, params_of, train, travel_error

import leanstep


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad"])
def test_the_signature_is_torchs(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (leanstep, torch.optim))
    assert [(x.name, x.kind, x.default) for x in ours][:-1] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize("options", [{}, {"dampening": 0.5}, {"momentum": 0.9, "nesterov": True}], ids=str)
def test_sgd_variants_equal_torch(target, options):
    params = make_params([(2100,)], device=target.device)
    theirs = train(torch.optim.SGD(clone(params), 0.1, weight_decay=0.1, **options), 3)
    ours = train(leanstep.SGD(params, 0.1, weight_decay=0.1, backend=target.backend, **options), 3)
    torch.testing.assert_close(params, params_of(theirs))
    assert (ours.memory()["total"] == 8) == ("momentum" not in options)


def test_nesterov_needs_momentum():
    for build in (leanstep.SGD, lambda params, **options: leanstep.LARS(params, momentum=0, **options)):
        with pytest.raises(ValueError, match="nesterov=True needs a momentum"):
            build(make_params(), nesterov=True)


def test_one_cycle_drives_the_momentum():
    runs = [cls(make_params([(50,)]), momentum=0.5) for cls in (leanstep.SGD, torch.optim.SGD)]
    for optimizer in runs:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for step in range(8):
            train(optimizer, 1, step), scheduler.step()
    torch.testing.assert_close(*map(params_of, runs))


@pytest.mark.parametrize(("name", "options"), [("Adagrad", {}), ("SGD", {"momentum": 0.9})])
def test_sparse_gradients_equal_torch(name, options):
    tables = []
    for library in (leanstep, torch.optim):
        torch.manual_seed(0)
        tables.append(table := torch.nn.Embedding(20, 8, sparse=True))
        optimizer = getattr(library, name)(table.parameters(), 0.1, **options)
        for _ in range(4):
            optimizer.zero_grad()
            table(torch.randint(20, (9,))).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(tables[0].weight, tables[1].weight)


def test_a_centered_variance_stays_sound_under_a_nearly_constant_gradient():
    param = torch.nn.Parameter(torch.zeros(8192))
    optimizer = leanstep.RMSprop([param], 1.0, centered=True)
    for _ in range(1500):
        param.data.zero_()
        param.grad = 1 + 0.01 * torch.randn(8192)
        optimizer.step()
    assert optimizer.skipped() == 0 and -150 < param.min() <= param.max() < -5  # exact state gives -100
    optimizer.param_groups[0]["centered"] = False
    optimizer.step()
    assert optimizer.moments(param)["square_avg"].mean() == pytest.approx(1, abs=0.02)


def test_groups_that_are_not_adaptive_are_adamw_and_sgd():
    for ours, theirs, options in (
        (leanstep.LAMB, torch.optim.AdamW, {"eps": 1e-6}),
        (leanstep.LARS, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ):
        options |= {"lr": 0.01, "weight_decay": 0.1}
        plain = ours([{"params": make_params(), "adaptive": "false"}], state_bits=32, **options)
        torch.testing.assert_close(
            *(params_of(train(x, 4)) for x in (plain, theirs(make_params(), **options)))
        )


@pytest.mark.parametrize("scale", [1e-12, 1e25])
def test_lars_is_blind_to_the_size_of_the_gradients(target, scale):
    start = make_params([(4100,)], device=target.device)
    runs = [train(leanstep.LARS(clone(start), 9, backend=target.backend), 1, scale=x) for x in (scale, 1)]
    assert travel_error(*map(params_of, runs), start) < 1e-4
