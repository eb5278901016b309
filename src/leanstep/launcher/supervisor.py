"""Run a command as if it had been started in our place: same streams, same signals, same exit status.

This file runs as a script with only the standard library, so that no torch stays in memory beside the
command, and no other thread takes a signal.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import NoReturn

MARKER_VARIABLE = "LEANSTEP_RUN_MARKER"
"""Holds the path of a file that a process of the command creates when it replaces an optimizer."""

_FORWARDED_NAMES = {"SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM"}
_FORWARDED = {number for number in signal.Signals if number.name in _FORWARDED_NAMES}
_KEYBOARD = {number for number in _FORWARDED if number.name in ("SIGINT", "SIGQUIT")}
"""A terminal sends these to the command itself. A second Ctrl-C would cut short a trainer's last save."""

_NOTHING_REPLACED = (
    "warning: no optimizer was replaced. Name a low-bit one in the trainer's settings, such as "
    "optim=adamw_8bit, or add --optimizer AdamW. The command must pass its environment on to Python, and "
    "not start it with -E, -I or -S."
)
_FAILED_EARLY = "warning: no optimizer was replaced before the command failed."


def take_over(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Turn this process into the command's supervisor."""
    if sys.platform == "win32":  # its exec returns to the shell at once
        _supervise(command, environment)
    os.execve(sys.executable, [sys.executable, "-S", __file__, *command], environment)


def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    run = _run_knowing_senders if hasattr(signal, "sigwaitinfo") else _run_with_handlers
    with tempfile.TemporaryDirectory(prefix="leanstep-run-") as folder:
        marker = os.path.join(folder, "replaced")
        try:
            status = run(command, {**environment, MARKER_VARIABLE: marker})
        except OSError as error:
            _say(
                f"cannot start {command[0]!r}: {error.strerror}. Give a program and then each argument as "
                "its own word, as in: leanstep run -- python train.py"
            )
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as shells do
        is_replaced = os.path.exists(marker)
    if not is_replaced:
        _say(_FAILED_EARLY if status else _NOTHING_REPLACED)
    _exit_with(status)


def _say(message: str) -> None:
    # The reader of a pipe may have gone, and that must not change the exit status.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"leanstep run: {message}\n"))


def _run_knowing_senders(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's status, which is negative if a signal ended it."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, it would never come
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = subprocess.Popen(
        command,
        env=environment,
        close_fds=False,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
    )
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        is_from_keyboard = received.si_code > 0 and received.si_signo in _KEYBOARD  # the kernel sent it
        has_it_already = is_from_keyboard and os.getpgid(child.pid) == os.getpgrp()
        if received.si_signo in _FORWARDED and not has_it_already:
            child.send_signal(received.si_signo)
    return child.returncode


def _run_with_handlers(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """For macOS and Windows, which do not say who sent a signal."""
    child = subprocess.Popen(command, env=environment, close_fds=False)
    for number in _FORWARDED - _KEYBOARD:
        signal.signal(number, lambda received, _: child.send_signal(received))
    for number in _KEYBOARD:
        signal.signal(number, signal.SIG_IGN)
    return child.wait()


def _exit_with(status: int) -> NoReturn:
    """End this process as the command ended. A shell stops a loop only if Ctrl-C has killed its child."""
    if status >= 0:
        sys.exit(status)
    import resource  # Windows has neither this module nor negative statuses

    number = -status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would overwrite the command's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    sys.exit(128 + number)  # a container's first process survives its own signals


if __name__ == "__main__":
    _supervise(sys.argv[1:], os.environ)
