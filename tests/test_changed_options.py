"""An option that changes in mid-run acts as it does in torch. And the edges: tiny gradients, Hogwild."""

import sys

import pytest
import torch
from helpers import (
    assert_identical,
    clone,
    make_params,
    params_of,
    run_python,
    through_file,
    train,
    travel_error,
)

import leanstep
import leanstep.bnb as bnb

# Each has the options at the start, and then for every four steps.
SCHEDULES = {
    "momentum through 0": ("SGD", {"momentum": 0.9, "dampening": 0.5}, "momentum", [0.9, 0, 0.5]),
    "late momentum": ("SGD", {"dampening": 0.5}, "momentum", [0, 0.9, 0.9]),
    "nesterov": ("SGD", {"momentum": 0.9}, "nesterov", [False, True, False]),
    "RMSprop's momentum": ("RMSprop", {"momentum": 0.9}, "momentum", [0.9, 0, 0.5]),
    "centered": ("RMSprop", {"centered": True}, "centered", [True, False, True]),
    "amsgrad": ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6)}, "amsgrad", [True, False, True]),
    "betas": ("AdamW", {}, "betas", [(0.9, 0.999), (0.9, 0.5), (0.0, 0.99)]),
    "maximize": ("Adagrad", {}, "maximize", [False, True, False]),
}


@pytest.mark.parametrize("resume", [None, "packed", "decoded", "exported"])
@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-5), (8, 0.04)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_of_an_option_equals_torchs(name, bits, limit, resume):
    cls, options, key, values = SCHEDULES[name]
    start, form = make_params(), "decoded" if resume == "decoded" else "auto"
    ours = getattr(leanstep, cls)(clone(start), 0.05, **options, state_bits=bits, checkpoint_form=form)
    theirs = getattr(torch.optim, cls)(clone(start), 0.05, **options)
    for turn, value in enumerate(values):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0][key] = value
        if resume:
            saved = ours.export_state_dict("torch") if resume == "exported" else ours.state_dict()
            ours.load_state_dict(through_file(saved))
        for optimizer in (ours, theirs):
            train(optimizer, 4, 4 * turn, scale=4 / 2**turn)
    assert travel_error(params_of(ours), params_of(theirs), start) < limit


@pytest.mark.parametrize("cls", [leanstep.LARS, leanstep.SM3, bnb.optim.SGD8bit])
def test_idle_momentum_is_kept_as_it_is_and_follows_the_width(cls, tmp_path):
    optimizer = train(cls(params := make_params(), lr=0.1, momentum=0.9, state_bits=8), 2)
    (key,) = optimizer.moments(params[0]).keys() & {"velocity", "momentum_buffer"}
    before = optimizer.moments(params[0])[key]
    optimizer.param_groups[0]["momentum"] = 0
    train(optimizer, 2, 2).set_offload("disk", offload_dir=tmp_path)
    optimizer.param_groups[0]["state_bits"] = 32
    assert key not in optimizer.moments(params[0])
    assert_identical(train(optimizer, 1).state[params[0]][key], before)


@pytest.mark.parametrize(
    "reset", [lambda state: state.pop("momentum_buffer"), lambda state: state.update(momentum_buffer=None)]
)
def test_a_buffer_that_was_removed_starts_again_as_torchs(reset):
    start = make_params()
    runs = [cls(clone(start), 0.1, momentum=0.9, dampening=0.5) for cls in (leanstep.SGD, torch.optim.SGD)]
    for optimizer in runs:
        for state in train(optimizer, 3).state.values():
            reset(state)
        train(optimizer, 3, 3)
    assert travel_error(*map(params_of, runs), start) < 0.03


@pytest.mark.parametrize(
    ("cls", "option", "key"),
    [(leanstep.RMSprop, "centered", "grad_avg"), (leanstep.AdamW, "amsgrad", "max_exp_avg_sq")],
)
def test_state_that_an_option_has_just_switched_on_reads_as_zero(cls, option, key):
    optimizer = train(cls(params := make_params()), 2)
    before = optimizer.moments(params[0])
    optimizer.param_groups[0][option] = True
    assert_identical(optimizer.moments(params[0]), {**before, key: torch.zeros(128, 64)})


TINY = {
    "Adam": {},
    "Adam amsgrad": {"amsgrad": True},
    "RMSprop": {},
    "RMSprop centered": {"centered": True},
    "Adagrad": {},
}


@pytest.mark.parametrize("size", [1e-18, 1e-19])
@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-3), (16, 0.5), (8, 0.5)])
@pytest.mark.parametrize("name", TINY)
def test_tiny_gradients_without_eps_step_as_torchs_do(target, name, bits, limit, size):
    if target.emulated and (name, size) != ("Adam", 1e-18):
        pytest.skip("each takes a kernel of its own")
    cls, options = name.split()[0], {"lr": 1.0, "eps": 0.0, **TINY[name]}
    (param,), (twin,) = (make_params([(4096,)], device=target.device) for _ in range(2))
    ours = getattr(leanstep, cls)([param], **options, state_bits=bits, backend=target.backend)
    theirs = getattr(torch.optim, cls)([twin], **options)
    for step in range(12 if target.emulated else 60):
        param.data.zero_(), twin.data.zero_()
        param.grad = twin.grad = (torch.rand_like(param) + 0.5) * torch.randn_like(param).sign() * size
        ours.step(), theirs.step()
        if step >= 10:
            assert (param - twin).norm() < limit * twin.norm() and param.abs().max() < 3 * twin.abs().max()
    assert ours.skipped() == 0


def test_sm3_without_eps_takes_a_whole_first_step_on_tiny_gradients(target):
    (param,) = make_params([(8, 300)], device=target.device)
    start, param.grad = param.detach().clone(), torch.full_like(param, 1e-20)
    leanstep.SM3([param], lr=1, eps=0, backend=target.backend).step()
    torch.testing.assert_close(param, start - 1, rtol=0, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_processes_share_adagrads_state():
    code = """
import torch, leanstep
torch.set_num_threads(1)
weight = torch.nn.Parameter(torch.zeros(128, 64)).share_memory_()
optimizer = leanstep.Adagrad([weight], lr=1)
optimizer.share_memory()

def work():
    weight.grad = torch.ones_like(weight)
    optimizer.step()

for _ in range(3):
    (process := torch.multiprocessing.get_context("fork").Process(target=work)).start()
    process.join()
work()
state = optimizer.state[weight]
print(all(x.is_shared() for x in state.values()), int(state["step"]), round(weight.mean().item(), 3))
"""
    assert run_python("-c", code).stdout.split() == ["True", "4", str(round(-1 - 2**-0.5 - 3**-0.5 - 0.5, 3))]


def test_state_on_disk_cannot_be_shared(tmp_path):
    with pytest.raises(ValueError, match="Remove offload"):
        leanstep.Adagrad(make_params(), offload="disk", offload_dir=tmp_path).share_memory()
