"""What the analysis asks of a device. The meta device stands in for an accelerator."""

import contextlib
import copy

import pytest
import torch
from helpers import assert_same_run, make_params, through_file, train
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leanstep import AnalysisAdam
from leanstep.analysis import observe, report


class Operations(TorchDispatchMode):
    """Lists the name and the tensors of each operation."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves([args, kwargs, result]) if isinstance(x, torch.Tensor)]
        self.seen.append((function.overloadpacket.__name__, tensors))
        return result


class NoHostData(TorchFunctionMode):
    """These two copy from the host without the dispatcher's knowing."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor)
        return function(*args, **kwargs or {})


def test_an_observed_step_stays_on_the_device(tmp_path):
    model = nn.ParameterList(
        [
            torch.empty(9000, device="meta"),
            torch.empty(90, 100, device="meta", dtype=torch.bfloat16).T,
            torch.empty(300, device="meta"),
        ]
    )
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.1)
    operations = Operations()
    audit = contextlib.ExitStack()

    def begin(*_):
        if step:  # the first step uploads the sample's indices and the code books
            audit.enter_context(operations)
            audit.enter_context(NoHostData())

    # Hooks run in order, so these enclose the observer's.
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(begin)
    observe(optimizer, model, tmp_path)
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda *_: audit.close())
    with audit:
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 1 / (1 + step)
            optimizer.zero_grad()
            for param in list(model)[: 2 + step % 2]:
                param.grad = torch.empty_like(param)
            optimizer.step()
    assert len(operations.seen) > 100
    for name, tensors in operations.seen:
        assert name not in ("take", "sort", "_local_scalar_dense")
        assert all(tensor.is_meta and tensor.dtype != torch.float64 for tensor in tensors), name


def test_the_sample_moves_with_the_model(tmp_path):
    model = nn.ParameterList(make_params([(4096,)]))
    optimizer = torch.optim.AdamW(model.parameters())
    observe(optimizer, model, tmp_path)
    train(optimizer, 2)
    torch.utils.swap_tensors(model[0], nn.Parameter(model[0].to("meta")))
    for key in ("exp_avg", "exp_avg_sq"):
        optimizer.state[model[0]][key] = optimizer.state[model[0]][key].to("meta")
    with Operations() as operations:
        train(optimizer, 1)
    assert [tensors[0].device.type for name, tensors in operations.seen if name == "bucketize"][-1] == "meta"


def test_an_overflow_under_a_scaler_and_tensor_hyperparameters_are_followed(tmp_path):
    saved = []
    for scaled in (False, True):
        model = nn.ParameterList(make_params([(4096,)], torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3) if scaled else 1e-3, fused=True)
        with observe(optimizer, model, tmp_path):
            train(optimizer, 2)
            if scaled:
                optimizer.found_inf = torch.ones(())
                train(optimizer, 1, 9)
                optimizer.found_inf.zero_()
            train(optimizer, 2, 2)
        saved.append(torch.load(tmp_path / "drift.pt"))
    assert all(torch.equal(saved[0][key], saved[1][key]) for key in ("error", "lost"))
    assert "simulate its CPU kernel" in str(report(tmp_path))


@pytest.mark.parametrize("mode", ["dynamic-blockwise", "dynamic", "linear", "leanstep", "minifloat"])
def test_analysis_adam_needs_no_float64_table(mode):
    optimizer = AnalysisAdam(make_params([(9000,)]), bnb_analysis=mode, backend="torch")
    with Operations() as operations:
        train(optimizer, 2).load_state_dict(optimizer.state_dict())
    assert any(name == "index_add_" for name, _ in operations.seen)
    for name, tensors in operations.seen:  # the step's own coefficients are float64, on the host
        assert name != "take" and not any(x.dtype == torch.float64 and x.numel() >= 256 for x in tensors)


@pytest.mark.parametrize("form", ["checkpoint", "pickle"])
def test_float64_counts_of_older_runs_load_exactly(form, tmp_path):
    expected = train(AnalysisAdam(make_params([(9000,)]), savedir=tmp_path), 1)
    (state,) = expected.state.values()
    state["counts"] += 2**36 + 1
    state["step"].fill_(99)
    old = copy.deepcopy(expected)
    old.savedir = None
    for state in old.state.values():
        state["counts"] = state["counts"].double()
    if form == "checkpoint":
        saved = through_file(torch.optim.Optimizer.state_dict(old))
        old.load_state_dict({**expected.state_dict(), "state": saved["state"]})
    assert_same_run(train(old, 1), train(expected, 1))
    counts = torch.load(tmp_path / "0_9000_counts.pkl")
    assert counts.dtype == torch.float64 and counts.sum() == 2**52 + 2**16 + 18000
