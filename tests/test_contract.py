"""What every optimizer in the catalog promises."""

import copy
import math

import pytest
import torch
from catalog import ENTRIES, IN_TORCH, RULES
from helpers import (
    SMALL_MODEL,
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    params_of,
    through_file,
    train,
    travel_error,
    unchanged,
)

import leanstep


@pytest.mark.parametrize("name", RULES)
def test_32_bit_state_equals_the_reference_in_float64(target, name):
    params = make_params([(2100,), (7, 9), (3,)], device=target.device)
    params[2].detach().zero_()
    start, steps = clone(params), 3 if target.emulated else 30
    ours = ENTRIES[name].build(params, state_bits=32, maximize=True, backend=target.backend)
    theirs = ENTRIES[name].build_reference(clone(params, torch.float64), maximize=True)
    for step in range(steps):  # sums of these would often be exactly zero, where the sign is in doubt
        for optimizer in (ours, theirs):
            train(optimizer, 1, step, scale=math.sqrt(2 + step))
    for a, b, c in zip(params, params_of(theirs), start, strict=True):
        assert travel_error([a], [b], [c]) < ENTRIES[name].tolerance
    assert ours.skipped() == 0 and ours.memory()["backend"] == target.backend


@pytest.mark.parametrize("name", ENTRIES)
def test_kernels_equal_the_torch_back_end(kernel, name):
    params = make_params([(4400,), (300,)], torch.bfloat16, kernel.device)
    options = dict(min_quantized_numel=0, weight_rounding="compensated", max_grad_norm=9)
    theirs = train(ENTRIES[name].build(params, backend="torch", **options), 3)
    ours = ENTRIES[name].build(copies := clone(params), backend=kernel.backend)
    ours.load_state_dict(theirs.state_dict())
    start = [theirs.full_weights(param) for param in params]
    for optimizer in (ours, theirs):
        give_grads(params_of(optimizer), 3)
        params_of(optimizer)[0].grad[2050:2052] = torch.tensor([math.nan, -math.inf])
        optimizer.step()
    assert ours.skipped() == theirs.skipped() == 2
    for a, b, before in zip(copies, params, start, strict=True):
        assert travel_error([ours.full_weights(a)], [theirs.full_weights(b)], [before]) < 0.003
        for key, expected in theirs.moments(b).items():  # the last place may tip a rare one over
            # The back ends add in other orders, which only float32 state shows.
            is_sum = key in ours.state[a] and ours.state[a][key].dtype == torch.float32
            assert (~ours.moments(a)[key].isclose(expected, rtol=1e-5 * is_sum, atol=0)).sum() <= 8
    assert_identical(ours.full_weights(copies[0])[2050:2052], start[0][2050:2052])


@pytest.mark.parametrize("name", ENTRIES)
def test_error_does_not_build_up_and_state_has_its_size(kernel, name):
    if kernel.emulated:
        pytest.skip("too slow")
    entry, ((param,), (twin,)) = ENTRIES[name], (make_params([(32, 256)], device=kernel.device) for _ in "ab")
    ours, theirs = entry.build([param], weight_decay=0), entry.build_reference([twin], weight_decay=0)
    start = param.detach().clone()
    sizes = (torch.randn(32, 1) * 2 + torch.randn(256) * 0.2).exp().to(kernel.device)
    trend, errors = 0.1 * torch.randn_like(start), []
    for step in range(2000):
        param.grad = twin.grad = sizes * (trend + torch.randn_like(start)) / (1 + step / 2000)
        param.data.copy_(start), twin.data.copy_(start)
        ours.step(), theirs.step()
        if step >= 1900:
            errors.append(travel_error([param], [twin], [start]))
    assert sum(errors) / len(errors) < entry.error
    assert entry.size - 0.02 < ours.memory()["total"] / param.numel() <= entry.size


@pytest.mark.parametrize("name", ENTRIES)
def test_it_minimizes(name):
    (param,), (goal,) = make_params([(64, 80)]), make_params([(64, 80)], seed=1)
    optimizer = ENTRIES[name].build([param], weight_decay=0, **({"lr": 0.3} if name == "Adagrad" else {}))
    for _ in range(600):
        param.grad = (param - goal).detach()
        optimizer.step()
    assert (param - goal).norm() < 0.15 * goal.norm()


@pytest.mark.parametrize("form", ["packed", "decoded"])
@pytest.mark.parametrize("name", ENTRIES)
def test_a_resume_is_bit_exact(compiled, name, form):
    options = dict(weight_rounding="compensated", checkpoint_form=form, backend=compiled.backend)
    source = ENTRIES[name].build(make_params(dtype=torch.bfloat16, device=compiled.device), **options)
    wide = (8 * torch.randn(SMALL_MODEL[0]) * torch.rand(128, 1) ** 2).exp().clamp(max=1e6)
    for step in range(5):
        give_grads(params_of(source), step)
        params_of(source)[0].grad *= wide.to(compiled.device)
        source.step()
    resumed = ENTRIES[name].cls(clone(params_of(source)), lr=1, backend=compiled.backend)
    resumed.load_state_dict(through_file(source.state_dict()))
    twin = copy.deepcopy(source)
    for optimizer in (resumed, twin):
        train(optimizer, 3, 5)
    train(source, 3, 5)
    assert_same_run(resumed, source), assert_same_run(twin, source)


@pytest.mark.parametrize("name", ENTRIES)
def test_zero_stays_zero_and_a_schedule_acts(name):
    params = make_params()
    optimizer, start = ENTRIES[name].build(params, weight_decay=0), clone(params)
    for step in range(20):
        give_grads(params, step)
        params[0].grad[:, 5] = params[1].grad[:9] = 0
        optimizer.step()
    assert torch.equal(params[0][:, 5], start[0][:, 5]) and torch.equal(params[1][:9], start[1][:9])
    rebuilt = type(optimizer)(frozen := clone(start), **optimizer.defaults)
    torch.optim.lr_scheduler.LambdaLR(rebuilt, lambda _: 0)
    assert_identical(params_of(train(rebuilt, 2)), start)
    assert rebuilt.state[frozen[0]].keys() == optimizer.state[params[0]].keys()


@pytest.mark.parametrize("name", IN_TORCH)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_torch_checkpoints_load_and_export(name, dtype):
    entry = ENTRIES[name]
    if name == "Adafactor" and dtype.is_complex:
        pytest.skip("torch refuses it, as we do")
    theirs = train(entry.build_reference(make_params(dtype=dtype)), 4)
    ours = entry.cls(clone(params_of(theirs)), state_bits=32)
    ours.load_state_dict(through_file(theirs.state_dict()))
    for key, moment in ours.moments(params_of(ours)[0]).items():
        torch.testing.assert_close(moment, theirs.state[params_of(theirs)[0]][key])
    back = entry.reference(clone(params_of(train(ours, 2, 4))))
    back.load_state_dict(through_file(ours.export_state_dict("torch")))
    torch.testing.assert_close(params_of(train(back, 2, 6)), params_of(train(theirs, 4, 4)))


def test_another_algorithms_checkpoint_is_refused():
    runs = {name: train(ENTRIES[name].build(make_params()), 1) for name in RULES if name != "LAMB"}
    for name, optimizer in runs.items():
        for other in (run for run in runs.values() if type(run) is not type(optimizer)):
            with unchanged(optimizer), pytest.raises(ValueError, match="Nothing was changed"):
                optimizer.load_state_dict(other.state_dict())
                pytest.fail(f"{name} loaded {type(other).__name__}")


@pytest.mark.parametrize("name", [name for name in RULES if "AdamW" not in name])
def test_a_rule_without_a_4_bit_code_says_so(name):
    reason = "Muon has no 4-bit code" if "Muon" in name else "only Adam and AdamW have a 4-bit code"
    with pytest.raises(ValueError, match=reason):
        ENTRIES[name].build(make_params(), state_bits="4")
    with pytest.raises(ValueError, match="4-bit code"):
        ENTRIES[name].build([{"params": make_params(), "state_bits": 4}])


def test_the_catalog_has_every_element_wise_class():
    classes = {name for name in leanstep.__all__ if name[0].isupper()}
    tested_apart = {"Adam", "AnalysisAdam", "FairseqAdam", "Optimizer", "SM3"}
    assert {entry.cls.__name__ for entry in ENTRIES.values()} == classes - tested_apart
