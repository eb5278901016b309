"""Slots that are relative to rounded values are stored one block late.

Such a slot's scale waits for its reference's codes, which wait for their own scale. The CPU would idle during
those two chains of single instructions, were the work of two blocks not interleaved.
"""

from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.llvm.vectors import Pointer, Value, when


class LateSlots:
    """The relative slots of a block, and of the one before it in the same piece."""

    def __init__(self, has_previous: Value, is_last: Value) -> None:
        self._has_previous = has_previous
        self._is_last = is_last
        self.current: list[CodecEmitter] = []
        self.previous: list[CodecEmitter] = []

    def add(self, emitter: CodecEmitter, previous_codes: Pointer) -> None:
        self.current.append(emitter)
        self.previous.append(emitter.for_previous_block(previous_codes))

    def plan_previous(self) -> None:
        with when(self._has_previous, likely=True):
            for emitter in self.previous:
                emitter.plan()

    def finish_previous(self) -> None:
        """This must come before the references are stored, which overwrites the buffers."""
        with when(self._has_previous, likely=True):
            for emitter in self.previous:
                emitter.finish()

    def finish_piece(self) -> None:
        """No block follows the last, so it stores its own slots."""
        with when(self._is_last):
            for emitter in self.current:
                emitter.plan()
                emitter.finish()
