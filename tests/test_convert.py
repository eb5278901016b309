"""`leanstep convert` needs no model, and gives what the optimizer itself would."""

import copy
import errno
import itertools
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from catalog import ENTRIES
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    make_params,
    oracle,
    params_of,
    start_of,
    train,
    travel_error,
)
from test_imports import real_torchao
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep
from leanstep import bnb
from leanstep.cli import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(content, target, *options):
    torch.save(content, "in.pt")
    main(["convert", "in.pt", "out.pt", "--to", target, *map(str, options)])
    return torch.load("out.pt", weights_only=True)


def refusal(capsys, *words):
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    with pytest.raises(SystemExit) as stopped:
        main(["convert", *words])
    assert stopped.value.code == 2
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
    return capsys.readouterr().err


def assert_same_checkpoint(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    assert_identical(actual["state"], expected["state"])


@pytest.mark.parametrize("name", ENTRIES)
def test_ours_becomes_what_the_optimizer_saves_and_exports(name):
    params = make_params(dtype=torch.bfloat16)
    optimizer = train(ENTRIES[name].build(params, weight_rounding="compensated", backend="torch"), 2)
    saved = optimizer.state_dict()
    assert_same_checkpoint(convert(saved, "leanstep"), saved)
    if optimizer._exports_weights:
        with pytest.raises(SystemExit):
            convert(saved, "torch")
        return
    assert_same_checkpoint(convert(saved, "torch"), optimizer.export_state_dict("torch"))
    if name in ("AdamW", "AdamW 4-bit", "Lion", "AdEMAMix", "RMSprop"):
        assert_same_checkpoint(convert(saved, "bitsandbytes"), optimizer.export_state_dict("bitsandbytes"))
    converted = convert(saved, "leanstep", "--state-bits", 16)
    optimizer.param_groups[0]["state_bits"] = 16
    assert_same_checkpoint(converted, optimizer.state_dict())


@pytest.mark.parametrize(
    "build",
    [
        lambda params: leanstep.SM3(params, momentum=0.9, state_bits=8),
        lambda params: leanstep.AdamW(params, checkpoint_form="decoded"),
        lambda params: leanstep.AdamW(clone(params, torch.float64), state_bits=32),
        lambda params: bnb.optim.Adam8bit(params, percentile_clipping=5, block_wise=False),
    ],
    ids=["accumulators", "decoded", "float64", "bitsandbytes-options"],
)
@pytest.mark.filterwarnings("ignore:.*torch back end")
def test_unusual_state_comes_through_unchanged(build):
    saved = train(build(make_params()), 2).state_dict()
    assert_same_checkpoint(convert(saved, "leanstep"), saved)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop centered", "Adagrad"])
def test_torchs_becomes_what_a_load_gives(name):
    entry = ENTRIES[name]
    theirs = train(entry.build_reference(make_params()), 2)
    direct, converted = (entry.cls(make_params(), max_grad_norm=5.0, weight_rounding="nearest") for _ in "ab")
    direct.load_state_dict(theirs.state_dict())
    converted.load_state_dict(convert(theirs.state_dict(), "leanstep"))
    assert_same_run(converted, direct)
    assert_same_checkpoint(converted.state_dict(), direct.state_dict())
    assert converted.param_groups[0]["max_grad_norm"] == 5.0


@pytest.mark.parametrize("name", ["AdamW", "AdEMAMix", "Lion", "SGD", "RMSprop", "Adagrad"])
def test_bitsandbytes_is_decoded_exactly(name):
    case = (oracle("bnb_main")["cases"] | oracle("bnb_family")["cases"])[f"{name}8bit"]
    direct, converted = (getattr(leanstep, name)(start_of(case, step=12), state_bits=32) for _ in "ab")
    direct.load_state_dict(case["state_dict"])
    for options in (["torch"], ["leanstep", "--state-bits", 32]):
        converted.load_state_dict(convert(case["state_dict"], *options))
        assert_same_checkpoint(converted.export_state_dict("torch"), direct.export_state_dict("torch"))


@pytest.mark.parametrize(("name", "bits"), [("AdamW8bit", 8), ("AdamW4bit", 4)])
def test_torchao(name, bits):
    theirs = real_torchao(name)
    start = clone(params_of(theirs))
    saved = theirs.state_dict()
    assert convert(saved, "leanstep")["param_groups"][0]["state_bits"] == bits
    resumed = torch.optim.AdamW(clone(start), foreach=True)
    resumed.load_state_dict(convert(saved, "torch"))
    assert type(resumed.param_groups[0]["lr"]) is float
    with torch.compiler.set_stance("force_eager"):
        train(theirs, 1, first=6)
    assert travel_error(params_of(train(resumed, 1, first=6)), params_of(theirs), start) < 1e-4


def test_flashoptims_adam_stays_adam_although_it_is_taken_for_adamw():
    case = oracle("flashoptim")["Adam decoded"]
    for target, cls in {"torch": torch.optim.Adam, "leanstep": leanstep.Adam}.items():
        resumed = cls(clone(case["weights"]))
        resumed.load_state_dict(convert(case["state_dict"], target))
        assert "quantize" not in resumed.param_groups[0]
        train(resumed, 1, first=6)
        assert travel_error(params_of(resumed), case["next_weights"], case["weights"]) < 1e-4


def test_names_wrappers_keys_and_the_rest_of_the_file_stay(capsys):
    params = make_params([(64, 64), *[(3,)] * 150])
    named = [(f"layer{index}", param) for index, param in enumerate(params)]
    optimizer = train(leanstep.AdamW([{"params": named[:100]}, {"params": named[100:], "lr": 0.5}]), 1)
    optimizer.state[params[1]]["slow"] = torch.ones(3)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"] = {f"layer{index}": state for index, state in saved["state"].items()}
    saved["state"]["counter"] = 7
    del saved["state"]["layer2"]
    for group in saved["param_groups"]:
        group["params"] = group["param_names"]

    converted = convert({"model": params[0], "optimizer": saved, "epoch": 3}, "leanstep")
    assert_same_checkpoint(converted.pop("optimizer"), saved)
    assert_identical(converted, {"model": params[0], "epoch": 3})
    progress = capsys.readouterr().err
    assert "150/150" in progress
    assert "Writing" in progress


class FloatBytes(TorchDispatchMode):
    """Notes the largest tensor of floats that any operation makes."""

    largest = 0

    def __torch_dispatch__(self, function, types, values=(), keywords=None):
        result = function(*values, **(keywords or {}))
        is_made = isinstance(result, torch.Tensor) and not (function.is_view or function._schema.is_mutable)
        if is_made and result.is_floating_point():
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("words", [["leanstep", "--state-bits", "4"], ["bitsandbytes"], ["torch"]], ids=str)
def test_only_an_export_to_torch_makes_floats_of_a_whole_tensor(words):
    (param,) = make_params([(1024, 1024)])
    torch.save(train(torch.optim.AdamW([param]), 1).state_dict(), "in.pt")
    with FloatBytes() as floats:
        main(["convert", "in.pt", "out.pt", "--to", *words])
    assert floats.largest == param.nbytes if words == ["torch"] else floats.largest <= param.nbytes / 4


def test_a_trainers_run_switches_to_us_and_back(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes")
    from tiny_training import MIDDLE, deviation, saved_optimizer, tiny_arguments, tiny_trainer
    from tiny_training import train as train_with

    from leanstep.integrations.transformers import optimizer_for

    train_with("theirs", "adamw_8bit")
    main(["convert", f"theirs/{MIDDLE}", "for-leanstep", "--to", "leanstep"])
    assert sorted(os.listdir("for-leanstep")) == sorted(os.listdir(f"theirs/{MIDDLE}"))
    embedding, attention, *_ = saved_optimizer(tmp_path / "for-leanstep")["state"].values()
    assert (embedding["exp_avg"].itemsize, attention["exp_avg"].itemsize) == (4, 1)

    for folder, checkpoint in {"resumed": "for-leanstep", "ours": None}.items():
        arguments = tiny_arguments(folder, optim="adamw_8bit")
        tiny_trainer(arguments, optimizer_cls_and_kwargs=optimizer_for(arguments)).train(checkpoint)
    assert deviation(tmp_path / "resumed", tmp_path / "theirs") < 0.05

    for library, optim in {"torch": "adamw_torch_fused", "bitsandbytes": "adamw_8bit"}.items():
        main(["convert", f"ours/{MIDDLE}", f"for-{library}", "--to", library])
        assert type(train_with(library, optim, f"for-{library}")).__module__.startswith(f"{library}.")
        assert deviation(tmp_path / library, tmp_path / "ours") < 0.05

    main(["convert", f"ours/{MIDDLE}", "alone.pt", "--to", "torch"])
    assert_same_checkpoint(torch.load("alone.pt"), saved_optimizer(tmp_path / "for-torch"))


@pytest.fixture
def checkpoint():
    """The folder "run", with a checkpoint of AdamW that has amsgrad."""
    saved = train(leanstep.AdamW(make_params(), amsgrad=True, backend="torch"), 1).state_dict()
    Path("run").mkdir()
    Path("run/scheduler.pt").write_text("the schedule")
    torch.save(saved, "run/optimizer.pt")
    return saved


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run/optimizer.pt run/../run/optimizer.pt", "would change the input"),
        ("run/optimizer.pt symbolic.pt", "would change the input"),
        ("run/optimizer.pt hard.pt", "would change the input"),
        ("run run", "would change the input"),
        ("run run/scheduler.pt", "would change the input"),
        ("run run/converted", "would change the input"),
        ("run other", "other exists already"),
        ("run/optimizer.pt other", "other is not a regular file"),
        ("run nowhere/out.pt", "There is no folder nowhere"),
        ("run out --state-bits 8", "torch has no state of 8 bits"),
        ("run out --to bitsandbytes --state-bits 4", "give 8 or 32"),
        ("run out --to leanstep --state-bits 4", "state_bits=4 has no code for amsgrad"),
        ("run out --to bitsandbytes", "would go on without amsgrad"),
        ("run out --optimizer Lyon", "Did you mean Lion?"),
        ("run out --optimizer Adagrad", "lacks 'sum'"),
    ],
)
def test_a_refusal_changes_nothing(words, message, checkpoint, capsys):
    os.symlink("run/optimizer.pt", "symbolic.pt")
    os.link("run/optimizer.pt", "hard.pt")
    Path("other/kept").mkdir(parents=True)
    assert message in refusal(capsys, "--to", "torch", *words.split())


def test_state_that_cannot_go_on_is_refused(checkpoint, capsys):
    checkpoint["state"][2]["exp_avg"][0] = torch.nan
    torch.save(checkpoint, "diverged.pt")
    assert "parameter 2 of group 0 has NaN" in refusal(capsys, "diverged.pt", "out.pt", "--to", "torch")

    torch.save(train(torch.optim.Adamax(make_params()), 1).state_dict(), "adamax.pt")
    assert "No optimizer of leanstep has" in refusal(capsys, "adamax.pt", "out.pt", "--to", "torch")

    flat = oracle("format_3")["AdamW 4-bit"]["state_dict"]
    del flat["state"][0]["weight_residual"]
    torch.save(flat, "flat.pt")
    assert "does not record the parameters' shapes" in refusal(capsys, "flat.pt", "out.pt", "--to", "torch")


def test_the_algorithm_can_be_named():
    """bitsandbytes' SGD with dampening has the keys of its Lion."""
    saved = oracle("bnb_family")["cases"]["SGD32bit"]["state_dict"]
    saved["param_groups"][0]["betas"] = (0.9, 0.5)
    assert "exp_avg" in convert(saved, "torch")["state"][0]
    converted = convert(saved, "torch", "--optimizer", "SGD")
    assert "momentum_buffer" in converted["state"][0]
    assert converted["param_groups"][0]["dampening"] == 0.5


@pytest.mark.parametrize("out", ["earlier.pt", "folder"])
def test_a_full_disk_leaves_nothing_behind(out, checkpoint, capsys):
    resource = pytest.importorskip("resource")
    Path("earlier.pt").write_text("an earlier output")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        save = torch.save

        def save_little(*values):
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
            try:
                save(*values)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        patch.setattr(torch, "save", save_little)
        assert os.strerror(errno.EFBIG) in refusal(capsys, "run", out, "--to", "torch")


@pytest.fixture
def interruptible():
    """A job that a shell has started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("turn", [1, 9])
@pytest.mark.parametrize("out", ["out.pt", "folder"])
def test_a_signal_leaves_nothing_behind(out, turn, number, checkpoint, interruptible, monkeypatch):
    def save(content, stream, original=torch.save):
        turns = itertools.count(1)

        def write(data):
            if next(turns) == turn:
                signal.raise_signal(number)
            return stream.write(data)

        original(content, SimpleNamespace(write=write, flush=stream.flush))

    monkeypatch.setattr(torch, "save", save)
    before = os.listdir(), signal.getsignal(number)
    with pytest.raises(SystemExit) as ended:
        main(["convert", "run", out, "--to", "torch"])
    assert ended.value.code == 128 + number
    assert (os.listdir(), signal.getsignal(number)) == before
