"""Adafactor, CAME and Muon, against the real packages."""

import math
from functools import partial

import came_pytorch
import pytest
import torch
from catalog import ENTRIES, Paper, muon, normuon, orthogonal
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    params_of,
    thread_count,
    through_file,
    train,
    travel_error,
    unchanged,
)
from torch import nn

import leanstep
from leanstep.optimizers import newton_schulz

NAMES = "Adafactor", "FairseqAdafactor", "CAME", "Muon", "NorMuon"
MATRICES = [(96, 64), (40, 130), (96, 64), (33, 33)]
ANY_SHAPES = [(300, 40), (9, 530), (70,), (3, 4, 5, 6), (40, 7, 1, 1)]


def transformers_adafactor(params, **options):
    return pytest.importorskip("transformers.optimization").Adafactor(params, **options)


TRAINERS = dict(lr=1e-3, scale_parameter=False, relative_step=False)
PAIRS = {
    "Adafactor": (leanstep.Adafactor, torch.optim.Adafactor, {}),
    "Adafactor with options": (
        leanstep.Adafactor,
        torch.optim.Adafactor,
        dict(lr=0.3, beta2_decay=-0.5, eps=(0.9, 2.0), d=2.0, weight_decay=0.01, maximize=True),
    ),
    "relative": (leanstep.FairseqAdafactor, transformers_adafactor, dict(weight_decay=0.1)),
    "warm-up": (leanstep.FairseqAdafactor, transformers_adafactor, dict(warmup_init=True, eps=(0.1, 99.0))),
    "Trainer's": (leanstep.FairseqAdafactor, transformers_adafactor, TRAINERS),
    "momentum": (
        leanstep.FairseqAdafactor,
        transformers_adafactor,
        dict(TRAINERS, beta1=0.8, clip_threshold=0.5),
    ),
    "CAME": (leanstep.CAME, came_pytorch.CAME, dict(lr=1e-3, weight_decay=0.1)),
    "Muon": (leanstep.Muon, torch.optim.Muon, dict(lr=0.02)),
    "Muon with options": (
        leanstep.Muon,
        torch.optim.Muon,
        dict(nesterov=False, momentum=0.8, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
    ),
}


def start_of(name, device="cpu"):
    return make_params(MATRICES if "Muon" in name else ANY_SHAPES, device=device)


def assert_close_runs(name, ours, theirs, start):
    for a, b, c in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert travel_error([a], [b], [c]) < (0.02 if "Muon" in name else 1e-4), a.shape


@pytest.mark.parametrize("name", PAIRS)
def test_200_steps_match_the_real_package(compiled, name):
    ours, theirs, options = PAIRS[name]
    steps = 20 if compiled.backend == "torch" else 200
    optimizer = train(
        ours(start_of(name, compiled.device), state_bits=32, backend=compiled.backend, **options), steps
    )
    assert_close_runs(name, optimizer, train(theirs(start_of(name), **options), steps), start_of(name))
    assert optimizer.memory()["backend"] == compiled.backend and optimizer.skipped() == 0


@pytest.mark.parametrize("name", PAIRS)
def test_the_packages_checkpoint_loads_and_an_export_goes_back(name):
    cls, reference, options = PAIRS[name]
    required = {"lr": 1.0} if name == "CAME" else {}
    theirs = train(reference(start_of(name), **options), 4)
    ours = cls(clone(params_of(theirs)), state_bits=32, **required)
    ours.load_state_dict(through_file(theirs.state_dict()))
    back = reference(clone(params_of(train(ours, 3, 4))), **required)
    back.load_state_dict(through_file(ours.export_state_dict("torch")))
    assert_close_runs(name, train(back, 3, 7), train(theirs, 6, 4), start_of(name))


@pytest.mark.parametrize("cautious", [False, True])
def test_normuon_matches_its_formulas_in_float64(cautious):
    start = make_params([*MATRICES, (3, 20, 30), (50,)])
    options = dict(lr=0.01, weight_decay=0.02, cautious_wd=cautious)
    ours = train(leanstep.NorMuon(clone(start), flatten=False, state_bits=32, **options), 200)
    assert_close_runs(
        "NorMuon", ours, train(Paper(normuon, clone(start, torch.float64), **options), 200), start
    )


def test_a_checkpoint_in_dions_layout_loads_and_is_exported():
    matrix, vector = make_params([(8, 6), (5,)])
    common = dict(lr=0.02, mu=0.9, muon_beta2=0.8, beta1=0.7, beta2=0.9, epsilon=1e-6, step=7, flatten=False)
    saved = {
        "state": {
            0: {"momentum": torch.full((8, 6), 10.0), "variance_neuron": torch.ones(8, 1)},
            1: {"momentum": torch.ones(5), "variance": torch.full((5,), 2.0)},
        },
        "param_groups": [
            {**common, "algorithm": "normuon", "params": [0]},
            {**common, "algorithm": "adamw", "params": [1]},
        ],
    }
    optimizer = leanstep.NorMuon([{"params": [matrix]}, {"params": [vector], "algorithm": "AdamW"}])
    assert not optimizer.param_groups[1]["use_muon"]
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.moments(matrix)["momentum_buffer"], torch.ones(8, 6))
    assert optimizer.state[vector]["step"] == 7 and optimizer.param_groups[1]["betas"] == (0.7, 0.9)
    exported = optimizer.export_state_dict("torch")
    torch.testing.assert_close(exported["state"], saved["state"])
    assert all(
        a.items() >= b.items() for a, b in zip(exported["param_groups"], saved["param_groups"], strict=True)
    )


ODD_SHAPES = [(1, 1), (1, 700), (700, 1), (130, 257), (260, 16), (3, 129, 48), (2, 300, 2, 3), (2, 300, 2, 3)]


@pytest.mark.parametrize(("name", "dtype"), [("CAME", torch.float32), ("NorMuon", torch.bfloat16)])
def test_the_kernels_equal_the_torch_back_end_on_odd_shapes(kernel, name, dtype):
    shapes = ODD_SHAPES[:6] if kernel.emulated else ODD_SHAPES
    options = dict(min_quantized_numel=0, grad_bits=8, max_grad_norm=50, weight_rounding="compensated")
    options |= {"flatten": False} if name == "NorMuon" else {}
    theirs = train(
        ENTRIES[name].build(make_params(shapes, dtype, kernel.device), backend="torch", **options), 1
    )
    ours = ENTRIES[name].build(clone(params_of(theirs)), backend=kernel.backend, **options)
    ours.load_state_dict(theirs.state_dict())
    start = list(map(theirs.full_weights, params_of(theirs)))
    grads = [torch.randn_like(p) for p in params_of(ours)]
    grads[3][5, :2] = torch.tensor([math.nan, math.inf])
    for optimizer in (ours, theirs):
        optimizer.zero_grad()
        torch.autograd.backward(params_of(optimizer), [grad.clone() for grad in grads])
        optimizer.step()
    assert ours.skipped() == theirs.skipped() == 2 and ours.memory()["backend"] == kernel.backend
    for a, b, before in zip(params_of(ours), params_of(theirs), start, strict=True):
        limit = 0.02 if name == "NorMuon" else 2e-3
        assert travel_error([ours.full_weights(a)], [theirs.full_weights(b)], [before]) < limit, a.shape


@pytest.mark.parametrize("name", NAMES[:3])
def test_the_result_does_not_depend_on_the_threads(name):
    runs = []
    for threads in (1, 3):
        with thread_count(threads):
            runs.append(train(ENTRIES[name].build(make_params([(40_000, 9), (300, 600)])), 2))
    assert_same_run(runs[0], runs[1])


@pytest.mark.parametrize("name", NAMES)
def test_zero_and_tiny_gradients_and_one_nan(name):
    start = make_params(MATRICES)
    optimizer = ENTRIES[name].build(params := clone(start), weight_decay=0)
    assert_identical(params_of(train(optimizer, 2, scale=0)), start)
    for step, scale in enumerate((1e-25, 1e-4, 1)):
        give_grads(params, step, scale)
        params[0].grad[:9] = 0
        params[1].grad[3, 5] = math.nan
        optimizer.step()
    assert optimizer.skipped() == 3 and params[1][3, 5] == start[1][3, 5]
    assert torch.equal(params[0][:9], start[0][:9]) and (params[1] != start[1]).sum() > 5190


def test_adafactor_takes_small_gradients_in_bfloat16_as_in_float32():
    start = make_params([(64, 64)], torch.bfloat16)
    half = train(leanstep.Adafactor(clone(start), weight_rounding="compensated"), 20, scale=2.0**-13)
    full = train(leanstep.Adafactor(clone(start, torch.float32)), 20, scale=2.0**-13)
    assert travel_error(map(half.full_weights, params_of(half)), params_of(full), start) < 0.005


@pytest.mark.parametrize(
    ("name", "most"), [("Adafactor", 0.01), ("CAME", 1.04), ("Muon", 1.04), ("NorMuon", 1.04)]
)
def test_the_state_of_a_large_matrix(name, most):
    options = {"ns_steps": 0} if "Muon" in name else {}
    optimizer = train(ENTRIES[name].build(make_params([(1024, 1024)]), **options), 1)
    assert optimizer.memory()["total"] < most * 1024**2


@pytest.mark.parametrize("bits", [8, 4])
def test_muons_other_groups_step_as_adamw(bits):
    start = make_params()
    options = dict(lr=0.01, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2, state_bits=bits)
    ours = train(leanstep.Muon([{"params": clone(start), "use_muon": False, **options}]), 5)
    assert (
        travel_error(params_of(ours), params_of(train(leanstep.AdamW(clone(start), **options), 5)), start)
        < 1e-4
    )


def test_convolutions_are_flattened_and_experts_are_stacked():
    convolution, line, experts = make_params([(12, 5, 3, 3), (12, 5, 9), (3, 20, 30)])
    line.data = convolution.detach().clone().view(12, 5, 9)
    convolution.data = convolution.data.contiguous(memory_format=torch.channels_last)
    start = [convolution.detach().reshape(12, 45).clone(), experts.detach().clone()]
    groups = [
        {"params": [convolution]},
        {"params": [experts], "flatten": False},
        {"params": [line], "flatten": True},
    ]
    optimizer = leanstep.Muon(groups, 0.02)
    reference = Paper(muon, clone(start, torch.float64), lr=0.02, weight_decay=0.1)
    for step in range(5):
        train(reference, 1, step)
        flat, stacked = (param.grad.float() for param in params_of(reference))
        convolution.grad, line.grad, experts.grad = flat.view(12, 5, 3, 3), flat.view(12, 5, 9), stacked
        optimizer.step()
    for param, k in ((convolution, 0), (line, 0), (experts, 1)):
        assert travel_error([param], [params_of(reference)[k]], [start[k]]) < 0.02
    optimizer.param_groups[2]["flatten"] = None
    with unchanged(optimizer), pytest.raises(RuntimeError, match="flatten=True if it is a Conv1d"):
        optimizer.step()


def test_matrices_of_one_shape_share_a_bounded_stack(monkeypatch):
    shapes = []
    monkeypatch.setattr(newton_schulz.NewtonSchulz, "__call__", lambda _, x: shapes.append(x.shape) or x)
    monkeypatch.setattr("leanstep.engine.batches.STACKED_ON_CPU", 250)
    params = make_params([(10, 10)] * 5 + [(20, 20)])
    train(leanstep.NorMuon([{"params": [param], "lr": 0.1 * k} for k, param in enumerate(params)]), 1)
    assert shapes == [(2, 10, 10), (2, 10, 10), (1, 10, 10), (1, 20, 20)]


POLAR_EXPRESS = [  # Amsel et al., "The Polar Express", 2025
    [8.156554524902461, -22.48329292557795, 15.878769915207462],
    [4.042929935166739, -2.808917465908714, 0.5000178451051316],
    [3.8916678022926607, -2.772484153217685, 0.5060648178503393],
    [3.285753657755655, -2.3681294933425376, 0.46449024233003106],
    [2.3465413258596377, -1.7097828382687081, 0.42323551169305323],
]


@pytest.mark.parametrize("shape", [(32, 48), (400, 32)])
def test_a_list_of_coefficients(shape):
    param = nn.Parameter(torch.zeros(shape))
    train(leanstep.Muon([param], lr=1, ns_coefficients=POLAR_EXPRESS), 1)
    values = torch.linalg.svdvals(param.grad.double() / param.grad.norm())
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    actual = torch.linalg.svdvals(param.detach().double()) / max(1, shape[0] / shape[1]) ** 0.5
    torch.testing.assert_close(actual, values.sort(descending=True).values, rtol=0.05, atol=0)


@pytest.mark.parametrize("steps", [5, 12])
@pytest.mark.parametrize("rank", [1, 8, 260])
def test_the_gram_form_is_as_accurate_as_bfloat16(rank, steps):
    x = (torch.randn(1, 260, rank) * torch.logspace(0, -3, rank)) @ torch.randn(1, rank, 1400)
    x = (x / x.norm()).bfloat16()
    triples = [newton_schulz.COEFFICIENTS] * steps
    exact = newton_schulz._direct(x.double(), triples)
    if steps == 5:
        torch.testing.assert_close(exact, orthogonal(x.double() / 1), atol=0.05, rtol=0)
    by_gram = (newton_schulz._by_gram(x, triples) - exact).norm()
    assert by_gram < (newton_schulz._direct(x, triples) - exact).norm()


def test_parameter_groups_keep_embeddings_and_heads_on_adamw():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, tie_word_embeddings=False)
    )
    model.experts = nn.ParameterDict({"up": torch.ones(2, 3, 4), "pos_embed": torch.ones(1, 3, 4)})
    model.audio = nn.Conv1d(2, 3, 4)
    model.tied = nn.Linear(8, 9, bias=False)
    model.tied.weight = model.transformer.wte.weight
    names = {param: name for name, param in model.named_parameters()}
    groups = leanstep.parameter_groups(model, use_muon=True)
    chosen = {
        names[p]: group.get("flatten") for group in groups if group["use_muon"] for p in group["params"]
    }
    hidden = (f"transformer.h.0.{x}.weight" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"))
    assert chosen == {**dict.fromkeys(hidden), "experts.up": False, "audio.weight": True}


def test_trainers_arguments_give_muon_its_groups_and_adafactor_its_rate():
    from leanstep.integrations.training_arguments import checked_recipe_for

    args = pytest.importorskip("transformers").TrainingArguments(
        "unused", learning_rate=3e-4, optim="adafactor"
    )
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8, bias=False))
    keywords = checked_recipe_for(args, leanstep.Muon, {}, model).keywords
    assert [group["use_muon"] for group in keywords["params"]] == [False, True]
    assert checked_recipe_for(args, None, {}) == (leanstep.FairseqAdafactor, {**TRAINERS, "lr": 3e-4})


def test_a_scheduler_scales_the_relative_step():
    start = make_params()
    optimizer = leanstep.FairseqAdafactor(clone(start))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    full = train(leanstep.FairseqAdafactor(clone(start)), 1)
    assert travel_error(params_of(train(optimizer, 1)), params_of(full), start) == pytest.approx(
        0.5, rel=1e-3
    )


REFUSED = {
    "raises rounding noise": partial(leanstep.Muon, state_bits=4),
    "Raise ns_steps": partial(leanstep.Muon, ns_coefficients=POLAR_EXPRESS, ns_steps=3),
    "at most 99": partial(leanstep.Muon, ns_steps=100),
    "adjust_lr_fn must be one of": partial(leanstep.Muon, adjust_lr_fn="rms"),
    "algorithm must be one of": lambda params: leanstep.NorMuon([{"params": params, "algorithm": "lion"}]),
    "Pass lr by keyword": lambda params: leanstep.NorMuon(params, 0.01),
    "d must be 1 or more": partial(leanstep.Adafactor, d=0.5),
    "Remove lr": partial(leanstep.FairseqAdafactor, lr=1e-3),
    "pass relative_step=False": lambda params: leanstep.FairseqAdafactor([{"params": params, "lr": 1e-3}]),
    "needs an lr": partial(leanstep.FairseqAdafactor, relative_step=False),
    "needs relative_step=True": partial(leanstep.FairseqAdafactor, **TRAINERS, warmup_init=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](make_params())
