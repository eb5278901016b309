"""How state is stored, in plain torch. The kernels are tested against these definitions."""

from leanstep.codecs.base import BLOCK, LIMIT, Codec
from leanstep.state.layout import Layout

__all__ = ["BLOCK", "LIMIT", "Codec", "Layout"]
