"""The observer follows a model that changes in mid-run."""

import copy

import pytest
import torch
from helpers import assert_identical, give_grads
from torch import nn

import leanstep
from leanstep.analysis import observe, report

OPTIMIZERS = pytest.mark.parametrize("cls", [torch.optim.AdamW, leanstep.AdamW])


def make_model(**sizes):
    return nn.ParameterDict({name: torch.zeros(size) for name, size in sizes.items()})


def steps(optimizer, params, count, first=0):
    """Each parameter's gradients depend only on the step, and not on which others have one."""
    params = list(params)
    for step in range(first, first + count):
        for param in params:
            give_grads([param], step)
        optimizer.step()
        optimizer.zero_grad()


def errors(folder, name):
    """Each code's error in the records in which the tensor moved."""
    saved = torch.load(folder / "drift.pt", weights_only=True)
    column = saved["names"].index(name)
    return saved["error"][saved["weight"][:, column] > 0, :, column]


def alone(folder, size=4096, count=8):
    """The errors of a tensor that is observed by itself, from its first step."""
    model = make_model(alone=size)
    optimizer = torch.optim.AdamW(model.parameters())
    with observe(optimizer, model, folder / "alone", every=4):
        steps(optimizer, model.values(), count)
    return errors(folder / "alone", "alone")


@OPTIMIZERS
@pytest.mark.parametrize("how", ["unfrozen", "first gradient", "new group", "new layer"])
def test_a_latecomer_is_measured_and_the_others_go_on(cls, how, tmp_path):
    model = make_model(a_late=4096, head=4096)
    late = model.pop("a_late") if how == "new layer" else model["a_late"].requires_grad_(how != "unfrozen")
    optimizer = cls([model["head"]] if how.startswith("new") else model.parameters())
    with observe(optimizer, model, tmp_path, every=4):
        steps(optimizer, [model["head"]], 4)
        model["a_late"] = late.requires_grad_()
        if how.startswith("new"):
            optimizer.add_param_group({"params": [late]})
        for step in range(8):
            give_grads([model["head"]], 4 + step)
            steps(optimizer, [late], 1, step)
    assert_identical(errors(tmp_path, "a_late"), alone(tmp_path))
    assert_identical(errors(tmp_path, "head"), alone(tmp_path, count=12))
    assert report(tmp_path, max_error=0).state_bits == {"a_late": 32, "head": 32}


def test_a_layer_that_thaws_only_inside_the_closure_is_followed(tmp_path):
    model = make_model(weight=4096).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())

    def closure():
        model.requires_grad_()
        model["weight"].grad = torch.randn(4096)

    with observe(optimizer, model, tmp_path):
        for _ in range(6):
            optimizer.step(closure)
            model.requires_grad_(False).zero_grad()
    assert 0 < errors(tmp_path, "weight")[0, 0] < 0.05


@pytest.mark.parametrize("how", ["frozen", "taken out"])
def test_a_layer_that_stops_is_judged_by_the_steps_it_took(how, tmp_path):
    model = make_model(early=4096, head=4096)
    optimizer = torch.optim.AdamW([{"params": [param]} for param in model.values()])
    with observe(optimizer, model, tmp_path, every=4):
        steps(optimizer, model.values(), 8)
        model["early"].requires_grad_(False) if how == "frozen" else optimizer.param_groups.pop(0)
        steps(optimizer, [model["head"]], 16, 8)
    error = float(alone(tmp_path)[-1, 0])
    assert report(tmp_path, max_error=0.99 * error).state_bits["early"] == 16
    assert report(tmp_path, max_error=1.01 * error).state_bits["early"] == 8


@OPTIMIZERS
@pytest.mark.parametrize("how", ["replaced", "superseded", "grown", "shrunk"])
def test_a_replaced_or_resized_parameter_starts_afresh(cls, how, tmp_path):
    model = make_model(table=5000)
    optimizer = cls(model.parameters())
    size = 4096 if how == "shrunk" else 6000
    with observe(optimizer, model, tmp_path, every=4):
        steps(optimizer, model.values(), 4)
        if how in ("grown", "shrunk"):
            model["table"].data = torch.zeros(size)
            del optimizer.state[model["table"]]
        else:
            model["table"] = torch.zeros(size)
            if how == "replaced":
                optimizer.param_groups[0]["params"] = [model["table"]]
            else:
                optimizer.add_param_group({"params": [model["table"]]})
        steps(optimizer, model.values(), 8)
    saved = torch.load(tmp_path / "drift.pt")
    assert (saved["names"], saved["sizes"]) == (["table"], [size])
    assert_identical(errors(tmp_path, "table"), alone(tmp_path, size))


@pytest.mark.parametrize("how", ["deleted", "rolled back", "reloaded"])
def test_the_sample_follows_the_optimizers_state(how, tmp_path):
    model = make_model(weight=4096)
    optimizer = torch.optim.AdamW(model.parameters())
    start = copy.deepcopy(optimizer.state_dict())
    with observe(optimizer, model, tmp_path, every=4):
        steps(optimizer, model.values(), 4)
        if how == "deleted":
            optimizer.state.clear()
        else:
            optimizer.load_state_dict(start if how == "rolled back" else optimizer.state_dict())
        steps(optimizer, model.values(), 4, 4 if how == "reloaded" else 0)
    assert_identical(errors(tmp_path, "weight")[1], alone(tmp_path)[1 if how == "reloaded" else 0])


def test_a_change_of_dtype_or_memory_format_keeps_the_measurements(tmp_path):
    model = make_model(weight=(8, 8, 8, 8))
    optimizer = leanstep.AdamW(model.parameters())
    with observe(optimizer, model, tmp_path, every=4):
        steps(optimizer, model.values(), 4)
        model.to(torch.bfloat16, memory_format=torch.channels_last)
        for step in range(4, 8):
            give_grads(model.values(), step)
            model["weight"].grad = model["weight"].grad.to(memory_format=torch.channels_last)
            optimizer.step()
    assert_identical(errors(tmp_path, "weight"), alone(tmp_path, (8, 8, 8, 8)))
    assert "lost to nearest" in str(report(tmp_path))


def test_a_complex_parameter_is_followed_as_pairs_of_reals(tmp_path):
    model = nn.ParameterDict({"weight": torch.zeros(2048, dtype=torch.complex64)})
    optimizer = torch.optim.AdamW(model.parameters())
    pairs = torch.zeros(2048, 2)
    with observe(optimizer, model, tmp_path, every=4):
        for step in range(8):
            give_grads([pairs], step)
            model["weight"].grad = torch.view_as_complex(pairs.grad)
            optimizer.step()
    assert_identical(errors(tmp_path, "weight")[:, :2], alone(tmp_path, (2048, 2))[:, :2])


def test_what_never_stepped_is_not_passed_as_measured(tmp_path):
    model = make_model(busy=4096, frozen=4096, idle=4096)
    model["frozen"].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    with observe(optimizer, model, tmp_path):
        steps(optimizer, [model["busy"]], 4)
    found = report(tmp_path)
    assert "keeps 1 of 2 large tensors" in found.verdict and "1 of the 2 had no gradient" in found.verdict
    assert [line for line in str(found).splitlines() if "idle" in line] == [
        "Not measured, for want of a gradient: idle."
    ]
    assert "frozen" not in found.state_bits


def test_a_long_run_keeps_a_short_visit(tmp_path, monkeypatch):
    monkeypatch.setattr("leanstep.analysis.history._MOST_RECORDS", 4)
    model = make_model(head=4096, visitor=4096)
    optimizer = torch.optim.AdamW(model.parameters())
    with observe(optimizer, model, tmp_path, every=2):
        steps(optimizer, [model["head"]], 2)
        steps(optimizer, model.values(), 4)
        steps(optimizer, [model["head"]], 4)
    assert torch.load(tmp_path / "drift.pt")["step"].tolist() == [2, 6, 10]
    torch.testing.assert_close(errors(tmp_path, "visitor"), alone(tmp_path, count=4))
