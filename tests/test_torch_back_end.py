"""The torch back end steps small tensors together."""

import itertools

import pytest
import torch
from helpers import assert_same_run, give_grads, make_params, train
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep
from leanstep.state import layout


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, dict(state_bits=4)),
        (torch.bfloat16, dict(state_bits=16)),
        (torch.float16, dict(weight_rounding="compensated")),
        (torch.complex64, dict(max_grad_norm=1.0)),
    ],
    ids=str,
)
def test_joined_tensors_step_as_they_do_one_by_one(dtype, options, monkeypatch):
    def run():
        params = make_params([(512,), (3, 100), (), (16, 256), (0,), (700, 200), (1025,)], dtype)
        groups = [{"params": params[:3], "lr": 0.1}, {"params": params[3:]}]
        optimizer = leanstep.AdamW(groups, backend="torch", min_quantized_numel=0, **options)
        for step in range(4):
            give_grads(params, step)
            params[3].grad[0, 0] = torch.inf
            params[step].grad = None  # the step counts differ
            optimizer.step()
        return optimizer

    monkeypatch.setattr("leanstep.backends.joined.MOST_JOINED", 5000)
    joined = run()
    monkeypatch.setattr("leanstep.backends.joined.span_length", lambda tensor: 0)
    apart = run()
    assert_same_run(joined, apart)
    assert joined.skipped() == apart.skipped() == 3


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


LORA = [(16, n) for n in (1024, 1024, 1024, 256, 1024, 256, 1024, 1024, 1024, 3584, 1024, 3584, 3584, 1024)]


@pytest.mark.parametrize("shapes", [LORA * 32, [(2000, 1000)]], ids=["lora", "large"])
@pytest.mark.parametrize("beta1", [0.9, 0.99])
def test_a_step_takes_few_operations_and_little_memory(shapes, beta1, monkeypatch):
    monkeypatch.setattr(layout, "span_length", lambda tensor: layout.LONGEST_SPAN)  # as on a GPU
    optimizer = train(leanstep.AdamW(make_params(shapes), betas=(beta1, 0.999), backend="torch"), 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    assert 1e6 < max(itertools.accumulate(event.nbytes() for event in events)) <= 64e6
    with Counter() as counter:
        optimizer.step()
    assert counter.count <= 2000
