"""`leanstep run` checks its options, and is otherwise invisible to the command."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from launching import bare_python, launch, launcher_lines

from leanstep.cli import main
from leanstep.launcher import supervisor
from leanstep.launcher.settings import Settings

SUPERVISOR = [sys.executable, "-S", supervisor.__file__]
"""What `leanstep run` becomes once it has checked its options. It starts without importing torch."""
WITHOUT_SIGWAITINFO = [
    sys.executable,
    "-c",
    "import runpy, signal; del signal.sigwaitinfo; "
    f"runpy.run_path({supervisor.__file__!r}, run_name='__main__')",
]
"""The supervisor as on macOS."""

COUNT_SIGNALS = """
import signal, sys
awaited = {int(sys.argv[1]), signal.SIGALRM}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
assert signal.sigtimedwait(awaited, 60).si_signo != signal.SIGALRM
print("received", flush=True)
count = 1
while signal.sigtimedwait(awaited, 60).si_signo != signal.SIGALRM:
    count += 1
sys.exit(40 + count)
"""
"""Exits at SIGALRM, with 40 plus the number of times that it got the other signal."""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--optimizer", "AdamWW"], "Did you mean AdamW?"),
        (["--optimizer", "parameter_groups"], "has no optimizer 'parameter_groups'"),
        (["--set", "state_bits"], "not of the form key=value"),
        (["--set", "state_bits="], "not of the form key=value"),
        (["--set", "state_bits=5"], "state_bits must be one of"),
        (["--set", "state_bit=4"], "Did you mean 'state_bits'?"),
        (["--set", "lr=-1"], "lr must be"),
        (["--set", "eps=1e-6", "--set", "EPS=1e-7"], "eps is given twice"),
        (["--optimizer", "Lion", "--set", "state_bits=4"], "state_bits"),
        (["--optimizer", "AdamW", "--set", "momentum=0.9"], "momentum"),
    ],
)
def test_a_bad_option_fails_before_the_command_starts(options, message, capsys, monkeypatch):
    monkeypatch.setattr(supervisor, "take_over", lambda *_: pytest.fail("the command started"))
    with pytest.raises(SystemExit) as stopped:
        main(["run", *options, "--", "true"])
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", [[], ["--"]])
def test_a_command_is_required(words, capsys):
    with pytest.raises(SystemExit):
        main(["run", *words])
    assert "give a command" in capsys.readouterr().err


def test_the_command_sees_what_it_would_see_alone(tmp_path, monkeypatch):
    library = tmp_path / "library"
    library.mkdir()
    (library / "sitecustomize.py").write_text("OWNER = 'user'")
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(library))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    describe = """
        import json, os, signal, sitecustomize, sys
        heavy = sorted({"torch", "leanstep", "numpy"} & sys.modules.keys())
        blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        seen = [sys.argv[1:], sys.stdin.read(), sys.path, sitecustomize.OWNER, heavy, blocked]
        print(json.dumps([seen, dict(os.environ)]))
        print("libtorch" in open(f"/proc/{os.getppid()}/maps").read(), file=sys.stderr)
        sys.exit(7)
    """
    command = [sys.executable, "-c", textwrap.dedent(describe), "$HOME; *", "--set", "--", "", "é"]
    variables = {"HF_HUB_OFFLINE": "1"}
    alone = subprocess.run(command, input="in", capture_output=True, text=True, env=os.environ | variables)
    done = launch("--", *command, input="in")

    expected, expected_environment = json.loads(alone.stdout)
    seen, environment = json.loads(done.stdout)
    assert seen == expected
    assert seen[3:5] == ["user", []]
    changed = {name for name, _ in environment.items() ^ expected_environment.items()}
    assert changed == {"PYTHONPATH", "LEANSTEP_RUN", "LEANSTEP_RUN_MARKER"}
    assert done.returncode == 7
    assert (
        done.stderr == "False\nleanstep run: warning: no optimizer was replaced before the command failed.\n"
    )
    assert not list(temporary.glob("leanstep*"))


def supervised(*command, **options):
    return subprocess.run([*SUPERVISOR, *map(str, command)], capture_output=True, text=True, **options)


def test_a_warning_says_that_nothing_was_replaced():
    done = supervised("true")
    assert (done.returncode, done.stdout) == (0, "")
    (line,) = launcher_lines(done)
    assert line.startswith("warning: no optimizer was replaced. Name")


@pytest.mark.parametrize(("program", "status"), [("python train.py", 127), (__file__, 126)])
def test_a_command_that_cannot_start(program, status):
    done = supervised(program)
    assert done.returncode == status
    (line,) = launcher_lines(done)
    assert line.startswith(f"cannot start {program!r}")


def test_open_files_are_passed_on_and_a_closed_pipe_keeps_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(tmp_path / "log", "w") as log, open(writer, "w") as closed:
        command = [sys.executable, "-c", f"import os; os.write({log.fileno()}, b'kept'); exit(3)"]
        status = subprocess.call([*SUPERVISOR, *command], pass_fds=[log.fileno()], stderr=closed)
    assert status == 3
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL", "SIGSEGV", "SIGPIPE"])
def test_the_signal_that_ends_the_command_ends_the_launcher(name, tmp_path):
    number = int(signal.Signals[name])
    done = supervised(
        *("sh", "-c", f"ulimit -c 0; kill -{number} $$"),
        env={**os.environ, "TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    assert done.returncode == -number
    assert not list(tmp_path.iterdir())


def count_received(start, number, send, **options):
    """How often the command gets the signal that `send(launcher)` sends once."""
    command = [*start, sys.executable, "-c", COUNT_SIGNALS, str(int(number))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        send(launcher)
        assert launcher.stdout.readline() == "received\n"
        launcher.send_signal(signal.SIGALRM)
        return launcher.wait(60) - 40


@pytest.mark.parametrize("name", ["SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_reaches_the_command(name):
    number = signal.Signals[name]
    assert count_received(SUPERVISOR, number, lambda launcher: launcher.send_signal(number)) == 1


def is_ignoring(pid, number):
    (mask,) = re.findall(r"SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    return bool(int(mask, 16) >> (number - 1) & 1)


def test_a_signal_reaches_the_command_without_sigwaitinfo():
    def terminate(launcher):
        # The last thing that it does before it waits is to ignore the keyboard's signals.
        while not is_ignoring(launcher.pid, signal.SIGINT):
            time.sleep(0.01)
        launcher.terminate()

    assert count_received(WITHOUT_SIGWAITINFO, signal.SIGTERM, terminate) == 1


@pytest.mark.parametrize(
    ("sender", "prefix"),
    [("keyboard", []), ("process", []), ("keyboard", ["setsid"])],
    ids=["keyboard", "process", "command-has-left-the-terminal"],
)
def test_in_a_terminal_an_interrupt_arrives_once(sender, prefix):
    def interrupt(launcher):
        if sender == "keyboard":
            # The launcher waits, since two signals that are pending together count as one.
            launcher.send_signal(signal.SIGSTOP)
            os.write(keyboard, b"\x03")
            time.sleep(0.2)
            launcher.send_signal(signal.SIGCONT)
        else:
            launcher.send_signal(signal.SIGINT)

    keyboard, terminal = pty.openpty()
    start = ["setsid", "--ctty", *SUPERVISOR, *prefix]
    try:
        count = count_received(start, signal.SIGINT, interrupt, stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert count == 1


def test_an_ignored_signal_stays_ignored():
    command = [sys.executable, "-c", "import signal; print(signal.getsignal(signal.SIGHUP).name)"]
    done = subprocess.run(["nohup", *SUPERVISOR, *command], capture_output=True, text=True)
    assert done.stdout == "SIG_IGN\n"


def test_a_python_without_leanstep_runs_until_it_needs_a_hook(tmp_path):
    python, packages = bare_python(tmp_path)
    (packages / "transformers").mkdir()
    (packages / "transformers" / "trainer.py").touch()
    source = """
        import contextlib
        with contextlib.suppress(ModuleNotFoundError):
            import bitsandbytes
        print("running")
        with contextlib.suppress(Exception):
            import transformers.trainer
        print("unhooked")
    """
    environment = Settings(None, []).added_to({})
    done = supervised(python, "-c", textwrap.dedent(source), env=environment)
    assert (done.returncode, done.stdout) == (1, "running\n")
    assert launcher_lines(done)[0].startswith(f"{python} cannot import leanstep")
