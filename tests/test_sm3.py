"""SM3 against torch-optimizer's recorded runs and a plain float64 version."""

import copy
import functools
import math

import pytest
import torch
from helpers import (
    assert_identical,
    assert_matches_oracle,
    assert_same_run,
    clone,
    give_grads,
    guarded,
    make_params,
    oracle,
    params_of,
    replay,
    start_of,
    thread_count,
    through_file,
    train,
    travel_error,
    unchanged,
)

import leanstep

CASES = {**oracle("sm3_dense")["cases"], **oracle("sm3_sparse")["cases"]}
GOOD = [name for name, case in CASES.items() if case.get("status") != "bug"]


class Plain:
    """The paper's algorithm, for one tensor, in float64."""

    def __init__(self, param, lr=0.1, momentum=0.0, beta=0.0, weight_decay=0.0):
        self.p, self.b = param.detach().cpu().double().clone(), 0
        self.a = [torch.zeros(()).double() for _ in range(max(1, param.dim()))]
        self.settings = lr, momentum, beta, weight_decay

    def step(self, grad):
        (lr, momentum, beta, decay), g = self.settings, grad.cpu().double()
        nu = (beta or 1) * functools.reduce(torch.minimum, self.a) + (1 - beta) * g * g
        for axis, a in enumerate(self.a):
            others = [k for k in range(g.dim()) if k != axis]
            self.a[axis] = torch.maximum(a, nu.amax(others, keepdim=True) if others else nu)
        self.b = momentum * self.b + (1 - momentum) * g / (nu + 1e-30).sqrt()
        self.p = self.p * (1 - lr * decay) - lr * self.b


@pytest.mark.parametrize("name", GOOD)
def test_recorded_runs(target, name):
    case = CASES[name]
    optimizer = leanstep.SM3(
        params := start_of(case, target.device), backend=target.backend, **case["kwargs"]
    )
    assert_matches_oracle(*replay(optimizer, case, range(12)))
    for index, param in enumerate(params):
        for key, value in optimizer.moments(param).items():
            torch.testing.assert_close(value.cpu(), case["state_dict"]["state"][index][key])


@pytest.mark.parametrize("name", [name for name in GOOD if "mid_state_dict" in CASES[name]])
def test_the_originals_checkpoints_load_and_export(name):
    case = CASES[name]
    optimizer = leanstep.SM3(start_of(case, step=6))
    optimizer.load_state_dict(case["mid_state_dict"])
    assert_matches_oracle(*replay(optimizer, case, range(6, 12)))
    for index, state in optimizer.export_state_dict("torch")["state"].items():
        assert state.pop("step") == 12
        expected = {key: x for key, x in case["state_dict"]["state"][index].items() if key != "step"}
        torch.testing.assert_close(state, expected)


def test_two_steps_by_hand(target):
    param = torch.nn.Parameter(torch.zeros(2, 2, device=target.device))
    param.grad = torch.tensor([[1.0, 2], [3, 4]], device=target.device)
    optimizer = leanstep.SM3([param], backend=target.backend)
    optimizer.step(), optimizer.step()
    assert param.flatten().tolist() == pytest.approx([-0.1447, -0.1707, -0.1707, -0.1707], abs=1e-4)


SHAPES = [
    (),
    (2500,),
    (77, 256),
    (19, 768),
    (41, 300),
    (130, 16),
    (700, 1),
    (1, 700),
    (9, 7, 3, 3),
    (3, 2, 5, 2, 4),
]
LARGE_SHAPES = [(1100, 512), (600, 1001), (2, 300_001), (40_000, 16), (600_000,)]


@pytest.mark.parametrize(
    ("offset", "options"), [(16, {}), (3, {"momentum": 0.9, "beta": 0.9, "weight_decay": 0.1})]
)
def test_any_shape_equals_float64_and_stays_in_bounds(target, offset, options):
    params, guards = make_params(SHAPES + LARGE_SHAPES * (not target.emulated), device=target.device), []
    plains = [Plain(param, **options) for param in params]
    optimizer = leanstep.SM3(params, backend=target.backend, **options)
    for step in range(3):
        for param, plain in zip(params, plains, strict=True):
            param.grad = torch.randn_like(param) * torch.randn_like(param).exp()
            plain.step(param.grad)
            if step == 1:
                param.data = guarded(param.data, offset, guards)
                optimizer.state[param] = {
                    key: guarded(x, offset, guards) for key, x in optimizer.state[param].items()
                }
        optimizer.step()
    assert optimizer.memory()["backend"] == target.backend and all((guard == 77).all() for guard in guards)
    for param, plain in zip(params, plains, strict=True):
        torch.testing.assert_close(param.detach().cpu(), plain.p.float())
        for axis, expected in enumerate(plain.a):
            torch.testing.assert_close(optimizer.state[param][f"accumulator_{axis}"].cpu(), expected.float())


@pytest.mark.parametrize("shape", [(24, 512), (41, 300)])
def test_quantized_momentum_and_dithered_weights_equal_the_reference(kernel, shape):
    runs = []
    for backend in (kernel.backend, "torch"):
        params = make_params([shape], torch.bfloat16, kernel.device)
        runs.append(
            train(
                leanstep.SM3(
                    params, momentum=0.9, state_bits=8, weight_rounding="stochastic", backend=backend
                ),
                2,
            )
        )
    ours, expected = ([*params_of(run), run.moments(*params_of(run))["momentum_buffer"]] for run in runs)
    for a, b in zip(ours, expected, strict=True):
        assert (a != b).float().mean() < 0.005
    assert runs[0].memory()["total"] < 1.25 * math.prod(shape)


@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-4), (8, 0.03)])
def test_error_does_not_build_up_over_2000_steps(compiled, bits, limit):
    (param,) = params = make_params([(64, 64)], device=compiled.device)
    start, plain = clone(params), Plain(param, momentum=0.9)
    optimizer = leanstep.SM3(params, momentum=0.9, state_bits=bits, backend=compiled.backend)
    for _ in range(2000):
        param.grad = torch.randn_like(param) + 0.1
        plain.step(param.grad), optimizer.step()
    assert travel_error(params, [plain.p], start) < limit


def test_threads_change_nothing():
    runs = []
    for threads in (1, 4):
        with thread_count(threads):
            runs.append(train(leanstep.SM3(make_params(LARGE_SHAPES), max_grad_norm=1), 3))
    assert_same_run(*runs)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "state_bits": 8, "weight_rounding": "stochastic"}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_resume_and_a_copy_are_bit_exact(dtype, options):
    unbroken = train(leanstep.SM3(params := make_params(dtype=dtype), **options), 5)
    resumed, twin = leanstep.SM3(clone(params)), copy.deepcopy(unbroken)
    resumed.load_state_dict(through_file(unbroken.state_dict()))
    assert_same_run(train(resumed, 5, 5), train(unbroken, 5, 5))
    assert_same_run(train(twin, 5, 5), unbroken)
    assert ("momentum_buffer" in resumed.state[params_of(resumed)[0]]) == bool(options)


def test_channels_last_gives_the_contiguous_result(target):
    params = make_params([(8, 4, 3, 3)], device=target.device)
    strided = [torch.nn.Parameter(params[0].detach().to(memory_format=torch.channels_last))]
    assert_same_run(
        *(train(leanstep.SM3(tensors, backend=target.backend), 2) for tensors in (params, strided))
    )


def test_missing_gradients_and_empty_matrices_are_skipped():
    params = make_params([(0, 5), (4, 4), (3,)])
    optimizer, frozen = leanstep.SM3(params), clone(params[2:])
    give_grads(params[:2], 0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(params[2:], frozen)


@pytest.mark.parametrize("shape", [(16, 256), (5, 7)])
def test_a_bad_element_is_skipped_and_enters_no_accumulator(target, shape):
    runs = []
    for values in ([math.nan, math.inf, 1e30], [0.0, 0.0, 0.0]):
        runs.append(
            train(
                leanstep.SM3(params := make_params([shape], device=target.device), backend=target.backend), 1
            )
        )
        params[0].grad[1, :3] = torch.tensor(values)
        runs[-1].step()
        train(runs[-1], 1, 2)
    torch.testing.assert_close(*([params_of(run), list(run.state.values())] for run in runs))
    assert [run.skipped() for run in runs] == [3, 0]


def test_half_precision_neither_underflows_nor_stalls(compiled):
    param = torch.nn.Parameter(torch.zeros(2, dtype=torch.float16, device=compiled.device))
    param.grad = torch.tensor([0, 1e-4]).to(param)
    optimizer = leanstep.SM3([param], lr=0.5, eps=0, backend=compiled.backend)
    optimizer.step()
    assert (param.tolist(), optimizer.skipped()) == ([0, -0.5], 0)
    optimizer = leanstep.SM3([param := torch.nn.Parameter(param.bfloat16())], backend=compiled.backend)
    param.grad = torch.ones_like(param)
    for _ in range(300):
        optimizer.step()
    assert optimizer.moments(param)["accumulator_0"].tolist() == [300, 300]


@pytest.mark.parametrize("layer", [torch.nn.Embedding, functools.partial(torch.nn.EmbeddingBag, mode="sum")])
def test_embeddings_with_repeats_and_empty_batches(compiled, layer):
    table = layer(10, 4, padding_idx=0, sparse=True).to(compiled.device)
    start, optimizer = (
        table.weight.detach().clone(),
        leanstep.SM3(table.parameters(), momentum=0.9, max_grad_norm=1e9),
    )
    for batch in ([[3, 3, 5]], [[0, 0]], [[5]]):
        optimizer.zero_grad()
        table(torch.tensor(batch, device=compiled.device)).sum().backward()
        optimizer.step()
    moved = torch.zeros(10, 1)
    moved[3], moved[5] = 0.1, 0.1 + 0.1 / math.sqrt(2)
    torch.testing.assert_close((start - table.weight.detach()).cpu(), moved.expand(10, 4))
    assert {key: x.tolist() for key, x in optimizer.moments(table.weight).items()} == {
        "accumulator_0": [0, 0, 0, 4, 0, 2, 0, 0, 0, 0]
    }


@pytest.mark.parametrize("shape", [(12, 256), (12, 5, 3), (12,)])
@pytest.mark.parametrize("first", ["sparse", "dense"])
def test_later_gradients_may_have_either_layout(target, first, shape):
    runs = []
    for switch in (False, True):
        (param,) = make_params([shape], torch.bfloat16, target.device)
        runs.append(leanstep.SM3([param], beta=0.5, weight_rounding="stochastic", backend=target.backend))
        for step in range(3):
            give_grads([param], step)
            param.grad[step::3] = 0
            if (first == "sparse") != (switch and step == 1):
                param.grad = param.grad.to_sparse(1)
            runs[-1].step()
    torch.testing.assert_close(*([params_of(run), list(run.state.values())] for run in runs))


def test_a_sparse_step_touches_only_its_rows():
    table = torch.nn.Embedding(200_000, 8, sparse=True)
    optimizer = leanstep.SM3(table.parameters(), weight_decay=0.1, max_grad_norm=1)
    table(torch.tensor([7, 9])).sum().backward()
    table.weight.grad._values()[0, 0] = math.nan
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2000
    assert optimizer.skipped() == 2 and table.weight.isfinite().all()


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"momentum": 1}, {"beta": -0.1}, {"eps": -1}, {"weight_decay": "x"}], ids=str
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        leanstep.SM3(make_params(), **option)


DAMAGE = {
    r"shape \(1, 130\)": lambda state: state.update(accumulator_1=state["accumulator_1"][:, 1:]),
    "lacks 'accumulator_1'": lambda state: state.pop("accumulator_1"),
    "'accumulator_2', which is one": lambda state: state.update(accumulator_2=torch.ones(1)),
    "'accumulator_1', which is one": lambda state: state.update(accumulator_0=torch.ones(67)),
    "floats are needed": lambda state: state.update(accumulator_0=state["accumulator_0"].byte()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_misshapen_state_is_refused_at_load_and_at_a_step(message):
    optimizer = train(leanstep.SM3(params := make_params()), 2)
    saved = through_file(optimizer.state_dict())
    DAMAGE[message](saved["state"][1])
    with unchanged(optimizer), pytest.raises(ValueError, match=f"parameter 1 .*{message}"):
        optimizer.load_state_dict(saved)
    DAMAGE[message](optimizer.state[params[1]])
    with unchanged(optimizer), pytest.raises(ValueError, match=f"parameter 1 .*{message}"):
        optimizer.step()
