"""Every argument of leanstep.bnb acts, is refused, or is a documented hint."""

import copy
import inspect
import pickle
import warnings
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_identical, assert_same_run, give_grads, make_params, params_of, train, unchanged

import leanstep.bnb as bnb
from leanstep.bnb.optim.adam import AnalysisAdam
from leanstep.bnb.optim.algorithms import ONE_STATE, TWO_STATE
from leanstep.engine.hyperparams import COMMON

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLASSES = {name: getattr(bnb.optim, name) for name in bnb.optim.__all__ if "Optim" not in name}
CLASSES["AnalysisAdam"] = AnalysisAdam
CLASSES |= {name: partial(bnb.optim.Optimizer1State, name) for name in ONE_STATE}
CLASSES |= {name: partial(bnb.optim.Optimizer2State, name) for name in TWO_STATE}
HINTS = {"fused": True, "foreach": False, "capturable": True, "differentiable": False}

NARROW = {"state_bits": 8}
VALUES = {
    # An argument: a value that is not its default, and the other arguments that it needs to show.
    "lr": (0.3, {}),
    "betas": ((0.5, 0.25), {}),
    "eps": (0.5, {}),
    "weight_decay": (0.5, {}),
    "amsgrad": (True, {}),
    "maximize": (True, {}),
    "momentum": (0.25, {}),
    "dampening": (0.5, {}),
    "nesterov": (True, {}),
    "centered": (True, {}),
    "alpha": (0.5, {}),
    "t_alpha": (10, {"alpha": 2}),
    "t_beta3": (10, {"alpha": 2}),
    "lr_decay": (0.5, {}),
    "initial_accumulator_value": (2, {}),
    "bias_correction": (False, {}),
    "corrected_norm": (True, {"max_unorm": 0.001}),
    "adam_w_mode": (False, {"weight_decay": 0.5}),
    "decoupled_weight_decay": (False, {"weight_decay": 0.5}),
    "max_unorm": (0.001, {}),
    "skip_zeros": (True, {"weight_decay": 0.5}),
    "percentile_clipping": (5, {}),
    "args": (SimpleNamespace(percentile_clipping=5), {}),
    "optim_bits": (8, {}),
    "state_bits": (16, {}),
    "min_8bit_size": (10**6, NARROW),
    "min_quantized_numel": (10**6, NARROW),
    "block_wise": (False, NARROW),
    "weight_rounding": ("compensated", {}),
    "max_grad_norm": (0.1, {}),
    "grad_bits": (8, {}),
    "checkpoint_form": ("decoded", NARROW),
    "bnb_analysis": ("linear", {}),
    "is_paged": (True, {}),
    "offload": ("host", {}),
    "resident_bytes": (1 << 20, {"offload": "host"}),
    "offload_dir": (".", {}),
    "differentiable": (True, {}),
}
TESTED_APART = {"params", "options", "common", "backend", "savedir", "fused", "foreach", "capturable"}


def build(name, params=None, **options):
    """This optimizer, with a momentum where it has none by default."""
    cls = CLASSES[name]
    defaults = {"lr": 0.1, "backend": "torch"}
    if ("SGD" in name or "LARS" in name) and "betas" not in options:
        defaults["momentum"] = 0.5
    if name == "ademamix":
        defaults["betas"] = 0.9, 0.99, 0.999
        defaults["alpha"] = 1
    return cls(params or make_params([(8200,)]), **defaults | options)


def outcome(name, **options):
    """What two steps leave behind. State moves only off a GPU, so the choice of place stands for that."""
    size = 8193 if name == "AnalysisAdam" else 4096  # the least that it analyses, and that is quantized
    optimizer = build(name, make_params([(size,)], torch.bfloat16), **options)
    train(optimizer, 1)
    give_grads(params_of(optimizer), 1, scale=4)
    params_of(optimizer)[0].sum().backward()  # only a backward pass packs gradients
    optimizer.step()
    tensors = [*params_of(optimizer), *optimizer.state_dict()["state"][0].values()]
    contents = [(x.dtype, x.detach().double().numpy().tobytes()) for x in tensors]
    return contents, optimizer._placement.offload, optimizer._placement.budget


def arguments_of(name):
    """The signature's arguments. For the plainest class of each family, also those of **options."""
    names = set(inspect.signature(CLASSES[name]).parameters)
    if "bit" not in name and "Paged" not in name:
        optimizer = build(name)
        names |= {*optimizer._spec.parsers, *COMMON, *HINTS}
        for base in (bnb.optim.Optimizer1State, bnb.optim.Optimizer2State):
            if isinstance(optimizer, base):
                names |= inspect.signature(base).parameters.keys() - {"optimizer_name"}
    return sorted(names - TESTED_APART)


def is_settled_by_the_class(name, argument):
    """The value in VALUES is what the class does anyway, or the argument is LAMB's hint."""
    words = {"optim_bits": "8bit", "is_paged": "Paged", "block_wise": "LAMB"}
    return argument in words and words[argument] in name


def complaint_or_outcome(name, **options):
    try:
        return outcome(name, **options)
    except (TypeError, ValueError, UserWarning) as error:
        return str(error)


@pytest.mark.parametrize("name", CLASSES)
def test_every_argument_acts_or_is_named_in_a_complaint(name):
    baseline = cache(partial(outcome, name))
    for argument in arguments_of(name):
        assert argument in VALUES, f"{name}'s {argument} needs a row in VALUES"
        value, context = VALUES[argument]
        if argument == "betas" and "ademamix" in name.lower():
            value = (*value, 0.75)
        if argument.startswith("t_") and "ademamix" not in name.lower():
            context = {}
        result = complaint_or_outcome(name, **context | {argument: value})
        if isinstance(result, str):
            assert argument in result, f"{name}'s {argument}"
        else:
            same = result == baseline(**context)
            assert same == is_settled_by_the_class(name, argument), f"{name}'s {argument}"


@pytest.mark.parametrize("name", CLASSES)
def test_hints_change_nothing_and_add_no_keys(name):
    hinted = train(build(name, **HINTS), 1)
    plain = train(build(name), 1)
    assert_same_run(hinted, plain)
    assert hinted.param_groups[0].keys() == plain.param_groups[0].keys()
    assert hinted.defaults.keys() == plain.defaults.keys() and hinted.memory()["backend"] == "torch"
    for hint in HINTS:
        with pytest.raises(ValueError, match=hint):
            build(name, **{hint: "sometimes"})


def test_the_hints_are_documented():
    page = (Path(__file__).parents[1] / "docs" / "switching.md").read_text(encoding="utf-8")
    table = page.split("| Hint |")[1].split("\n\n")[0]
    assert [hint for hint in (*HINTS, "block_wise", "optim_bits", "is_paged") if hint not in table] == []


@pytest.mark.parametrize(
    ("name", "loser", "winner"),
    [
        ("SGD", {"momentum": 0.9}, {"betas": (0.5, 0)}),
        ("LARS8bit", {"dampening": 0.9}, {"betas": (0.5, 0)}),
        ("RMSprop", {"alpha": 0.9}, {"betas": (0.5, 0)}),
        ("LAMB", {"adam_w_mode": False}, {"decoupled_weight_decay": True, "weight_decay": 0.5}),
        ("Adam", {"optim_bits": 8}, {"state_bits": 16}),
        ("Adam", {"optim_bits": 8}, {"args": SimpleNamespace(optim_bits=32)}),
        ("Adam8bit", {"min_8bit_size": 1}, {"min_quantized_numel": 10**6}),
        ("LAMB", {"max_unorm": 0.001}, {"args": SimpleNamespace(max_unorm=0)}),
        ("Lion", {"is_paged": True}, {"offload": None}),
        ("Adagrad8bit", {"optim_bits": 32}, {}),
    ],
)
def test_an_argument_that_another_replaces_gives_a_warning(name, loser, winner):
    with pytest.warns(UserWarning, match=f"does not use {next(iter(loser))}="):
        both = outcome(name, **loser, **winner)
    assert both == outcome(name, **winner)


def test_defaults_and_arguments_that_agree_give_no_warning():
    assert outcome("AdamW8bit", optim_bits=32) == outcome("AdamW", optim_bits="8", state_bits=8)
    assert outcome("SGD", momentum="0.5", betas=(0.5, 0)) == outcome("SGD")
    assert outcome("PagedLion", is_paged=False) == outcome("Lion", is_paged=True, offload="host")


@pytest.mark.parametrize(
    "name", ["optim_bits", "min_8bit_size", "percentile_clipping", "block_wise", "max_unorm", "skip_zeros"]
)
def test_args_act_when_set_later(name):
    value, context = VALUES[name]
    changed = build("Adam", **context)
    setattr(changed.args, name, value)
    twin = pickle.loads(pickle.dumps(changed))
    expected = train(build("Adam", **context, **{name: value}), 2)
    assert_same_run(train(changed, 2), expected)
    assert_same_run(train(twin, 2), expected)


def test_the_latest_write_to_args_or_a_group_wins():
    args = SimpleNamespace(optim_bits=32)
    optimizer = train(build("Adam", args=args), 1)
    args.optim_bits = 8
    optimizer.add_param_group({"params": make_params([(5000,)]), "optim_bits": 32})
    dtypes = [state["exp_avg"].dtype for state in train(optimizer, 1).state.values()]
    assert dtypes == [torch.int8, torch.float32]
    args.optim_bits = 3
    with pytest.raises(ValueError, match="optim_bits"), unchanged(optimizer, only_on=ValueError):
        optimizer.step()


def test_is_paged_can_be_set():
    optimizer = train(build("Adam8bit"), 1)
    for paged, place in ((True, "host"), (False, None)):
        optimizer.is_paged = paged
        assert optimizer._placement.offload == place and copy.deepcopy(optimizer).is_paged == paged


def test_a_pickle_without_a_record_of_changes_steps():
    optimizer = train(build("PagedAdam8bit"), 1)
    state = copy.deepcopy(optimizer.__getstate__()) | {"is_paged": True}
    del state["_changes"]
    old = object.__new__(type(optimizer))
    old.__setstate__(state)
    assert_same_run(train(old, 1), train(optimizer, 1))


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("SGD", "momentum"),
        ("LARS", "dampening"),
        ("RMSprop", "alpha"),
        ("RMSprop", "momentum"),
        ("LAMB", "adam_w_mode"),
        ("Lion", "optim_bits"),
        ("Adam8bit", "min_8bit_size"),
    ],
)
def test_an_option_acts_under_its_other_name_in_a_live_group_and_an_override(name, option):
    value, context = VALUES[option]
    expected = train(build(name, **context, **{option: value}), 3)
    written = build(name, **context)
    written.param_groups[0][option] = value
    resumed = build(name, params_of(train(written, 2)))
    resumed.load_state_dict(written.state_dict())
    assert_same_run(train(resumed, 1, first=2), expected)
    overridden = build(name, **context)
    overridden.mng.override_config(params_of(overridden), option, value)
    assert_identical(params_of(train(overridden, 3)), params_of(expected))


def test_the_latest_write_to_momentum_or_betas_wins():
    ours = build("SGD")
    theirs = torch.optim.SGD(make_params([(8200,)]), 0.1, 0.5)
    for step, (key, momentum) in enumerate([("momentum", 0.3), ("betas", 0.8), ("momentum", 0.3)] * 2):
        ours.param_groups[0][key] = momentum if key == "momentum" else (momentum, 0)
        theirs.param_groups[0]["momentum"] = momentum
        torch.testing.assert_close(params_of(train(ours, 1, step)), params_of(train(theirs, 1, step)))
    ours.param_groups[0]["momentum"] = -1
    with pytest.raises(ValueError, match="momentum must be"), unchanged(ours, only_on=ValueError):
        ours.step()


@pytest.mark.parametrize(
    ("name", "option", "value", "place"),
    [
        ("Lion", "amsgrad", True, "override"),
        ("SGD", "eps", 0.5, "override"),
        ("Adagrad", "betas", (0.5, 0.5), "override"),
        ("Adam", "is_sparse", True, "override"),
        ("Adam", "momentum", 0.5, "group"),
        ("Adam", "decoupled_weight_decay", False, "group"),
        ("Adam", "is_paged", True, "group"),
        ("Adam", "backend", "numba", "group"),
    ],
)
def test_an_option_that_cannot_act_gives_one_warning(name, option, value, place):
    optimizer = build(name)
    if place == "group":
        optimizer.param_groups[0].update({option: value, "rank": 4})
    else:
        optimizer.mng.override_config(params_of(optimizer), option, value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, 2)
    assert [f"no use for {option} " in str(warning.message) for warning in caught] == [True]
    assert_same_run(optimizer, train(build(name), 2))


EMBEDDING_VALUES = {
    "num_embeddings": 7,
    "embedding_dim": 5,
    "padding_idx": 1,
    "max_norm": 0.01,
    "norm_type": 1.0,
    "scale_grad_by_freq": True,
    "sparse": True,
    "_weight": torch.eye(6, 4),
    "device": "meta",
    "dtype": torch.float64,
    "_freeze": True,
}


@pytest.mark.parametrize("name", bnb.nn.__all__)
@pytest.mark.parametrize("context", [{}, {"_weight": torch.arange(24.0).view(6, 4).sin()}])
def test_every_argument_of_the_embeddings_acts(name, context):
    cls = getattr(bnb.nn, name)

    def result(**options):
        torch.manual_seed(0)
        given = {"num_embeddings": 6, "embedding_dim": 4, "max_norm": 0.5, **context, **options}
        layer = cls(**copy.deepcopy(given))
        rows = layer(torch.tensor([1, 1, 2], device=layer.weight.device))
        if layer.weight.requires_grad:
            rows[:, 0].sum().backward()
        return repr((rows, layer.weight.grad))

    for argument in inspect.signature(cls).parameters:
        if not (context and argument in ("num_embeddings", "embedding_dim")):  # torch refuses a mismatch
            assert result(**{argument: EMBEDDING_VALUES[argument]}) != result(), argument
