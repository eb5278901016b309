"""Find a framework among the callers of a constructor, where it passes on no sign of itself."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType


def frames_in(module_name: str) -> Iterator[FrameType]:
    """The running functions of this module, the innermost first. The module is never imported."""
    module = sys.modules.get(module_name)
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_globals is vars(module):
            yield frame
        frame = frame.f_back
