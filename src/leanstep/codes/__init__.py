"""How state is stored, in plain torch. The kernels are tested against these definitions."""

from leanstep.codes.base import BLOCK, LIMIT, Code
from leanstep.codes.layout import Layout

__all__ = ["BLOCK", "LIMIT", "Code", "Layout"]
