"""Under GradScaler, the Triton back end drops an overflowed step on the device, with no wait."""

import math
from functools import partial, partialmethod
from unittest import mock

import pytest
import torch
from helpers import assert_identical, clone, make_params

import leanstep

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.emulated), pytest.param("cuda", marks=pytest.mark.gpu)]
)

ADAMW = partial(leanstep.AdamW, lr=0.1, backend="triton")
OVERFLOWS = 0, 2, 3, 5


def backward(params, step, scaler=None):
    for param in params:
        param.grad = None
    loss = sum((param * (step + 1)).sin().sum() for param in params)
    (scaler.scale(loss) if scaler else loss).backward()
    if step in OVERFLOWS:
        params[0].grad.view(-1)[7] = math.inf


def run(device, build=ADAMW, wrap=lambda x: x, clips=False):
    """Compare with a run that leaves out the overflows. Return how often each step read a tensor."""
    params = make_params([(4100,), (3, 5)], device=device)
    copies = clone(params)
    optimizer = build(params)
    plain = build(copies)
    wrapper = wrap(optimizer)
    scaler = torch.amp.GradScaler(device)
    reads = []
    for step in range(7):
        backward(params, step, scaler)
        backward(copies, step)
        if clips:
            scaler.unscale_(wrapper)
            for own in (params, copies):
                torch.nn.utils.clip_grad_norm_(own, 1)
        item = mock.Mock(side_effect=torch.Tensor.item)
        with mock.patch.object(torch.Tensor, "item", partialmethod(item)):
            scaler.step(wrapper)
        reads.append(item.call_count)
        scaler.update()
        if step not in OVERFLOWS:
            plain.step()
            assert_identical([x.grad for x in params], [x.grad for x in copies])
        assert_identical(params, copies)
    assert_identical(optimizer.state_dict()["state"], plain.state_dict()["state"])
    assert optimizer.skipped() == 0 and scaler.get_scale() == 2.0 ** (16 - len(OVERFLOWS))
    return reads


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_once_there_is_state_the_host_reads_nothing(device, options, clips):
    assert not any(run(device, partial(ADAMW, **options), clips=clips)[2:])


def test_a_scheduler_does_not_bring_the_wait_back(device):
    def schedule(optimizer):
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        return optimizer

    assert not any(run(device, wrap=schedule)[2:])


def test_a_rule_that_keeps_statistics_waits(device):
    assert all(run(device, partial(leanstep.Prodigy, backend="triton")))


def test_a_step_that_needs_a_new_plan_is_dropped_too(device):
    with mock.patch("leanstep.engine.step.Stepper._reusable_plan", return_value=None):
        assert all(run(device))


@pytest.mark.parametrize("witness", ["hook", "subclass", "patch", "wrapper"])
def test_whoever_could_see_a_dropped_step_is_not_called(device, witness):
    calls = []

    class Subclass(leanstep.AdamW):
        def step(self):
            calls.append(self)
            super().step()

    class Wrapper:
        def __init__(self, optimizer):
            self.inner = optimizer

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self):
            calls.append(self)
            self.inner.step()

    def wrap(optimizer):
        if witness == "hook":
            optimizer.register_step_post_hook(lambda *_: calls.append(optimizer))
        if witness == "patch":
            optimizer.step = lambda step=optimizer.step: (calls.append(optimizer), step())
        return Wrapper(optimizer) if witness == "wrapper" else optimizer

    run(device, partial(Subclass, backend="triton") if witness == "subclass" else ADAMW, wrap)
    assert calls.count(calls[0]) == 7 - len(OVERFLOWS)


def test_a_flag_that_a_refused_step_leaves_behind_drops_no_later_step(device):
    params = make_params([(4100,)], device=device)
    optimizer = ADAMW(params)
    scaler = torch.amp.GradScaler(device)
    backward(params, 1)
    optimizer.step()
    assert not optimizer._step_supports_amp_scaling  # as Lightning asks, before it clips
    backward(params, 2, scaler)
    optimizer.param_groups[0]["eps"] = -1
    with pytest.raises(ValueError, match="eps"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["eps"] = 1e-8
    backward(params, 1)
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2


def test_accelerate_notices_a_dropped_step(device):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=device == "cpu")
    params = make_params([(4100,)], device=device)
    scaler = torch.amp.GradScaler(device)
    wrapper = accelerate.optimizer.AcceleratedOptimizer(ADAMW(params), scaler=scaler)
    for step in range(5):
        backward(params, step, scaler)
        wrapper.step()
        assert wrapper.step_was_skipped == (step in OVERFLOWS)
