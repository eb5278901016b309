"""Options, and what frameworks expect of an optimizer."""

import copy
import json
import math
import pickle

import pytest
import torch
from helpers import assert_same_run, clone, give_grads, make_params, params_of, through_file, train, unchanged
from torch.optim import lr_scheduler

import leanstep


@pytest.fixture(params=[leanstep.Adam, leanstep.AdamW])
def cls(request):
    return request.param


def test_options_as_people_write_them(cls):
    clean = dict(lr=1e-4, betas=(0.8, 0.9), eps=1e-6, amsgrad=False, state_bits=16, min_quantized_numel=1000)
    clean.update(weight_rounding="nearest", max_grad_norm=None, backend="numba")
    typed = dict(
        lr="1e-4", betas=[0.8, "0.9"], eps=" 1E-6", amsgrad="false", state_bits="16", min_quantized_numel=1e3
    )
    typed.update(weight_rounding="Nearest", max_grad_norm="None", backend="NUMBA")
    expected = train(cls(make_params(), **clean), 2)
    for optimizer in (
        cls(make_params(), **typed),
        cls(make_params(), **{**typed, "betas": "(0.8, 0.9)"}),
        cls([{"params": make_params(), **typed}], backend="numba"),
    ):
        assert_same_run(train(optimizer, 2), expected)
        assert optimizer.param_groups[0]["lr"] == 1e-4


BAD_OPTIONS = [
    ("lr", -1),
    ("lr", "fast"),
    ("lr", math.nan),
    ("lr", None),
    ("lr", torch.ones(2)),
    ("betas", (0.9, 1.0)),
    ("betas", (0.9,)),
    ("betas", 0.9),
    ("eps", -1e-8),
    ("weight_decay", math.inf),
    ("amsgrad", "maybe"),
    ("differentiable", True),
    ("state_bits", 7),
    ("min_quantized_numel", 0.5),
    ("weight_rounding", "up"),
    ("max_grad_norm", 0),
    ("backend", "cuda"),
]


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS, ids=str)
def test_a_bad_option_is_refused_by_name(cls, name, value):
    with pytest.raises(ValueError, match=name):
        cls(make_params(), **{name: value})
    optimizer = cls(make_params())
    with unchanged(optimizer), pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": make_params(), name: value})


def test_an_option_spoiled_later_is_refused_before_any_group_steps():
    optimizer = train(leanstep.AdamW([{"params": make_params()}, {"params": make_params()}]), 1)
    optimizer.param_groups[1]["betas"] = (0.9, 1.5)
    with unchanged(optimizer), pytest.raises(ValueError, match=r"betas\[1\] must be at least 0 and below 1"):
        optimizer.step()


def test_an_unknown_option_gets_a_suggestion(cls):
    with pytest.raises(TypeError, match=r"no option 'optim_bits'. Did you mean 'state_bits'"):
        cls(make_params(), optim_bits=8)


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": 2}, {"backend": "torch"}, {"decoupled_weight_decay": False}]
)
def test_options_of_the_whole_optimizer_cannot_differ_by_group(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        leanstep.AdamW([{"params": make_params()}, {"params": make_params(), **option}])


def test_hints_change_nothing(cls):
    hinted = cls(make_params(), fused=True, foreach=False, capturable=True)
    assert_same_run(train(hinted, 2), train(cls(make_params()), 2))


def test_width_is_chosen_by_group_and_size():
    params = make_params([(4096,), (4095,), (4096,), (4096,), (10,)])
    groups = [
        {"params": params[:2]},
        {"params": params[2], "state_bits": 32},
        {"params": params[3], "state_bits": 16},
    ]
    optimizer = train(leanstep.AdamW([*groups, {"params": params[4], "min_quantized_numel": 0}]), 1)
    assert [optimizer.state[param]["exp_avg"].itemsize for param in params] == [1, 4, 4, 2, 1]


def test_an_optimizer_can_be_rebuilt_from_its_defaults(cls):
    original = cls(make_params(), state_bits=16, backend="torch")
    original.load_state_dict(original.state_dict())
    rebuilt = cls(make_params(), **copy.deepcopy(original).defaults)
    assert_same_run(train(rebuilt, 2), train(original, 2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_carries_on_by_itself(compiled, cls, duplicate):
    original = cls(make_params(device=compiled.device), max_grad_norm=1, backend=compiled.backend)
    train(original, 1, scale=math.inf)
    twin = duplicate(train(original, 2))
    assert_same_run(train(twin, 2, 2), train(original, 2, 2))
    assert twin.memory() == original.memory()
    assert twin.skipped() == original.skipped() > 0


def test_a_closure_runs_once_with_gradients_enabled(cls):
    params, calls = make_params(), []

    def closure():
        calls.append(params[0].square().sum())
        calls[-1].backward()
        return calls[-1]

    optimizer = cls(params)
    with torch.no_grad():
        assert optimizer.step(closure) is calls[0]
    assert len(calls) == 1 and optimizer.state[params[0]]["step"] == 1


def test_all_six_hooks_fire_once(cls):
    optimizer, fired = cls(make_params()), []
    names = [
        f"{event}_{when}" for event in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")
    ]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(
            lambda o, *_, name=name: fired.append((name, len(o.state)))
        )
    optimizer.load_state_dict(state_dict=train(optimizer, 1).state_dict())
    assert fired == list(zip(names, [0, 3, 3, 3, 3, 3], strict=True))


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=7),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_schedulers_act_as_on_torchs_adamw(target, name, kind):
    params = make_params([(100,)], device=target.device)
    copies = clone(params)
    lr = kind(0.05) if kind is float else kind(0.05, device=target.device)
    for optimizer in (leanstep.AdamW(params, lr, backend=target.backend), torch.optim.AdamW(copies, 0.05)):
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(6):
            train(optimizer, 1, step)
            scheduler.step(*[1.0] * (name == "plateau"))
    torch.testing.assert_close(params, copies)


def test_either_kind_of_rate_can_be_assigned():
    params = make_params()
    start = clone(params)
    optimizer = leanstep.AdamW([{"params": params[:1]}, {"params": params[1:], "lr": 0}], lr=5e-5)
    assert json.dumps(train(optimizer, 1).param_groups[0]["lr"]) == "5e-05"
    for rate in (torch.tensor(0.0), 0.0, torch.zeros(1, dtype=torch.float64)):
        optimizer.param_groups[1]["lr"] = rate
        train(optimizer, 1)
    assert torch.equal(params[1], start[1]) and not torch.equal(params[0], start[0])


def test_tensor_betas_are_followed_in_place():
    betas = torch.tensor(0.5), torch.tensor(0.75)
    optimizer = leanstep.AdamW(make_params(), betas=betas)
    betas[0].fill_(0.25)
    assert_same_run(train(optimizer, 2), train(leanstep.AdamW(make_params(), betas=(0.25, 0.75)), 2))
    optimizer.load_state_dict(through_file(optimizer.state_dict()))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_drops_an_overflowed_step(compiled, unscale_first):
    def run(overflows):
        optimizer = leanstep.AdamW(make_params(device=compiled.device), backend=compiled.backend)
        scaler = torch.amp.GradScaler(compiled.device)
        for overflow in overflows:
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params_of(optimizer))).backward()
            if overflow:
                params_of(optimizer)[1].grad[3, 3] = math.inf
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer), scaler.update()
        return optimizer

    assert_same_run(run([False, True, False]), run([False, False]))


def test_accelerate_reports_an_overflowed_step_as_skipped():
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    inner, scaler = leanstep.AdamW(params := make_params()), torch.amp.GradScaler("cpu")
    optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, scaler=scaler)
    for factor in (1.0, math.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(params[0].sum() * factor).backward()
        optimizer.step()
        assert optimizer.step_was_skipped == (factor == math.inf)
    assert inner.state[params[0]]["step"] == 2


def test_a_step_inside_torch_compile_gives_the_same_result():
    optimizer = leanstep.AdamW(params := make_params())
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for index in range(3):
        give_grads(params, index)
        step()
    assert_same_run(optimizer, train(leanstep.AdamW(make_params()), 3))


def test_moments_of_a_stranger_are_refused():
    with pytest.raises(ValueError, match="not among the optimizer's parameters"):
        leanstep.AdamW(make_params()).moments(torch.ones(3))
