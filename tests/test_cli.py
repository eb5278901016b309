"""`leanstep compare` and `leanstep check`."""

import json
import math

import pytest
import torch
from helpers import run_python

import leanstep
from leanstep.backends import self_check
from leanstep.cli import corpus, main, trials
from leanstep.integrations.choice import optimizer_classes

TEXT = "The naïve fox jumps over the lazy dog.\n" * 200


def table(output):
    return {
        line.split()[0]: line.split()[1:]
        for line in output.splitlines()
        if line.startswith(("torch", "leanstep"))
    }


def test_the_default_text_trains_and_plots(tmp_path):
    result = run_python(
        "-m", "leanstep", "compare", "--steps", 20, "--device", "CPU", "--plot", tmp_path / "a.PNG"
    )
    rows = table(result.stdout)
    assert float(rows["leanstep"][0]) < math.log(256) - 1.5
    assert float(rows["leanstep"][0]) == pytest.approx(float(rows["torch"][0]), abs=0.05)
    assert (rows["torch"][2], rows["leanstep"][2], rows["leanstep"][4]) == ("8.00", "2.05", "numba")
    assert "/20" in result.stderr
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")


def test_chosen_optimizers_on_a_users_text(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    main(
        [
            "compare",
            "--text",
            str(tmp_path / "text"),
            "--steps",
            "1",
            "--optimizers",
            "Leanstep-16,leanstep-32",
        ]
    )
    assert {name: row[2] for name, row in table(capsys.readouterr().out).items()} == {
        "leanstep-16": "4.01",
        "leanstep-32": "8.00",
    }


def test_sm3_learns_with_almost_no_state(capsys):
    main(["compare", "--steps", "20", "--optimizers", "sm3"])
    name, loss, _, per_parameter, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "sm3" and float(loss) < math.log(256) - 1 and float(per_parameter) < 0.1


def test_line_ends_and_a_byte_order_mark_change_nothing(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert corpus.read_text(tmp_path / "text") == TEXT.encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing", "cannot read missing"),
        ("--text .", "cannot read ."),
        ("--text short", "at least 5,000"),
        ("--text long", "over 10,000"),
        ("--text utf16", "Save it as UTF-8"),
        ("--steps 0", "from 1 to"),
        ("--steps many", "finite number"),
        ("--optimizers adamz", "no optimizer 'adamz'"),
        ("--device abacus", "cannot use the device"),
        ("--plot curves.doc", "End the name in"),
        ("--plot nowhere/curves.png", "folder that exists"),
    ],
)
def test_bad_input_gets_a_message_before_any_training(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "LONGEST", 10_000)
    for name, data in {"short": b"x", "long": b"x" * 10_001, "utf16": TEXT.encode("utf-16")}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments.split()])
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_passes_every_optimizer_at_every_width(device):
    result = run_python("-m", "leanstep", "check", "--device", device.upper(), "--json")
    report = json.loads(result.stdout)
    backend = {"cpu": "numba", "cuda": "triton"}[device]
    assert report["ok"] and report["backend"] == backend and report["versions"]["torch"] == torch.__version__
    assert {(check["ok"], check["backend"]) for check in report["checks"]} == {(True, backend)}
    names = {check["name"] for check in report["checks"]}
    classes = optimizer_classes(leanstep)
    assert {f"{name}, {bits} bits" for name in classes for bits in (32, 16, 8)} | {"AdamW, 4 bits"} <= names
    assert ({"CUDA graph replay", "Host offload"} <= names) == (device == "cuda")
    assert report["timing"]["ratio"] > 0 and f"/{len(names)}" in result.stderr


@pytest.fixture
def short_check(first_use, monkeypatch, capsys):
    """Runs the command's first trials on the CPU, and gives its status and output."""
    first = list(trials.trials(torch.device("cpu")))[:4]
    monkeypatch.setattr(trials, "trials", lambda _: first)
    monkeypatch.setattr(trials, "time_adamw", lambda _: trials.Timing(5000, 1.0, 4.0, 0.25))

    def run():
        try:
            main(["check", "--device", "cpu"])
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


def test_check_exits_with_1_where_a_step_is_slightly_wrong(short_check, monkeypatch):
    from leanstep.backends.cpu import NumbaRunner

    def run(runner, tensors, inputs, right=NumbaRunner.run):
        lr, *others = inputs.hyperparams
        return right(runner, tensors, inputs._replace(hyperparams=(1.01 * lr, *others)))

    monkeypatch.setattr(NumbaRunner, "run", run)
    status, output = short_check()
    assert (
        status == 1 and "FAILED: Mismatch: the weights differ" in output and "4 of 4 checks FAILED" in output
    )


def test_check_says_why_a_back_end_fell_back(short_check, monkeypatch):
    monkeypatch.setattr("leanstep.backends.cpu.load", lambda *_: 1 / 0)
    status, output = short_check()
    assert status == 0 and "Back end:  torch. The numba back end failed to load (ZeroDivisionError" in output


@pytest.mark.emulated(contract=True, perturb=3)
@pytest.mark.parametrize("is_right", [True, False])
def test_check_passes_triton_unless_a_kernel_fails_its_self_check(is_right, short_check, monkeypatch):
    monkeypatch.setattr("leanstep.backends._NATIVE", {"cpu": "triton"})
    if not is_right:
        monkeypatch.setattr(self_check, "differs", lambda *_: True)
    status, output = short_check()
    assert status == (not is_right) and ("Back end:  triton" in output) == is_right
    assert ("FAILED: a kernel failed its self-check" in output) != is_right


@pytest.mark.parametrize("device", ["cuda:99", "abacus", "meta"])
def test_check_refuses_a_device_that_does_not_exist(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", device])
    assert f"cannot use the device '{device}'" in capsys.readouterr().err
