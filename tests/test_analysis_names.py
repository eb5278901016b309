"""A report fits the observed model under any wrappers, and no other model."""

import pytest
import torch
from helpers import params_of, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import leanstep
from leanstep.analysis import observe, report


def compiled(module):
    return torch.compile(module, backend="eager")


def in_layers(wrap):
    return lambda model: nn.ModuleDict({name: wrap(layer) for name, layer in model.items()})


WRAPPERS = {
    "bare": lambda model: model,
    "compiled": compiled,
    "compiled layers": in_layers(compiled),
    "parallel": nn.DataParallel,  # it names its parameters as DDP does
    "checkpointed": checkpoint_wrapper,
    "all": lambda model: compiled(
        nn.DataParallel(in_layers(lambda x: checkpoint_wrapper(compiled(x)))(model))
    ),
}
WIDTHS = {"1": 32, "11": 8, "111": 16, "21": 8}


def make_model(names=WIDTHS, inputs=64):
    return nn.ModuleDict({name: nn.Linear(inputs, 64, bias=False) for name in names})


def observed(folder, model, widths, old=False, others=()):
    """A report on the model that asks for these widths, from a file of today's form or of the oldest."""
    optimizer = torch.optim.AdamW([*model.parameters(), *others])
    with observe(optimizer, model, folder):
        train(optimizer, 1)
    saved = torch.load(folder / "drift.pt")
    saved["error"][0, :2] = torch.tensor([[bits > limit for bits in widths] for limit in (8, 16)])
    for key in ("model", "aliases", "shapes", "kernels") if old else ():
        del saved[key]
    torch.save(saved, folder / "drift.pt")
    return report(folder)


def widths_of(optimizer, model):
    bits = {param: group["state_bits"] for group in optimizer.param_groups for param in group["params"]}
    return [bits[param] for param in model.parameters()]


def from_recipe(found, model):
    return eval(str(found).splitlines()[-1], {"leanstep": leanstep, "model": model})


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_groups_and_the_recipe_see_through_wrappers(wrapper, old, tmp_path):
    found = observed(tmp_path, WRAPPERS[wrapper](make_model()), WIDTHS.values(), old)
    for wrap in WRAPPERS.values():
        model = wrap(make_model())
        assert widths_of(leanstep.AdamW(found.groups(model)), model) == list(WIDTHS.values())
        assert widths_of(from_recipe(found, model), model) == list(WIDTHS.values())
    assert ("can be far too high" in str(found)) == old


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("widths", [[32, 8, 16], [8, 16, 32]])
def test_layers_named_like_wrappers_are_never_too_narrow(wrapper, widths, tmp_path):
    names = ["d", "e", "module"]
    found = observed(tmp_path, make_model(names), widths)
    model = WRAPPERS[wrapper](make_model(names))
    assert widths_of(leanstep.AdamW(found.groups(model)), model) == widths
    assert all(a >= b for a, b in zip(widths_of(from_recipe(found, model), model), widths, strict=True))


def test_a_layer_called_module_is_told_from_its_parent(tmp_path):
    model = nn.Linear(64, 64, bias=False)
    model.module = nn.Linear(64, 64, bias=False)
    groups = observed(tmp_path, nn.DataParallel(model), [8, 32]).groups(compiled(model))
    assert widths_of(leanstep.AdamW(groups), model) == [8, 32]


def test_a_tied_weight_keeps_its_width_under_its_other_name(tmp_path):
    model = make_model(["1", "2", "11"])
    model["11"].weight = model["2"].weight
    found = observed(tmp_path, model, [32, 8])
    assert widths_of(leanstep.AdamW(found.groups(model)), model) == [32, 8]
    assert widths_of(from_recipe(found, model), model) == [32, 8]


@pytest.mark.parametrize("old", [False, True])
def test_a_parameter_outside_the_model_does_not_spoil_the_advice(old, tmp_path):
    model = make_model(["1"])
    found = observed(tmp_path, model, [16, 32], old, others=[nn.Parameter(torch.zeros(4096))])
    assert widths_of(leanstep.AdamW(found.groups(model)), model) == [16]
    assert widths_of(from_recipe(found, model), model) == [16]


@pytest.mark.parametrize("old", [False, True])
def test_another_model_is_refused(old, tmp_path):
    found = observed(tmp_path, make_model(["1", "2"]), [8, 8], old)
    with pytest.raises(ValueError, match=r"another model: '2\.weight' is not in this model"):
        found.groups(make_model(["1", "3"]))
    with pytest.raises(ValueError, match=r"another model: '1\.weight' had the shape .* has \(64, 65\)"):
        found.groups(make_model(["1", "2"], inputs=65))
    with pytest.raises(TypeError, match="the model itself"):
        found.groups(make_model().parameters())


def test_layers_that_the_observed_model_lacked_are_warned_of(tmp_path):
    found = observed(tmp_path, make_model(["1"]), [16])
    with pytest.warns(UserWarning, match=r"had no '2\.weight'"):
        groups = found.groups(make_model(["1", "2"]))
    assert len(params_of(leanstep.AdamW(groups))) == 2


def test_damaged_names_are_refused(tmp_path):
    observed(tmp_path, make_model(["1"]), [8])
    torch.save({**torch.load(tmp_path / "drift.pt"), "aliases": [["other"]]}, tmp_path / "drift.pt")
    with pytest.raises(ValueError, match="its lists disagree"):
        report(tmp_path)
