"""grad_bits=8 behind the loops that people write, and step_parameter."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from helpers import assert_identical, assert_same_run, params_of, through_file, travel_error, unchanged
from test_packed_gradients import is_packed
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import leanstep
import leanstep.bnb as bnb


class Tied(nn.Module):
    def __init__(self, reentrant=None):
        torch.manual_seed(0)
        super().__init__()
        self.embedding = nn.Embedding(101, 64)
        self.block = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
        self.head = nn.Linear(64, 101, bias=False)
        self.head.weight = self.embedding.weight
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embedding(tokens)
        for _ in range(2):
            x = (
                self.block(x)
                if self.reentrant is None
                else checkpoint(self.block, x, use_reentrant=self.reentrant)
            )
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))


def batch(step, part=0):
    return torch.randint(101, (32,), generator=torch.Generator().manual_seed(10 * step + part))


def fit(model, optimizer, steps=4, first=0, clear=None, scaler=None):
    for step in range(first, first + steps):
        for part in range(3):
            loss = model(batch(step, part))
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.5)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        (clear or optimizer.zero_grad)()
    return optimizer


def sgd(model, **options):
    return leanstep.SGD(model.parameters(), lr=0.1, **options)


@pytest.mark.parametrize("kind", ["plain", "reentrant", "checkpointed", "compiled", "scaled"])
def test_a_loop_with_accumulation_and_clipping_follows_torch(kind):
    model = Tied({"reentrant": True, "checkpointed": False}.get(kind))
    optimizer = sgd(model, grad_bits=8)
    runner = torch.compile(model, backend="aot_eager") if kind == "compiled" else model
    fit(runner, optimizer, scaler=torch.amp.GradScaler("cpu") if kind == "scaled" else None)
    expected = fit(whole := Tied(), torch.optim.SGD(whole.parameters(), 0.1))
    assert 1e-4 < travel_error(params_of(optimizer), params_of(expected), Tied().parameters()) < 0.03
    runner(batch(0)).backward()
    runner(batch(0)[:9]).backward()  # a compiled model is traced again, beside 8-bit gradients
    assert [is_packed(p) for p in model.parameters()] == [p.numel() >= 4096 for p in model.parameters()]


def test_every_way_to_zero_gradients_gives_the_same_run():
    runs = []
    for owner in ("model", "optimizer"):
        for to_none in (True, False):
            model = Tied()
            optimizer = sgd(model, grad_bits=8, foreach=True)
            zero_grad = (model if owner == "model" else optimizer).zero_grad
            runs.append(fit(model, optimizer, clear=lambda: zero_grad(to_none)))  # noqa: B023
            assert_same_run(runs[-1], runs[0])


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_the_scaler_skips_a_step_with_one_bad_micro_batch(value):
    optimizer = sgd(model := Tied(), grad_bits=8)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, value, 1):
        scaler.scale(model(batch(0)) + model.head.weight[5, 5] * factor).backward()
    with unchanged(optimizer):
        scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**15


@pytest.mark.parametrize("cls", [leanstep.AdamW, bnb.optim.AdamW8bit])
def test_a_resume_is_bit_exact(compiled, cls):
    if compiled.device != "cpu":
        pytest.skip("the model is on the CPU")
    model = Tied().bfloat16()
    optimizer = fit(model, cls(model.parameters(), grad_bits=8, backend=compiled.backend))
    twin = Tied().bfloat16()
    _older = cls(twin.parameters(), grad_bits=8)
    resumed = cls(twin.parameters(), grad_bits=8, backend=compiled.backend)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    pickled = pickle.loads(pickle.dumps((model, optimizer)))
    copied = copy.deepcopy((model, optimizer))
    fit(model, optimizer, first=4)
    for pair in ((twin, resumed), pickled, copied):
        assert_same_run(fit(*pair, first=4), optimizer)
    assert "grad_bits" not in optimizer.state_dict()["param_groups"][0]


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_hooks_keep_nothing_alive(in_backward):
    optimizer = sgd(model := Tied(), grad_bits=8)
    if in_backward:
        optimizer.step_in_backward()
    model(batch(0)).backward()
    references = [weakref.ref(x) for x in (model.head.weight, optimizer)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_dropped_optimizer_packs_no_more():
    sgd(model := Tied(), grad_bits=8)
    gc.collect()
    model(batch(0)).backward()
    assert not any(map(is_packed, model.parameters()))


def test_added_and_unfrozen_parameters_join():
    model = Tied()
    first, last = model.block[0].weight.requires_grad_(False), model.block[2].weight
    optimizer = leanstep.AdamW([first], grad_bits="8")
    optimizer.add_param_group({"params": [last]})
    first.requires_grad_(True)
    optimizer.step()
    model(batch(0)).backward()
    assert is_packed(first) and is_packed(last) and not is_packed(model.head.weight)


def test_the_model_can_be_cast_with_its_gradients():
    optimizer = sgd(model := Tied(), grad_bits=8)
    model(batch(0)).backward()
    before = model.head.weight.grad.clone()
    assert_identical(model.share_memory().head.weight.grad.clone(), before)
    for dtype in (torch.float64, torch.bfloat16):
        grad = model.to(dtype).head.weight.grad
        assert grad.dtype == dtype and (grad - before).norm() < 0.02 * before.norm()
    fit(model, optimizer)


def test_a_second_derivative_and_a_sparse_gradient_stay_whole():
    table = nn.Embedding(100, 64, sparse=True)
    _optimizer = leanstep.SGD([table.weight, weight := nn.Parameter(torch.ones(4096))], grad_bits=8)
    table(torch.tensor([3])).sum().backward()
    with pytest.warns(UserWarning, match="create_graph"):
        (weight**3).sum().backward(create_graph=True)
    assert table.weight.grad.is_sparse and weight.grad.requires_grad


@pytest.mark.parametrize("value", [4, 16, True, "eight"])
def test_other_widths_are_refused(value):
    with pytest.raises(ValueError, match="grad_bits must be one of 8"):
        sgd(Tied(), grad_bits=value)


def test_the_observer_reads_packed_gradients(tmp_path):
    optimizer = leanstep.AdamW((model := Tied()).parameters(), grad_bits=8)
    leanstep.analysis.observe(optimizer, model, tmp_path)
    twin = Tied()
    assert_same_run(fit(model, optimizer), fit(twin, leanstep.AdamW(twin.parameters(), grad_bits=8)))


@pytest.mark.parametrize("limit", [None, 0.05])
@pytest.mark.parametrize("grad_bits", [None, 8])
def test_stepping_in_backward_gives_the_ordinary_loops_weights(grad_bits, limit):
    expected = leanstep.AdamW((twin := Tied()).parameters(), grad_bits=grad_bits)
    optimizer = leanstep.AdamW((model := Tied()).parameters(), grad_bits=grad_bits)
    handle = optimizer.step_in_backward(0, max_tensor_norm=limit)
    for step in range(3):
        with handle.accumulate():
            model(batch(step)).backward()
        assert is_packed(model.head.weight) == bool(grad_bits)
        model(batch(step, 1)).backward()
        assert all(p.grad is None for p in model.parameters())
        optimizer.step()
        for part in range(2):
            twin(batch(step, part)).backward()
        for param in twin.parameters() if limit else ():
            clip_grad_norm_(param, limit)
        expected.step()
        expected.zero_grad()
    assert_same_run(optimizer, expected)


def clipped_one_by_one(cls, steps=3, **options):
    optimizer = cls((model := Tied()).parameters(), **options)
    for step in range(steps):
        model(batch(step)).backward()
        for param in model.parameters():
            clip_grad_norm_(param, 0.05)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def test_a_hook_may_clip_its_own_gradient_before_the_step_in_backward():
    optimizer = leanstep.AdamW((model := Tied()).parameters())
    optimizer.step_in_backward(0)
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: [clip_grad_norm_(p, 0.05), None][1])
    for step in range(3):
        model(batch(step)).backward()
        optimizer.step()
    assert_same_run(optimizer, clipped_one_by_one(leanstep.AdamW))


@pytest.mark.parametrize("frees", [False, True])
@pytest.mark.parametrize("grad_bits", [None, 8])
@pytest.mark.parametrize("cls", [leanstep.AdamW, leanstep.LAMB, bnb.optim.AdamW8bit])
def test_step_parameter_from_a_trainers_hook(cls, grad_bits, frees):
    optimizer = cls((model := Tied()).parameters(), grad_bits=grad_bits)
    stale_group = {"lr": 99}

    def hook(param):
        clip_grad_norm_(param, 0.05)
        optimizer.step_parameter(param, stale_group, 0)
        if frees:
            param.grad = None

    for param in list(model.parameters())[1:]:
        param.register_post_accumulate_grad_hook(hook)
    for step in range(3):
        model(batch(step)).backward()
        clip_grad_norm_(model.embedding.weight, 0.05)
        optimizer.step()  # for the one without a hook
        optimizer.zero_grad()
    assert_same_run(optimizer, clipped_one_by_one(cls, grad_bits=grad_bits))


def test_step_parameter_refuses_what_needs_all_gradients():
    optimizer = leanstep.AdamW((model := Tied()).parameters(), max_grad_norm=1)
    model(batch(0)).backward()
    with unchanged(optimizer):
        with pytest.raises(RuntimeError, match=r"step_parameter\(\) cannot follow max_grad_norm"):
            optimizer.step_parameter(model.head.weight)
        with pytest.raises(ValueError, match="not among"):
            optimizer.step_parameter(torch.ones(3))


def test_accelerate_accumulates_and_clips():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = Tied()
    model, optimizer = accelerator.prepare(model, sgd(model, grad_bits=8))
    for step in range(4):
        for part in range(3):
            accelerator.backward(model(batch(step, part)))
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert_identical(list(model.parameters()), params_of(fit(twin := Tied(), sgd(twin, grad_bits=8))))


@pytest.mark.parametrize("form", ["packed", "decoded"])
def test_no_part_of_a_loop_or_a_resume_makes_a_float32_copy(form):
    param = nn.Parameter(torch.zeros(1024, 1024, dtype=torch.bfloat16))
    optimizer = leanstep.AdamW([param], grad_bits=8, checkpoint_form=form)
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            param.backward(torch.ones_like(param))
        clip_grad_norm_(param, 1.0)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert max(event.self_cpu_memory_usage for event in profile.events()) == param.nbytes
