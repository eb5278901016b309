"""`leanstep compare`."""

import math

import pytest
from helpers import run_python

from leanstep.cli import corpus, main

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
