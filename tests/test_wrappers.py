"""What a wrapper keeps in an optimizer's state is the wrapper's."""

import copy
import warnings

import pytest
import torch
from catalog import ENTRIES
from helpers import assert_identical, clone, make_params, params_of, through_file, train, unchanged

import leanstep
import leanstep.bnb as bnb

BUILDERS = {
    **{name: ENTRIES[name].build for name in ("AdamW", "AdamW 4-bit", "Lion", "SGD", "RMSprop", "LARS")},
    "SGD without momentum": leanstep.SGD,
    "SM3": leanstep.SM3,
    "adapter": bnb.optim.AdamW8bit,
}


def own_keys(optimizer):
    """Also under the names that other algorithms and bitsandbytes use."""
    named = {"exp_avg_slow": torch.ones(2), "variance": torch.ones(3), "state1": 1, "_scale": 2.5, "": 0}
    nested = {"inner": [torch.arange(3), (torch.ones(2).double(), None)], "empty": {}}
    return {"z": torch.ones(5), "turns": 3, "empty": {}, 7: 1, (1, 2): 4, "nested": nested, **named}


def top_keys():
    return {"tuner": {"scale": torch.ones(3), "step": 4}, "calls": 1, "flags": [True], 140_000: {"slow": 1}}


def foreign(optimizer):
    own = [{key: optimizer.state[p][key] for key in own_keys(optimizer)} for p in params_of(optimizer)]
    return own, {key: optimizer.state[key] for key in top_keys()}


@pytest.mark.parametrize("form", ["packed", "decoded"])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", BUILDERS)
def test_foreign_keys_survive_everything(name, steps_before, form):
    def build(params):
        return BUILDERS[name](params, checkpoint_form=form)

    optimizer = train(build(make_params()), steps_before)
    held = [optimizer.state[param] for param in params_of(optimizer)]
    for state in held:
        state.update(own_keys(optimizer))
    optimizer.state.update(top_keys())
    expected = copy.deepcopy(foreign(optimizer))
    resumed = build(clone(params_of(optimizer)))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    for run in (optimizer, resumed, copy.deepcopy(optimizer)):
        train(run, 4 - steps_before, steps_before)
        assert run.memory()["total"] > 0 and "z" not in run.moments(params_of(run)[0])
        assert_identical(foreign(run), expected)
        assert_identical(params_of(run), params_of(train(build(make_params()), 4)))
    assert all(optimizer.state[p] is state for p, state in zip(params_of(optimizer), held, strict=True))
    exported = optimizer.export_state_dict("torch")["state"]
    assert exported["calls"] == 1 and exported[0]["turns"] == 3 and len(exported[0]["variance"]) == 3


def test_a_frozen_parameter_gets_no_moments_for_a_wrappers_key():
    optimizer = leanstep.AdamW(params := make_params())
    optimizer.state[params[0]]["average"] = torch.ones(1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert list(optimizer.state[params[0]]) == ["average"] and optimizer.memory()["total"] == 4


def test_a_wrappers_changing_values_cause_no_new_plan(monkeypatch, either_check):
    optimizer = leanstep.AdamW(params := make_params())
    for step in range(4):
        optimizer.state[params[0]].update(turns=step, slow=torch.ones(3))
        train(optimizer, 1)
        monkeypatch.setattr("leanstep.engine.batches.make_batches", None)
    assert optimizer.state[params[0]]["step"] == 4


def test_a_parameters_state_that_no_group_lists_is_still_refused():
    optimizer = train(leanstep.AdamW(make_params()), 1)
    saved = optimizer.state_dict()
    saved["state"][9] = saved["state"][0]
    with unchanged(optimizer), pytest.raises(ValueError, match="state for 9"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("cls", [leanstep.AdamW, bnb.optim.AdamW8bit])
def test_the_optimizers_decay_does_not_lose_in_silence_to_that_of_parameter_groups(cls):
    model = torch.nn.Linear(4, 4)
    for decay in (0.1, 0):
        with pytest.warns(
            UserWarning, match=f"default weight_decay=0.01, which beats the optimizer's {decay}"
        ):
            cls([{**group} for group in leanstep.parameter_groups(model)], weight_decay=decay)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for groups, decay in (
            (leanstep.parameter_groups(model), 0.01),
            (leanstep.parameter_groups(model, 0.01), 0.1),
        ):
            assert [group["weight_decay"] for group in cls(groups, weight_decay=decay).param_groups] == [
                0.01,
                0,
            ]
