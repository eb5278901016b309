"""Find and open a checkpoint's file without running any of its code. A ValueError says what is wrong."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from leanstep.checkpoint import torchao

_NAMES = "optimizer.pt", "optimizer.bin"
"""What Trainer and Accelerate call the optimizer's file."""

_CURE = "Copy it again, or use an earlier checkpoint."

_ZIP = b"PK\x03\x04"
_PICKLED_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""Near the start of a file in the format that torch.save had before it used ZIP."""

_OTHER_FORMATS = {
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it first.",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`.",
    rb".{4}\0{4}\{": "is a safetensors file, which holds weights. Give the optimizer's file.",
}


def locate(path: Path) -> Path:
    """The file itself, or the optimizer's file in a trainer's checkpoint folder."""
    if not path.is_dir():
        return path
    for file in (path / name for name in _NAMES):
        if os.path.lexists(file):
            return file
    if any(path.glob("global_step*")) or any(path.glob("optimizer*/.metadata")) or any(path.glob("*.distcp")):
        raise ValueError(
            f"{path} holds the shards of a distributed checkpoint. Gather them into one file first, as "
            "torch.distributed.checkpoint.format_utils does."
        )
    if checkpoints := sorted(path.glob("checkpoint-*"), key=lambda x: (len(x.name), x.name)):
        raise ValueError(f"{path} is the folder of a run. Give one checkpoint, such as {checkpoints[-1]}.")
    raise ValueError(
        f"{path} has no {' or '.join(_NAMES)}. Give the optimizer's file, or a checkpoint that was saved "
        "without save_only_model."
    )


def load(file: Path) -> Any:
    """What the file holds. Its tensors are on the CPU and, where possible, mapped from the disk."""
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} is not a regular file. Save the checkpoint to one first.")
    with file.open("rb") as stream:
        head = stream.read(32)
    is_zip = bool(head) and _ZIP.startswith(head[:4])
    if not (is_zip or _PICKLED_MAGIC_NUMBER in head):
        raise ValueError(f"{file} {_what_else(head)}")
    try:
        problem = _problem_in_archive(file) if is_zip else None
        if problem is None:
            with torch.serialization.safe_globals(torchao.STAND_INS), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the pickle protocol of a file that then fails anyway
                return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # a damaged file fails with any type of exception
        problem = _why_not_loaded(error)
    raise ValueError(f"{file} {problem}")


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty. The job may have stopped while it saved, so use an earlier checkpoint."
    for pattern, problem in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return problem
    return f"was not written by torch.save: it begins with {head[:12]!r}. Give the optimizer's file."


def _problem_in_archive(file: Path) -> str | None:
    """torch.load skips the checksums, and a conversion would give damaged data new ones."""
    if not zipfile.is_zipfile(file):
        return f"is truncated: after its {file.stat().st_size:,} bytes the index is missing. {_CURE}"
    with zipfile.ZipFile(file) as archive:
        if not any(name.endswith("data.pkl") for name in archive.namelist()):
            return "is a ZIP archive that torch.save did not write. Unpack it first."
        has_checksums = any(entry.CRC for entry in archive.infolist())  # torch.save can leave them out
        damaged = archive.testzip() if has_checksums else None
    return damaged and f"is damaged: the checksum of {damaged} is wrong. {_CURE}"


def _why_not_loaded(error: Exception) -> str:
    if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
        return (
            f"holds {refused[1]}, which weights_only=True refuses because loading it could run code. Give a "
            "file with an optimizer's state_dict(), not with the optimizer or other objects."
        )
    return f"is damaged or truncated ({type(error).__name__}). {_CURE}"


def _search(value: Any, place: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and {"state", "param_groups"} <= value.keys():
        yield place, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _search(item, f"{place}[{key!r}]", depth - 1)


def state_dicts(content: Any, file: Path) -> dict[str, dict[str, Any]]:
    """The optimizers' state dicts in a file's content, by their place, such as "['optimizer']" or ""."""
    found = dict(_search(content, "", depth=3))
    if not found:
        keys = f" with the keys {list(content)!r:.100}" if isinstance(content, Mapping) else ""
        raise ValueError(
            f"{file} holds a {type(content).__name__}{keys}, and no optimizer's 'state' and 'param_groups'. "
            "Give the optimizer's file."
        )
    return found
