"""The classes of leanstep.bnb against bitsandbytes' recorded runs, with its faults put right."""

import copy
import gc
import inspect
import math
import pickle
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    assert_identical,
    assert_matches_oracle,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    oracle,
    params_of,
    replay,
    run_python,
    start_of,
    through_file,
    train,
    travel_error,
)

import leanstep
import leanstep.bnb as bnb

NAMES = [name for name in bnb.optim.__all__ if "Optim" not in name]
CASES = {
    name: case
    for file in ("bnb_main", "bnb_family")
    for name, case in oracle(file)["cases"].items()
    if case.get("status") != "bug"
}
MANAGER = bnb.optim.GlobalOptimManager.get_instance()


def widths(optimizer):
    states = (optimizer.state[param] for param in params_of(optimizer))
    return [8 * next(x for key, x in state.items() if key != "step").itemsize for state in states]


@pytest.mark.parametrize("name", CASES)
def test_recorded_runs(target, name):
    case = CASES[name]
    optimizer = getattr(bnb.optim, case["class"])(
        start_of(case, target.device), backend=target.backend, **case["kwargs"]
    )
    assert_matches_oracle(*replay(optimizer, case, [0]))
    actual, expected = replay(optimizer, case, range(1, 2 if target.emulated else 12))
    saved = [state["__bnb_optimizer_quant_state__"] for state in case["state_dict"]["state"].values()]
    assert widths(optimizer) == [8 * state["state1"].itemsize for state in saved]
    if 8 in widths(optimizer):
        assert travel_error(actual, expected, case["init"]) < 0.14
    else:
        assert_matches_oracle(actual, expected)


@pytest.mark.parametrize("name", [name for name in NAMES if "Adam" not in name])
def test_the_signatures_of_the_other_families(name):
    cls = getattr(bnb.optim, name)
    ours, files = inspect.signature(cls).parameters, map(oracle, ("bnb_041_static", "bnb_050_static"))
    for signature in (file["signatures"][name] for file in files if name in file["signatures"]):
        assert {key: ours[key].default for key in signature["defaults"]} == signature["defaults"]
        given = {**signature["defaults"], "lr": 0.5, "momentum": 0.9, "min_8bit_size": 8500, "is_paged": True}
        given = {key: 0.25 if key == "max_unorm" else given[key] for key in signature["order"][1:]}
        optimizer = train(cls(make_params(), *given.values()), 1)
        assert optimizer.defaults == cls(make_params(), **given).defaults
        assert widths(optimizer) == ([32, 8, 32] if "8" in name else [32] * 3)
        assert_same_run(train(cls(make_params(), **optimizer.defaults), 1), optimizer)
        assert_same_run(train(pickle.loads(pickle.dumps(optimizer)), 1), train(optimizer, 1))


def test_a_positional_number_that_could_mean_two_things_is_refused():
    with pytest.raises(TypeError, match="percentile_clipping or max_unorm"):
        bnb.optim.LARS8bit(make_params(), 0.1, 0.9, 0, 0, False, None, 4096, 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (bnb.optim.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (bnb.optim.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (bnb.optim.RMSprop, torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (bnb.optim.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 2}),
        (partial(bnb.optim.LAMB, adam_w_mode=False, max_unorm=0), torch.optim.Adam, {"amsgrad": True}),
        (partial(bnb.optim.PytorchLARS, max_unorm=1e9), torch.optim.SGD, {}),
    ],
)
def test_options_that_bitsandbytes_ignores_act_as_in_torch(ours, theirs, options):
    runs = [train(cls(make_params(), 0.01, weight_decay=0.1, **options), 4) for cls in (ours, theirs)]
    torch.testing.assert_close(*map(params_of, runs))
    adapter = ours(clone(params_of(runs[1])), 0.5)
    adapter.load_state_dict(runs[1].state_dict())
    back = theirs(clone(params_of(train(adapter, 1, 4))))
    back.load_state_dict(adapter.export_state_dict("torch"))
    torch.testing.assert_close(params_of(train(back, 1, 5)), params_of(train(runs[1], 2, 4)))


def test_the_limit_on_a_step_acts_at_8_bits_and_spares_zero_weights():
    for cls, options, length in (
        (bnb.optim.LARS8bit, {"momentum": 0.9}, 0.01),
        (bnb.optim.LAMB8bit, {"corrected_norm": True}, 0.01),
        (bnb.optim.LAMB8bit, {}, 0.01 * math.sqrt(0.001) / 0.1),
        (bnb.optim.LAMB8bit, {"bias_correction": False}, 0.01),
    ):
        params = make_params()
        params[2].data.zero_()
        start = clone(params)
        train(cls(params, 1, max_unorm=0.01, **options), 1)
        assert ((params[0] - start[0]).norm() / start[0].norm()).item() == pytest.approx(length, 1e-3)
        assert params[2].norm() > 1


def test_the_bases_take_every_algorithm_and_groups_may_name_the_momentum():
    for cls, name, options in (
        (bnb.optim.Lion, "Lion", {"betas": (0.9, 0.99)}),
        (partial(bnb.optim.SGD, momentum=0.5), "momentum", {"betas": (0.5, 0)}),
        (partial(bnb.optim.LARS, momentum=0.9), "lars", {"max_unorm": 0.02}),
        (partial(bnb.optim.RMSprop, alpha=0.9), "rmsprop", {}),
        (partial(bnb.optim.Adagrad, eps=1e-8), "adagrad", {}),
        (bnb.optim.LAMB, "lamb", {"max_unorm": 1.0}),
        (bnb.optim.LAMB, "adam", {"max_unorm": 1.0}),
        (bnb.optim.AdEMAMix, "ademamix", {"betas": "(0.9, 0.999, 0.9999)", "alpha": 5, "weight_decay": 0.01}),
    ):
        base = bnb.optim.Optimizer2State if "am" in name else bnb.optim.Optimizer1State
        assert_same_run(
            train(base(name, make_params(), 0.1, **options), 2), train(cls(make_params(), 0.1), 2)
        )
    grouped = bnb.optim.SGD([{"params": make_params(), "momentum": 0.5}], 0.1, 0.9)
    assert grouped.param_groups[0]["betas"] == (0.5, 0)
    with pytest.raises(ValueError, match="max_unorm is for"):
        bnb.optim.Optimizer1State("lion", make_params(), max_unorm=1.0)


@pytest.mark.parametrize("name", [name for name in NAMES if "Adam" in name])
def test_both_generations_of_signature(name):
    cls = getattr(bnb.optim, name)
    assert cls is getattr(bnb.optim.adamw if "W" in name else bnb.optim.adam, name)
    assert cls.__name__ not in ("Adam8bit", "AdamW8bit", "PagedAdam8bit", "PagedAdamW8bit")
    ours = inspect.signature(cls).parameters
    old, new = (oracle(file)["signatures"][name] for file in ("bnb_041_static", "bnb_050_static"))
    assert list(ours)[: len(old["order"])] == old["order"]
    for signature in (old, new):
        assert {key: ours[key].default for key in signature["defaults"]} == signature["defaults"]
        values = {**signature["defaults"], "is_paged": True}
        optimizer = train(cls(make_params(), *(values[key] for key in signature["order"][1:])), 1)
        assert optimizer.is_paged and optimizer.defaults["percentile_clipping"] == 100
        assert widths(optimizer) == ([8, 8, 32] if "8" in name else [32] * 3)
    assert cls(make_params()).is_paged == ("Paged" in name)
    assert_same_run(train(cls(make_params(), **optimizer.defaults), 1), optimizer)


def test_lora_plus_works_without_bitsandbytes():
    pytest.importorskip("peft")
    code = """
import sys; sys.modules["bitsandbytes"] = None
import peft.optimizers, torch, leanstep.bnb as bnb
model = torch.nn.Sequential(torch.nn.Linear(512, 512))
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
optimizer = peft.optimizers.create_loraplus_optimizer(model, bnb.optim.AdamW8bit, lr=1, loraplus_lr_ratio=4)
model(torch.ones(512)).sum().backward()
optimizer.step()
print(*{str(state["exp_avg"].dtype) for state in optimizer.state.values()})
"""
    assert run_python("-c", code).stdout.split()[-1] == "torch.int8"


def test_the_classes_are_adamw_with_nearest_rounding():
    options = dict(weight_decay=0.1, amsgrad=True, maximize=True, max_grad_norm=1)
    runs = [cls(make_params(dtype=torch.bfloat16), **options) for cls in (bnb.optim.Adam8bit, leanstep.AdamW)]
    runs[1].param_groups[0]["weight_rounding"] = "nearest"
    assert_same_run(*(train(run, 3) for run in runs))
    base = bnb.optim.Optimizer2State("Adam", make_params(dtype=torch.bfloat16), optim_bits=8, **options)
    assert_same_run(train(base, 3), runs[1])


def test_every_way_to_choose_the_width():
    args = SimpleNamespace(optim_bits=8, min_8bit_size=8500)
    assert bnb.optim.Adam(make_params(), args=args).args is args
    for optimizer, expected in (
        (bnb.optim.Adam(make_params(), optim_bits=8), [8, 8, 32]),
        (bnb.optim.Adam8bit(make_params(), optim_bits=8, min_8bit_size=10), [8, 8, 8]),
        (bnb.optim.Adam32bit(make_params(), args=args), [32, 8, 32]),
        (bnb.optim.Adam8bit(make_params(), state_bits=16), [16, 16, 32]),
        (bnb.optim.Adam([{"params": make_params(), "optim_bits": 8}]), [8, 8, 32]),
    ):
        assert widths(train(optimizer, 1)) == expected


@pytest.mark.parametrize(
    "option",
    [
        {"optim_bits": 8},
        {"optim_bits": 4},
        {"percentile_clipping": 101},
        {"alpha": 5},
        {"args": 3},
    ],
    ids=str,
)
def test_what_cannot_act_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        bnb.optim.Adam32bit(make_params(), **option)


def test_skip_zeros(target):
    (param,) = params = make_params([(300,)], device=target.device)
    optimizer = train(
        bnb.optim.Optimizer2State("adam", params, weight_decay=0.1, skip_zeros=True, backend=target.backend),
        1,
    )
    before = [param.detach().clone(), *optimizer.moments(param).values()]
    param.grad.fill_(1)[::2] = 0
    optimizer.step()
    for old, new in zip(before, [param, *optimizer.moments(param).values()], strict=True):
        assert torch.equal(old[::2], new[::2]) and (old[1::2] != new[1::2]).float().mean() > 0.9


@pytest.mark.parametrize("block_wise", [True, False])
def test_idle_elements_stay_put_and_small_ones_take_no_giant_steps(block_wise):
    param = torch.nn.Parameter(torch.zeros(4099))
    optimizer, sizes = bnb.optim.Adam8bit([param], lr=1, block_wise=block_wise), 10 ** -(6 * torch.rand(4099))
    sizes[:100] = 0
    for _ in range(50):
        param.detach().zero_()
        param.grad = sizes * torch.randn(4099)
        param.grad[200] = math.inf
        optimizer.step()
        assert param.abs().max() < 3 and not param[:100].any()
    assert param[-3:].all() and optimizer.skipped() == 50


def test_one_scale_per_tensor_follows_the_code_book():
    (param,) = params = make_params([(300, 1001)])  # several spans, and a short last block
    optimizer, p = bnb.optim.Adam8bit(params, lr=0.1, block_wise=False), param.detach().clone()
    moments = [0, 0]
    for step in (1, 2, 3):
        param.grad = g = torch.randn_like(param) * torch.linspace(1, 2, 300)[:, None]
        m, v = 0.9 * moments[0] + 0.1 * g, 0.999 * moments[1] + 0.001 * g * g
        p -= 0.1 * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
        for k, x in enumerate((m, v)):
            book = bnb.functional.create_dynamic_map(signed=k == 0)
            codes, state = bnb.functional.quantize(x, book)
            moments[k] = bnb.functional.dequantize(codes.clamp(min=k), state)
        optimizer.step()
    assert (~param.isclose(p, atol=1e-5)).float().mean() < 1e-3
    assert optimizer.state[param]["exp_avg_scale"].item() == pytest.approx(m.abs().max())
    assert optimizer.memory()["backend"] == "torch"
    resumed = bnb.optim.Adam8bit(clone(params))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same_run(train(resumed, 1), train(optimizer, 1))


@pytest.mark.parametrize("max_grad_norm", [None, 60.0])
def test_percentile_clipping_clips_each_tensor_by_its_own_record(target, max_grad_norm):
    params = make_params([(2100,), (40,)], device=target.device)
    copies, records = clone(params), [None, None]
    options = dict(lr=0.01, eps=1.0)  # a large eps makes the update depend on the gradient's size
    ours = bnb.optim.Adam(
        params, percentile_clipping=2, max_grad_norm=max_grad_norm, backend=target.backend, **options
    )
    theirs = torch.optim.Adam(copies, **options)
    for step in range(1, 9 if target.emulated else 131):
        for param, twin in zip(params, copies, strict=True):
            param.grad = torch.randn_like(param) * math.exp(torch.randn(()))
            twin.grad = param.grad.clone()
        torch.nn.utils.clip_grad_norm_(copies, max_grad_norm or math.inf)
        for k, twin in enumerate(copies):
            norm = float(twin.grad.norm())
            records[k] = records[k] or [norm] * 100
            records[k][step % 100] = norm
            twin.grad *= min(1, sorted(records[k])[2] / norm)
        ours.step(), theirs.step()
    torch.testing.assert_close(params, copies)
    torch.testing.assert_close(ours.state[params[1]]["gnorm_vec"].sqrt().cpu(), torch.tensor(records[1]))


def test_percentile_clipping_survives_zero_and_infinite_gradients_and_a_resume():
    optimizer = bnb.optim.Adam8bit(params := make_params(dtype=torch.bfloat16), lr=0.1, percentile_clipping=5)
    start = clone(params)
    for step, scale in enumerate([0, 1, math.inf, 1e30]):
        train(optimizer, 1, step, scale)
        assert torch.equal(params[0], start[0]) == (step == 0)
    assert optimizer.state[params[0]]["gnorm_vec"].isfinite().all()
    resumed = bnb.optim.Adam8bit(clone(params))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same_run(train(resumed, 3), train(optimizer, 3))


def test_overrides_follow_the_tensor_and_beat_the_group():
    params, config = make_params(), {"optim_bits": 32}
    MANAGER.register_parameters(params)
    MANAGER.override_config(params[:2], key_value_dict=config)
    MANAGER.override_config(params[1], "lr", "0")
    config["lr"], start = 0, clone(params)
    optimizer = train(bnb.optim.Adam8bit(params, min_8bit_size=1), 1)
    assert widths(optimizer) == [32, 32, 8]
    assert [torch.equal(a, b) for a, b in zip(params, start, strict=True)] == [False, True, False]
    assert widths(train(bnb.optim.Adam8bit(make_params()), 1)) == [8, 8, 32]

    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_identical(params_of(train(twin, 1))[1], params[1])
    for cls in (bnb.optim.Adam8bit, leanstep.AdamW):  # with no override, the width survives a resume
        resumed = cls(clone(params))
        resumed.load_state_dict(through_file(optimizer.state_dict()))
        assert widths(train(resumed, 1)) == [32, 32, 8]
    reference = weakref.ref(params[0])
    del params, optimizer
    gc.collect()
    assert reference() is None


def test_the_manager_refuses_misuse():
    with pytest.raises(RuntimeError, match="get_instance"):
        bnb.optim.GlobalOptimManager()
    for arguments, message in [
        (("lr", 1, {"eps": 1}), "either"),
        (("bits", 8), "cannot be overridden"),
        (("optim_bits", 3), "optim_bits"),
    ]:
        with pytest.raises(ValueError, match=message):
            MANAGER.override_config(make_params(), *arguments)


@pytest.mark.parametrize("cls", [bnb.nn.StableEmbedding, bnb.nn.Embedding])
def test_embeddings_keep_32_bit_state_when_tied_moved_and_copied(cls):
    model = torch.nn.Sequential(
        cls(100, 64, padding_idx=2, device="cpu"),
        torch.nn.Linear(64, 64, False),
        torch.nn.Linear(64, 100, False),
    )
    model[2].weight = model[0].weight
    assert not model[0].weight[2].any() and 0.15 < model[0].weight.abs().max() <= math.sqrt(6 / 164)
    model = copy.deepcopy(model).bfloat16()
    optimizer = bnb.optim.AdamW8bit([model[0].weight, model[1].weight])
    model(torch.tensor([1, 5])).sum().backward()
    optimizer.step()
    assert widths(optimizer) == [32, 8]


def test_stable_embedding_normalizes():
    weight = torch.randn(10, 8)
    layer = bnb.nn.StableEmbedding.from_pretrained(weight)
    assert (
        list(layer.state_dict()) == ["weight", "norm.weight", "norm.bias"] and not layer.weight.requires_grad
    )
    torch.testing.assert_close(layer(torch.arange(10)), torch.nn.functional.layer_norm(weight, (8,)))
    assert bnb.nn.StableEmbedding(10, 8, dtype=torch.float16)(torch.arange(3)).dtype == torch.float16


def test_channels_last_state_is_saved_in_logical_order():
    (param,) = make_params([(32, 16, 3, 3)])
    param.data = param.data.to(memory_format=torch.channels_last)
    optimizer = bnb.optim.Adam32bit([param])
    give_grads([param], 0), optimizer.step()
    saved = optimizer.export_state_dict("bitsandbytes")["state"][0]["state1"]
    assert param.is_contiguous(memory_format=torch.channels_last) and saved.is_contiguous()
    torch.testing.assert_close(saved, 0.1 * param.grad)
