"""How state is stored, in plain torch. The kernels are tested against these definitions."""

from leanstep.codecs.base import BLOCK, LIMIT, Codec

__all__ = ["BLOCK", "LIMIT", "Codec"]
