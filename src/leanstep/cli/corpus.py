"""Text to train on, split into training and held-out bytes."""

import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from leanstep.cli.errors import UsageError

SHORTEST = 5_000
LONGEST = 100_000_000
"""The limits on a user's text, in characters."""


def python_source() -> bytes:
    """The top-level modules of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not files:
        raise UsageError("this Python ships without its source, the default text. Pass --text FILE.")
    return b"".join(file.read_bytes() for file in files)


def read_text(path: Path) -> bytes:
    """A user's UTF-8 file, with uniform line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give --text a readable file.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if len(text) < SHORTEST:
        raise UsageError(f"{path} has {len(text):,} characters. Give a text of at least {SHORTEST:,}.")
    if len(text) > LONGEST:
        raise UsageError(f"{path} has over {LONGEST:,} characters. Give a part of it.")
    return text.encode()


class Corpus:
    """Bytes or tokens, of which the last tenth is held out."""

    def __init__(self, text: Sequence[int], device: torch.device) -> None:
        data = torch.from_numpy(np.array(memoryview(text) if isinstance(text, bytes) else text)).to(device)
        self.size = len(data)
        self._training, self._held_out = data.tensor_split([self.size * 9 // 10])

    def batches(self, size: int, context: int, seed: int) -> Iterator[Tensor]:
        """Random training windows, without end."""
        windows = self._training.unfold(0, context + 1, 1)
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield windows[torch.randint(len(windows), (size,), generator=generator)].long()

    def held_out(self, size: int, context: int) -> Tensor:
        """Evenly spaced held-out windows."""
        windows = self._held_out.unfold(0, context + 1, 1)
        return windows[torch.arange(size) * len(windows) // size].long()
