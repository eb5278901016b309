"""A Triton kernel proves itself before it gets a user's tensors."""

import random

import pytest
import torch
from helpers import assert_same_run, make_params, plant, run_python, train, unchanged

import leanstep
from leanstep.backends import self_check
from leanstep.codecs.core_window import Grid

pytestmark = pytest.mark.emulated


def beyond(tensor, offset):
    """The element at this offset from the start of `tensor`, wherever that is."""
    return tensor.as_strided((), (), tensor.storage_offset() + offset)


FAULTS = {
    "last weight": ("values of weights", lambda x, _: x.params[1].view(-1)[-1].add_(0.1)),
    "NaN weight": ("values of weights", lambda x, _: x.params[0][9, 9].fill_(torch.nan)),
    "scales": ("values of exp_avg ", lambda x, _: x.states[0]["exp_avg_scale"].mul_(2)),
    "rounding": ("values of exp_avg", lambda x, _: x.states[1]["exp_avg_sq"].bitwise_and_(254)),
    "one code": ("values of exp_avg ", lambda x, _: x.states[2]["exp_avg"][:9].bitwise_xor_(-128)),
    "overrun": ("wrote outside", lambda x, _: beyond(x.states[2]["exp_avg"], 45).zero_()),
    "underrun": ("wrote outside", lambda x, _: beyond(x.params[1], -1).zero_()),
    "gradient": ("wrote to a gradient", lambda x, _: x.grads[2].zero_()),
    "count": ("step count", lambda x, _: x.states[1]["step"].add_(1)),
    "skips": ("skipped elements", lambda _, skipped: skipped.zero_()),
}


@pytest.fixture
def spoil(first_use, monkeypatch):
    from leanstep.backends.triton import TritonRunner

    def spoil(fault, run=TritonRunner.run):
        def spoiled(runner, tensors, inputs):
            run(runner, tensors, inputs)
            fault(tensors, inputs.skipped)
            return ()

        monkeypatch.setattr(TritonRunner, "run", spoiled)

    return spoil


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_refused_by_name_with_nothing_changed(name, spoil):
    message, fault = FAULTS[name]
    spoil(fault)
    optimizer = leanstep.AdamW(make_params(), backend="triton")
    for _ in range(2):
        with unchanged(optimizer), pytest.raises(RuntimeError, match=f"failed its self-check.*{message}"):
            train(optimizer, 1)


def test_the_check_takes_a_block_with_a_deep_core_through_the_kernel(spoil):
    grids = []
    spoil(lambda x, _: grids.append(Grid.of(x.states[0]["exp_avg_sq_scale"])))
    train(leanstep.AdamW(make_params([(4100,)]), backend="triton"), 1)
    assert (grids[0].coarse - grids[0].fine)[self_check.OUTLIER // 256] > 1


@pytest.mark.parametrize("build", [lambda p, **x: leanstep.AdamW(p, max_grad_norm=1, **x), leanstep.LAMB])
def test_the_kernels_for_norms_are_checked_too(build, first_use, monkeypatch):
    from leanstep.backends.triton import TritonRunner

    right = TritonRunner.run
    monkeypatch.setattr(TritonRunner, "run", lambda *arguments: [1.001 * x for x in right(*arguments)])
    with pytest.raises(RuntimeError, match="the norms differ"):
        train(build(make_params(), backend="triton"), 1)


def test_auto_warns_once_with_the_versions_and_gives_the_references_result(spoil, monkeypatch):
    spoil(FAULTS["last weight"][1])
    monkeypatch.setattr("leanstep.backends._NATIVE", {"cpu": "triton"})
    with pytest.warns(
        RuntimeWarning, match=r"self-check.* on cpu \(.*leanstep 0.*torch 2.*triton 3"
    ) as caught:
        optimizers = [train(leanstep.AdamW(make_params()), 2) for _ in range(2)]
    assert len(caught) == 1 and optimizers[1].memory()["backend"] == "torch"
    assert_same_run(optimizers[0], train(leanstep.AdamW(make_params(), backend="torch"), 2))


@pytest.mark.parametrize(("value", "checks"), [(None, 2), ("1", 2), ("0", 0), ("Off", 0)])
def test_each_kernel_is_checked_once_unless_that_is_turned_off(value, checks, first_use, monkeypatch):
    checked = []
    monkeypatch.setattr(self_check, "run", lambda *arguments: checked.append(arguments))
    monkeypatch.delenv("LEANSTEP_SELF_CHECK", raising=False)
    if value:
        monkeypatch.setenv("LEANSTEP_SELF_CHECK", value)
    for _ in range(2):
        train(leanstep.AdamW(make_params(), backend="triton"), 2)
    assert len(checked) == checks  # the bias keeps 32 bits


def test_it_leaves_the_generators_alone_and_ignores_torchs_defaults(first_use):
    params = make_params()
    before = torch.get_rng_state(), random.getstate()
    torch.set_default_dtype(torch.float64)
    try:
        for param in params:
            param.grad = torch.ones_like(param)
        with torch.device("meta"), torch.autocast("cpu"):
            leanstep.AdamW(params, backend="triton").step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_running_out_of_memory_is_not_held_against_a_kernel(first_use, monkeypatch):
    def run(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("leanstep.backends._NATIVE", {"cpu": "triton"})
    optimizer = leanstep.AdamW(make_params())
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(self_check, "run", run)
        train(optimizer, 1)
    assert train(optimizer, 1).memory()["backend"] == "triton"


INTERPRETED = """
import torch, leanstep
param = torch.nn.Parameter(torch.ones(5000))
param.grad = torch.ones(5000)
try:
    leanstep.AdamW([param], lr=0.1, weight_decay=0.5, backend="triton").step()
except RuntimeError as error:
    print(error)
print(round(param.mean().item(), 4))
"""


def test_it_holds_in_tritons_interpreter(tmp_path):
    assert run_python("-c", INTERPRETED, TRITON_INTERPRET="1").stdout.split() == ["0.85"]
    plant(tmp_path, "ptx.py", "tl.rsqrt(values) * tl.rsqrt(values)", "tl.rsqrt(values)")
    message, mean = run_python(
        "-c", INTERPRETED, TRITON_INTERPRET="1", PYTHONPATH=str(tmp_path)
    ).stdout.splitlines()
    assert "failed its self-check" in message and mean == "1.0"
