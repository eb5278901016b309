"""step_in_backward()."""

import contextlib
import copy
import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
from catalog import BY_TENSOR, ENTRIES
from helpers import assert_same_run, params_of, unchanged
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
import leanstep.bnb as bnb

BUILDERS = {
    **{name: ENTRIES[name].build for name in BY_TENSOR},
    "SM3": leanstep.SM3,
    "AnalysisAdam": leanstep.AnalysisAdam,
    "percentile": lambda params, **options: bnb.optim.Adam8bit(params, percentile_clipping=5, **options),
}


def pair(build=leanstep.AdamW, device="cpu", **options):
    """Two equal networks with a tied weight, and their optimizers."""
    model = nn.Sequential(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96))
    model[4].weight = model[0].weight
    models = [model.to(device), copy.deepcopy(model)]
    return [(x, build(x.parameters(), **options)) for x in models]


def backward(model, seed):
    batch = torch.randn(8, 96, generator=torch.Generator().manual_seed(seed))
    model(batch.to(model[0].weight.device)).square().mean().backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", BUILDERS)
def test_weights_equal_the_ordinary_loops_under_a_schedule(name, device):
    runs = pair(BUILDERS[name], device)
    with runs[0][1].step_in_backward(bucket_bytes=20_000):
        for model, optimizer in runs:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            for step in range(5):
                backward(model, step)
                assert all((param.grad is None) == (model is runs[0][0]) for param in model.parameters())
                optimizer.step(), optimizer.zero_grad(), scheduler.step()
    assert_same_run(runs[0][1], runs[1][1])


def test_gradient_memory_peaks_at_a_bucket_and_launches_are_few(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(40)))
    optimizer, held, launches = leanstep.AdamW(model.parameters()), [], []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.grad.nbytes for p in model.parameters() if p.grad is not None))
        )
    monkeypatch.setattr("leanstep.engine.batches.Batch.step", lambda *_: launches.append(1))
    with optimizer.step_in_backward(bucket_bytes=6 * 16384):
        model(torch.ones(64)).sum().backward()
    assert (max(held), len(launches)) == (6 * 16384, 7)


def test_groups_are_read_once_in_a_pass_and_again_after_one_that_failed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(30)))
    optimizer, reads = leanstep.SGD([{"params": [p]} for p in model.parameters()], lr=0.1), []
    original = optimizer._groups
    with optimizer.step_in_backward(0):
        monkeypatch.setattr(optimizer, "_groups", lambda: reads.append(1) or original())
        hidden = model[:15](torch.ones(4))
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[15:](hidden).sum().backward()
        for group in optimizer.param_groups:
            group["lr"] = 0
        before = copy.deepcopy(model.state_dict())
        model[:15](torch.ones(4)).sum().backward()
    assert len(reads) == 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_accumulation_closures_late_parameters_and_removal():
    (model, ours), (twin, theirs) = pair()
    for x in (model, twin):
        x[2].bias.requires_grad = False
    handle = ours.step_in_backward()
    for _ in range(3):
        with handle.accumulate():
            for seed in range(3):
                backward(model, seed), backward(twin, seed)
        ours.step(partial(backward, model, 9)), theirs.step(partial(backward, twin, 9))
        theirs.zero_grad()
        for x in (model, twin):
            x[2].bias.requires_grad = True
    handle.remove(), handle.remove()
    for x, optimizer in ((model, ours), (twin, theirs)):
        backward(x, 5)
        nn.utils.clip_grad_norm_(x.parameters(), 0.01)
        optimizer.step()
    assert_same_run(ours, theirs)
    reference = weakref.ref(params_of(ours)[0])
    del model, ours, handle
    gc.collect()
    assert reference() is None


def test_a_loop_without_step_and_activation_checkpoints():
    (model, ours), (twin, theirs) = pair()
    with ours.step_in_backward(0):
        for _ in range(3):
            for x in (model, twin):
                checkpoint(x, torch.ones(96), use_reentrant=False).sum().backward()
            theirs.step(), theirs.zero_grad()
    assert_same_run(ours, theirs)


def test_what_would_differ_from_the_ordinary_loop_is_refused(tmp_path):
    (model, optimizer), (_, clipped) = pair()
    clipped.param_groups[0]["max_grad_norm"] = 1
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        clipped.step_in_backward()
    with optimizer.step_in_backward():
        with pytest.raises(RuntimeError, match="already on"):
            leanstep.SGD(model.parameters()).step_in_backward()
        backward(model, 0), backward(model, 1)
        with pytest.raises(RuntimeError, match=r"handle.accumulate\(\)"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="clip_grad_norm_"):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model(torch.ones(96)).sum()).backward()
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.step(optimizer)
        with (
            leanstep.analysis.observe(optimizer, model, tmp_path),
            pytest.raises(RuntimeError, match="observe"),
        ):
            optimizer.step()
        optimizer.param_groups[0]["max_grad_norm"] = 1
        with unchanged(optimizer), pytest.raises(RuntimeError, match="max_grad_norm"):
            backward(model, 0)


class FakeStream:
    """Stands in for CUDA's streams, and logs what runs on them."""

    current = None

    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def enter(self, *_):
        FakeStream.current = self

    @contextlib.contextmanager
    def entered(self):
        before, FakeStream.current = FakeStream.current, self
        yield
        FakeStream.current = before


def test_a_bucket_steps_on_the_stream_of_its_gradients_and_other_streams_wait(monkeypatch):
    log, model = [], nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    main, a, b = (FakeStream(name, log) for name in ("main", "a", "b"))
    monkeypatch.setattr("leanstep.engine.backward._current_stream", lambda _: FakeStream.current)
    monkeypatch.setattr(torch.cuda, "stream", FakeStream.entered)
    monkeypatch.setattr(
        "leanstep.engine.batches.Batch.step",
        lambda batch, *_: log.append(f"{FakeStream.current.name} steps {len(batch.positions)}"),
    )
    for param, stream in zip(model.parameters(), (a, b, b, b), strict=True):
        param.register_post_accumulate_grad_hook(stream.enter)
    with leanstep.SGD(model.parameters()).step_in_backward():
        model[0].weight.register_post_accumulate_grad_hook(main.enter)  # where autograd's callbacks run
        model(torch.ones(4)).sum().backward()
    assert log == ["b steps 3", "a waits for b", "a steps 1", "main waits for a"]


@pytest.mark.gpu
def test_a_forward_pass_on_two_streams_gives_the_ordinary_loops_weights():
    runs, side = pair(device="cuda"), torch.cuda.Stream()
    with runs[0][1].step_in_backward():
        for (model, optimizer), _ in itertools.product(runs, range(5)):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                hidden = model[2](torch.ones(4096, 96, device="cuda"))
            torch.cuda.current_stream().wait_stream(side)
            hidden.record_stream(torch.cuda.current_stream())
            model[4](hidden).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same_run(runs[0][1], runs[1][1])
