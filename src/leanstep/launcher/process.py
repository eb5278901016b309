"""Run a command as if it had been started in our place: same streams, same signals, same exit status."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

_FORWARDED = {"SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM"}
_FROM_KEYBOARD = {"SIGINT", "SIGQUIT"}


def _is_in_foreground() -> bool:
    """Whether keys such as Ctrl-C signal this process, and so the command too."""
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's status, which is negative if a signal ended it. OSError means that it did not start."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: Any) -> None:
        if child is None:
            early.append(number)
        # A second Ctrl-C would cut short the checkpoint that a trainer saves at the first.
        elif not (signal.Signals(number).name in _FROM_KEYBOARD and _is_in_foreground()):
            child.send_signal(number)

    # A signal that is ignored, as under nohup, stays ignored, and the command inherits that.
    signals = [x for x in signal.Signals if x.name in _FORWARDED and signal.getsignal(x) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in signals}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        for pending in early:
            child.send_signal(pending)
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def exit_with(status: int) -> NoReturn:
    """End this process as the command ended. A shell stops a loop only if Ctrl-C has killed its child."""
    if status >= 0:
        sys.exit(status)
    import resource  # Windows has neither this module nor negative statuses

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would overwrite the command's
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    sys.exit(128 - status)  # a container's first process survives its own signals
