"""AnalysisAdam, the observer and the report."""

import copy
import math
from html.parser import HTMLParser

import pytest
import torch
from helpers import (
    assert_identical,
    assert_matches_oracle,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    oracle,
    params_of,
    replay,
    start_of,
    through_file,
    train,
    travel_error,
)
from torch import nn

import leanstep
from leanstep.analysis import observe, report
from leanstep.bnb import functional as F
from leanstep.bnb.optim.adam import AnalysisAdam
from leanstep.cli import main

CASES = oracle("bnb_041_static")["cases"]


class Linear:
    name, dtype, scale_dtype = "linear", torch.int8, torch.float32

    def encode(self, values, noise, anchor):
        scales = values.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return (values / scales).round().to(torch.int8), scales

    def decode(self, codes, scales, anchor):
        return codes * scales


@pytest.mark.parametrize("name", CASES)
def test_recorded_runs_and_checkpoints(target, name):
    case = CASES[name]
    optimizer = AnalysisAdam(start_of(case, target.device), backend=target.backend, **case["kwargs"])
    assert_matches_oracle(*replay(optimizer, case, range(12)))
    optimizer.load_state_dict(case["state_dict"])
    assert optimizer.state[params_of(optimizer)[0]]["abserrors"].is_contiguous()


def quantize(mode, x, signed):
    if mode == "quantile":
        book = F.estimate_quantiles(x)
        return (codes := F.quantize_no_absmax(x, book)), F.dequantize_no_absmax(codes, book)
    book = (F.create_linear_map if mode == "linear" else F.create_dynamic_map)(signed)
    forth, back = (
        (F.quantize_blockwise, F.dequantize_blockwise) if "block" in mode else (F.quantize, F.dequantize)
    )
    codes, state = forth(x, book)
    return codes, back(codes, state)


@pytest.mark.parametrize("mode", ["dynamic-blockwise", "dynamic", "linear", "quantile"])
def test_the_tables_follow_the_formulas(mode):
    params = make_params([(150, 1001), (8192,)], torch.bfloat16)
    optimizer, expected = AnalysisAdam(params, bnb_analysis=mode.upper()), torch.zeros(3, 256, 256)
    for step in range(2):
        m, v = train(optimizer, 1, step).moments(params[0]).values()
        (c1, coded_m), (c2, coded_v) = quantize(mode, m, True), quantize(mode, v, False)
        u = m / (v.sqrt() + 1e-8)
        error = (coded_m / (coded_v.sqrt() + 1e-8) - u).abs()
        for table, added in zip(expected, (error, error / (u.abs() + 1e-6), torch.ones_like(u)), strict=True):
            F.histogram_scatter_add_2d(table, c1, c2, added)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    tables = [optimizer.state[params[0]][key].float() for key in ("abserrors", "relerrors", "counts")]
    torch.testing.assert_close(torch.stack(tables), expected, rtol=1e-3, atol=1e-6)
    assert not optimizer.state[params[1]]["counts"].any()
    assert_identical(
        params, params_of(train(leanstep.FairseqAdam(make_params([(150, 1001), (8192,)], torch.bfloat16)), 2))
    )


@pytest.mark.parametrize(
    "mode",
    ["leanstep", "minifloat", Linear(), [Linear(), Linear()]],
    ids=["leanstep", "minifloat", "own", "pair"],
)
def test_our_codes_and_a_users_are_modes_and_counts_are_exact(mode):
    optimizer = train(AnalysisAdam(params := make_params([(9001,)]), bnb_analysis=mode), 1)
    optimizer.state[params[0]]["counts"] += 2**30
    (state,) = train(copy.deepcopy(optimizer), 3, 1).state.values()
    assert state["counts"].sum() == 2**46 + 4 * 9001 and state["abserrors"].sum() > 0
    assert not isinstance(mode, str) or state["abserrors"].sum() / (4 * 9001) < 0.1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"bnb_analysis": "my-quantization-routine"}, "routine itself"),
        ({"bnb_analysis": "cubic"}, "one of"),
        ({"bnb_analysis": Linear}, "encode"),
    ],
)
def test_bad_options_are_refused_at_construction(option, message):
    with pytest.raises(ValueError, match=message):
        AnalysisAdam(make_params(), **option)


def test_files_have_unique_names_and_can_be_reported_on(tmp_path, capsys, monkeypatch):
    groups = [{"params": make_params([(5,), (100, 90)])}, {"params": make_params([(5,), (100, 90)])}]
    optimizer = train(AnalysisAdam(groups, savedir=tmp_path / "tables"), 99)
    assert not list((tmp_path / "tables").iterdir())
    silent = copy.deepcopy(optimizer)
    silent.savedir = None
    monkeypatch.chdir(tmp_path)
    train(optimizer, 1), train(silent, 1)
    names = {
        f"{group}1_100_90_{word}.pkl" for group in ("", "group1_") for word in ("abserr", "relerr", "counts")
    }
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == names
    assert torch.load(tmp_path / "tables/1_100_90_counts.pkl", weights_only=True).sum() == 900_000

    for word, value in (("abserr", 2.0), ("relerr", math.inf), ("counts", 4.0)):  # as bitsandbytes wrote them
        torch.save(torch.full((256, 256), value), tmp_path / f"tables/7_9000_{word}.pkl")
    main(["report", "tables"])
    assert "at most 0.5 learning rates on average, in 7_9000" in capsys.readouterr().out
    assert "Heat maps" in (tmp_path / "tables/report.html").read_text()
    with pytest.raises(ValueError, match="cannot choose widths"):
        report("tables", max_error=0.1)


def bag(shapes, dtype=torch.float32):
    return nn.ParameterList(make_params(shapes, dtype))


@pytest.mark.parametrize("cls", [leanstep.AdamW, torch.optim.Adam])
def test_observing_changes_neither_training_nor_the_generator(cls, tmp_path):
    model = bag([(128, 64), (67, 131), (3,), (0,)], torch.bfloat16)
    optimizer, before = cls(model.parameters(), weight_decay=0.1), torch.get_rng_state()
    with observe(train(optimizer, 2), model, tmp_path, codes={"mine": Linear()}):
        train(optimizer, 3, 2)
    expected = train(
        cls(bag([(128, 64), (67, 131), (3,), (0,)], torch.bfloat16).parameters(), weight_decay=0.1), 6
    )
    assert_same_run(train(optimizer, 1, 5), expected)
    assert torch.equal(torch.get_rng_state(), before)
    saved = torch.load(tmp_path / "drift.pt", weights_only=True)
    assert saved["step"].tolist() == [5] and saved["codes"][-1] == "mine"
    assert (saved["lost"][0, :2] > 0.6).all()  # steps of under 1e-3 on weights near 1


def test_the_observed_error_is_the_real_optimizers(tmp_path):
    model, sizes = bag([(9000,)]), torch.randn(9000).exp()
    options = dict(lr=1, weight_decay=0, max_grad_norm=100, maximize=True)
    watched, real = (
        leanstep.AdamW(model.parameters(), state_bits=32, **options),
        leanstep.AdamW(clone(model), **options),
    )
    with observe(watched, model, tmp_path, every=199, blocks=100):
        for _ in range(200):
            grad = torch.randn(9000) * sizes * torch.randn(()).exp()
            for optimizer in (watched, real):
                params_of(optimizer)[0].detach().zero_()
                params_of(optimizer)[0].grad = grad
                optimizer.step()
    error = travel_error(params_of(real), params_of(watched), [torch.zeros(9000)])
    assert float(torch.load(tmp_path / "drift.pt")["error"][-1, 0, 0]) == pytest.approx(error, rel=0.02)


@pytest.mark.parametrize(
    "betas", [(0.9, 0.99), (0.96, torch.tensor(0.99)), ("0.9", "0.99")], ids=["floats", "tensor", "text"]
)
def test_the_observer_rounds_each_groups_momentum_as_its_beta_asks(betas, tmp_path):
    model = bag([(4096,), (4096,)])

    def build(params, bits):
        optimizer = leanstep.Adam([{"params": [p]} for p in params], lr=1, state_bits=bits)
        for group, beta in zip(optimizer.param_groups, betas, strict=True):
            group["betas"] = beta, 0.999
        return optimizer

    watched = build(model.parameters(), 32)
    real = build(clone(model), 8)
    is_weak = torch.arange(4096) % 8 > 0
    with observe(watched, model, tmp_path, every=299, blocks=100):
        for _ in range(300):
            grads = torch.where(is_weak, torch.randn(2, 4096) + 0.01, 1.0)
            for optimizer in (watched, real):
                for param, grad in zip(params_of(optimizer), grads, strict=True):
                    param.detach().zero_()
                    param.grad = grad
                optimizer.step()
    pairs = zip(params_of(real), params_of(watched), strict=True)
    errors = [travel_error([ours], [exact], [torch.zeros(4096)]) for ours, exact in pairs]
    assert torch.load(tmp_path / "drift.pt")["error"][-1, 0].tolist() == pytest.approx(errors, rel=0.003)


@pytest.fixture(scope="module")
def shrinking(tmp_path_factory):
    """In the middle of the run, most gradients of the first tensor shrink tenfold."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("drift"), nn.Module()
    for name in ("<script>alert(1)</script>[0]/$\x1b", "steady", "idle"):
        model.register_parameter(name, nn.Parameter(torch.zeros(4096)))
    (first, second, _), optimizer = (
        model.parameters(),
        torch.optim.AdamW(model.parameters(), betas=(0.9, 0.999)),
    )
    with observe(optimizer, model, folder, every=100):
        for step in range(2500):
            first.grad, second.grad = torch.randn(2, 4096)
            if step >= 500:
                first.grad.view(-1, 8)[:, 1:] /= 10
            optimizer.step()
    return folder, model


def test_bitsandbytes_freezes_where_gradients_shrink_and_ours_follows(shrinking):
    saved = torch.load(shrinking[0] / "drift.pt")
    (ours, _, theirs, *_), bias = saved["frozen"][-1, :, 0], saved["bias"][-1, :, 0]
    assert ours < 0.1 and theirs > 0.8
    assert abs(bias[0]) < 0.03 and bias[2] < -0.1


def test_a_limit_or_a_budget_gives_groups(shrinking):
    folder, model = shrinking
    for goal, expected in [
        ({}, [8, 8, 8]),
        ({"max_error": "3.3%"}, [16, 8, 8]),
        ({"max_error": 0.001}, [32, 32, 8]),
        ({"max_bytes": "3.4e4"}, [16, 8, 8]),
    ]:
        found = report(folder, **goal)
        assert list(found.state_bits.values()) == expected, str(found)
        optimizer = leanstep.AdamW(found.groups(twin := copy.deepcopy(model)))
        give_grads(twin.parameters(), 0), optimizer.step()
        assert [8 * optimizer.state[param]["exp_avg"].itemsize for param in twin.parameters()] == expected
        assert optimizer.memory()["total"] <= float(goal.get("max_bytes", "inf"))
    for goal, message in [({"max_bytes": 10}, "too small"), ({"max_error": 5}, "five percent")]:
        with pytest.raises(ValueError, match=message):
            report(folder, **goal)


def test_the_page_opens_with_the_verdict_and_names_stay_text(shrinking, tmp_path, capsys):
    main(["report", str(shrinking[0]), "--max-error", "3.3%", "--html", str(tmp_path / "page.html")])
    output, parser, tags, texts = capsys.readouterr().out, HTMLParser(), [], []
    assert (
        output.startswith("By step 2,500, 1 of 3 large tensors need more than 8 bits")
        and "\x1b" not in output
    )
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert output.partition("\n")[0] in texts and next(iter(shrinking[1].state_dict())) in texts
    assert "script" not in dict(tags) and all(x.get("src", "data:").startswith("data:") for _, x in tags)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"", "holds no drift.pt"),
        ("drift.pt", b"PK\x03\x04", "drift.pt is missing or damaged"),
        ("drift.pt", {"format": 1, "names": ["a"]}, "no list of sizes"),
        ("drift.pt", {"format": 2}, "Upgrade"),
        ("drift.pt", Linear(), "UnpicklingError"),
        ("0_9000_abserr.pkl", torch.ones(3), "0_9000_abserr.pkl is missing or damaged (not a table"),
        ("0_9000_abserr.pkl", torch.ones(256, 256), "0_9000_relerr.pkl is missing"),
    ],
    ids=range(7),
)
def test_an_empty_folder_or_a_damaged_file_is_named(name, content, message, tmp_path, capsys):
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else torch.save(
        content, tmp_path / name
    )
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path)])
    error = capsys.readouterr().err
    assert message in error and str(tmp_path) in error


def test_what_cannot_be_observed_is_refused(tmp_path):
    model = bag([(10,)])
    with pytest.raises(TypeError, match="not SGD"):
        observe(torch.optim.SGD(model.parameters()), model, tmp_path)
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        observe(torch.optim.Adam(make_params()), model, tmp_path)
