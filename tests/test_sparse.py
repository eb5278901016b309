"""Sparse gradients in SparseAdam, SGD and Adagrad, beside torch.optim."""

import random

import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    guarded,
    make_params,
    params_of,
    thread_count,
    through_file,
    travel_error,
    unchanged,
)

import leanstep
from leanstep import SparseAdam
from leanstep.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

OPTIONS = {
    "SparseAdam": dict(lr=0.1, eps=1e-3),
    "SGD": dict(lr=0.1),
    "Adagrad": dict(lr=0.1, lr_decay=0.01, initial_accumulator_value=0.5),
}


def sparse(param, indices, values):
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True).to(param)


def give_entries(params, step, count=9, axes=1):
    """Unsorted entries with repeats, among the first half of the rows."""
    generator = torch.Generator().manual_seed(step)
    for param in params:
        limits = (len(param) + 1) // 2, *param.shape[1:axes]
        indices = torch.stack([torch.randint(limit, (count,), generator=generator) for limit in limits])
        values = (torch.randn(count, *param.shape[len(limits) :], generator=generator) * 8).round() / 8
        param.grad = sparse(param, indices, values)


def train(optimizer, steps, first=0, **entries):
    for step in range(first, first + steps):
        give_entries(params_of(optimizer), step, **entries)
        optimizer.step()
    return optimizer


def build(name, params, library=leanstep, **options):
    own = dict(min_quantized_numel=0) if library is leanstep else {}
    return getattr(library, name)(params, **{**OPTIONS[name], **own, **options})


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("axes", [1, 2])
def test_200_steps_match_torch(name, axes, compiled):
    start = make_params([(40, 48), (12, 3, 100), (50,)], device=compiled.device)
    ours = build(name, clone(start), state_bits=32, backend=compiled.backend, maximize=True)
    theirs = build(name, clone(start), torch.optim, maximize=True)
    runs = [params_of(train(optimizer, 200, axes=axes)) for optimizer in (ours, theirs)]
    assert travel_error(*runs, start) < 1e-5
    assert ours.skipped() == 0 and ours.memory()["backend"] == compiled.backend


@pytest.mark.parametrize(("name", "bound"), [("SparseAdam", 0.06), ("Adagrad", 0.06)])
def test_8_bits_stay_near_torch_for_thousands_of_steps(name, bound):
    start = make_params([(200, 48)])
    runs = [train(build(name, clone(start), library), 3000, count=30) for library in (leanstep, torch.optim)]
    assert runs[0].memory()["total"] < 2.2 * start[0].numel()
    assert travel_error(*map(params_of, runs), start) < bound


@pytest.mark.parametrize("period", [1, 55, 209])
def test_a_row_that_comes_at_a_fixed_period_does_not_drift(period):
    """Random rounding of 300 steps of a hundredth of a gap errs by √3 gaps."""
    param = torch.nn.Parameter(torch.full((2, 2048), 1.5, dtype=torch.bfloat16))
    optimizer = leanstep.SGD([param], 0.01 * 2**-7)
    param.grad = sparse(param, [[1]], torch.ones(1, 2048))
    for _ in range(300):
        optimizer.step()
        optimizer.state[param]["step"] += period - 1
    gaps = (1.5 - param[1].float()) * 2**7
    assert gaps.mean().item() == pytest.approx(3, abs=0.15) and gaps.std() < 1.15 * 3**0.5


@pytest.mark.parametrize(
    ("name", "dtype", "rounding"),
    [
        ("SparseAdam", torch.float32, "stochastic"),
        ("SparseAdam", torch.bfloat16, "compensated"),
        ("Adagrad", torch.float32, "stochastic"),
        ("SGD", torch.bfloat16, "stochastic"),
    ],
)
def test_the_kernels_give_the_references_result_and_stay_inside(name, dtype, rounding, kernel):
    start = make_params([(7, 45), (3, 2100), (6, 256)], dtype, kernel.device)
    guards = []
    runs = []
    for backend in (kernel.backend, "torch"):
        params = [torch.nn.Parameter(guarded(param.detach(), 8, guards)) for param in start]
        runs.append(optimizer := build(name, params, weight_rounding=rounding, backend=backend))
        train(optimizer, 1, count=0)
        for state in optimizer.state.values():
            state.update({key: guarded(x, 16, guards) for key, x in state.items()})
        for step in (1, 2):
            give_entries(params, step, count=3, axes=step)
            params[0].grad._values().view(-1)[0] = torch.nan
            for param in params:  # the last row, and the end of the tensor
                param.grad = last_rows(param)
            optimizer.step()
    assert runs[0].memory()["backend"] == kernel.backend
    assert [run.skipped() for run in runs] == [2, 2] and all((guard == 77).all() for guard in guards)
    assert travel_error(*map(params_of, runs), start) < 2e-3
    for ours, theirs in zip(*map(params_of, runs), strict=True):
        assert runs[0].state[ours]["step"] == 3
        for key, values in runs[1].moments(theirs).items():
            assert (runs[0].moments(ours)[key] - values).norm() <= 2e-3 * values.norm()


def last_rows(param):
    indices = param.grad._indices().clone()
    indices[0] = len(param) - 1 - indices[0]
    return sparse(param, indices, param.grad._values())


@pytest.mark.parametrize("seed", range(12))
def test_absent_rows_keep_their_weights_and_state_exactly(seed, compiled):
    chooser = random.Random(seed)
    shape = chooser.randint(4, 30), *chooser.choice([(), (3,), (5,), (64,), (7, 9), (256,), (300,), (513,)])
    (param,) = make_params([shape], chooser.choice([torch.float32, torch.bfloat16]), compiled.device)
    if seed % 4 == 0 and param.dim() > 1:
        param = torch.nn.Parameter(param.detach().transpose(0, 1).contiguous().transpose(0, 1))
    optimizer = build("SparseAdam", [param], backend=compiled.backend)
    for step in range(6):
        rows = chooser.sample(range(len(param)), 3) if step else list(range(len(param)))
        param.grad = sparse(param, [rows], torch.randn(len(rows), *shape[1:]) * 10 ** chooser.uniform(-3, 3))
        before = {"weights": param.detach().clone(), **optimizer.moments(param)}
        optimizer.step()
        for key, new in {"weights": param.detach(), **optimizer.moments(param)}.items():
            changed = {k for k in range(len(param)) if not torch.equal(new[k], before[key][k])}
            assert changed <= set(rows) and (step or changed)


@pytest.mark.parametrize("name", OPTIONS)
def test_stored_zeros_count_and_so_does_an_empty_step(name):
    start = make_params([(6, 8)])
    runs = build(name, clone(start), state_bits=32), build(name, clone(start), torch.optim)
    for optimizer in runs:
        (param,) = params_of(optimizer)
        for rows, value in (([1, 2], 1.0), ([], 1.0), ([1], 0.0), ([5], 2.0)):
            param.grad = sparse(param, torch.tensor([rows]).long(), torch.full((len(rows), 8), value))
            optimizer.step()
    torch.testing.assert_close(*map(params_of, runs))


@pytest.mark.parametrize("name", OPTIONS)
def test_max_grad_norm_sums_the_repeats_first(name, compiled):
    start = make_params([(10, 40), (8, 300)], device=compiled.device)
    ours = build(name, clone(start), state_bits=32, max_grad_norm=0.5, backend=compiled.backend)
    theirs = build(name, clone(start), torch.optim)
    for step in range(4):
        train(ours, 1, step, count=step * 4)
        give_entries(params_of(theirs), step, count=step * 4)
        norm = torch.cat([param.grad.to_dense().flatten() for param in params_of(theirs)]).norm()
        for param in params_of(theirs):
            param.grad *= min(1, 0.5 / norm)
        theirs.step()
    assert travel_error(params_of(ours), params_of(theirs), start) < 1e-4


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_makes_nothing_of_the_tables_size_and_keeps_its_plan(name):
    optimizer = train(build(name, make_params([(100_000, 8)])), 1)
    plans = list(optimizer._stepper._plans.values())
    with torch.profiler.profile(profile_memory=True) as profile:
        train(optimizer, 2, 1, count=20)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000
    assert optimizer._stepper._plans[0] is plans[0]


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_weight_decay_reaches_every_row_and_dense_steps_may_come_between(name):
    start = make_params([(10, 40)])
    ours, theirs = build(name, clone(start), state_bits=32), build(name, clone(start), torch.optim)
    for step in range(6):
        for optimizer in (ours, theirs):
            give_entries(params := params_of(optimizer), step)
            if optimizer is theirs or step == 1:
                params[0].grad = params[0].grad.to_dense()
            optimizer.param_groups[0]["weight_decay"] = 0.1 * (step == 3)
            optimizer.step()
    torch.testing.assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_torchs_checkpoint_loads_and_exports(name):
    start = make_params([(30, 48)])
    theirs = train(build(name, clone(start), torch.optim), 2)
    ours = build(name, clone(params_of(theirs)), state_bits=32)
    ours.load_state_dict(through_file(theirs.state_dict()))
    fresh = train(build(name, clone(start), state_bits=32), 4)
    train(theirs, 12, 2)
    for optimizer in (train(ours, 2, 2), fresh):
        back = build(name, clone(params_of(optimizer)), torch.optim)
        back.load_state_dict(through_file(optimizer.export_state_dict("torch")))
        assert travel_error(params_of(train(back, 10, 4)), params_of(theirs), start) < 1e-5


@pytest.mark.parametrize("form", ["packed", "decoded"])
def test_it_resumes_exactly_where_spans_cut_its_rows(form):
    source = train(SparseAdam(make_params([(3000, 100), (500, 700)]), checkpoint_form=form), 3, count=3000)
    resumed = SparseAdam(clone(params_of(source)))
    resumed.load_state_dict(through_file(source.state_dict()))
    for ours, theirs in zip(params_of(train(resumed, 2, 3)), params_of(train(source, 2, 3)), strict=True):
        assert_identical((ours, resumed.moments(ours)), (theirs, source.moments(theirs)))


@pytest.mark.parametrize(("columns", "size"), [(4, 4), (64, 2.125), (768, 2.032)])
def test_its_size(columns, size):
    optimizer = train(SparseAdam(make_params([(2048, columns)])), 1)
    assert optimizer.memory()["total"] / (2048 * columns) == pytest.approx(size, abs=0.002)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("index", [-1, 6])
def test_an_index_outside_the_table_changes_nothing(index, dtype):
    optimizer = train(SparseAdam(params := make_params([(6, 8), (6, 8)], dtype)), 1)
    params[1].grad._indices()[0, 2] = index
    with unchanged(optimizer), pytest.raises(RuntimeError, match="indices outside"):
        optimizer.step()


def test_a_dense_gradient_is_refused():
    optimizer = train(SparseAdam(params := make_params([(6, 8), (6, 8)])), 1)
    params[1].grad = params[1].grad.to_dense()
    with unchanged(optimizer), pytest.raises(RuntimeError, match="sparse=True, or step it with Adam"):
        optimizer.step()


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("way", ["in backward", "on disk", "on two threads"])
def test_where_and_when_it_steps_changes_nothing(name, way, tmp_path):
    def run(way):
        torch.manual_seed(0)
        table = torch.nn.EmbeddingBag(3000, 100, sparse=True)
        place = dict(offload="disk", offload_dir=tmp_path) if way == "on disk" else {}
        optimizer = build(name, table.parameters(), grad_bits=8, **place)
        if way == "in backward":
            optimizer.step_in_backward()
        with thread_count(1 + (way == "on two threads")):
            for count in (10, 2000, 100):
                optimizer.zero_grad()
                table(torch.randint(3000, (2, count))).square().sum().backward()
                optimizer.step()
        return optimizer

    assert_same_run(run(way), run("plainly"))


def test_convert_knows_torchs_sparse_adam(tmp_path):
    theirs = train(build("SparseAdam", make_params([(100, 48)]), torch.optim), 2)
    torch.save(theirs.state_dict(), tmp_path / "in.pt")
    main(["convert", str(tmp_path / "in.pt"), str(tmp_path / "out.pt"), "--to", "leanstep"])
    converted, loaded = (SparseAdam(clone(params_of(theirs))) for _ in range(2))
    converted.load_state_dict(torch.load(tmp_path / "out.pt"))
    loaded.load_state_dict(theirs.state_dict())
    assert_same_run(converted, loaded)
