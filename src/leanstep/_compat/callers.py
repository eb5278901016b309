"""Find a framework among the callers of a constructor, when the arguments do not reveal it."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames_in(module_name: str) -> Iterator[FrameType]:
    """The running functions of this module, the innermost first. The module is never imported."""
    module = sys.modules.get(module_name)
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_globals is vars(module):
            yield frame
        frame = frame.f_back


def caller_variables(module_name: str, function_name: str) -> dict[str, Any]:
    """The local variables of this function if it is among our callers, or else an empty dict."""
    frames = frames_in(module_name)
    return next((dict(frame.f_locals) for frame in frames if frame.f_code.co_name == function_name), {})
