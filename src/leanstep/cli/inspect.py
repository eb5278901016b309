"""`leanstep inspect`: say what an optimizer's checkpoint holds."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from leanstep.checkpoint import FORMAT_KEY, files, survey
from leanstep.cli.saved import Saved, as_usage_errors, find_reader
from leanstep.codecs import BLOCK
from leanstep.integrations.choice import public_name
from leanstep.state import tensors
from leanstep.state.layout import spans
from leanstep.state.schema import local_real_view
from leanstep.state.stored import StateError, StoredState

SUMMARY = "Say what an optimizer's checkpoint holds: library, algorithm, step, widths, bytes and NaNs."

_COLUMNS = "Tensors", "Values", "Not finite"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a file, or a Trainer checkpoint's folder")


def run(arguments: argparse.Namespace) -> None:
    with as_usage_errors():
        file = files.locate(arguments.file)
        found = files.state_dicts(files.load(file), file)
        print("\n\n".join(_describe(Saved(state_dict, file, place)) for place, state_dict in found.items()))


def _describe(saved: Saved) -> str:
    with saved.naming():
        cls = find_reader(saved)
        parsed = list(saved.parse(saved.build(cls), saved.states)) if cls else [None] * len(saved.states)
    facts = {
        "File": saved.name,
        "Library": _library(saved),
        "Algorithm": _algorithm(saved, cls),
        "Step": _range([state.get("step") for _, _, state in saved.states]),
        "Learning rate": _range([group.get("lr") for group in saved.groups]),
        "Groups": len(saved.groups),
        "Tensors": f"{len(saved.params):,}, of which {len(saved.states):,} have state",
        "State": _size(saved) if cls else f"{survey.count_bytes(saved.state_dict):,} bytes",
    }
    keys = (key for _, key, _ in saved.states)
    errors = [(key, x) for key, x in zip(keys, parsed, strict=True) if isinstance(x, StateError)]
    if errors:
        key, error = errors[0]
        facts["Unreadable"] = f"{len(errors):,} of the tensors. The state of parameter {key!r} {error}"
    lines = [f"{name:<15}{value}" for name, value in facts.items()]
    return "\n".join([*lines, *_table(saved, parsed)])


def _size(saved: Saved) -> str:
    total = survey.count_bytes(saved.state_dict)
    count = sum(saved.params[key].numel() for _, key, _ in saved.states)
    if count <= len(saved.states):  # as for SGD without momentum, whose state does not show a shape
        return f"{total:,} bytes"
    return f"{total:,} bytes, {total / count:.2f} for each of {count:,} parameters"


def _library(saved: Saved) -> str:
    if saved.library == "leanstep":
        return f"leanstep, format {saved.groups[0][FORMAT_KEY]}, {saved.forms[0].kind}"
    return "torch, or one that saves as it does" if saved.library == "torch" else saved.library


def _algorithm(saved: Saved, cls: Any) -> str:
    if cls is None:
        return "none that leanstep has"
    return public_name(cls) if saved.library == "leanstep" else f"{cls.__name__}, judging by its keys"


def _range(values: Collection[Any]) -> str:
    singles = (x.item() if tensors.is_plain(x) and x.numel() == 1 else x for x in values)
    numbers = sorted(x for x in singles if isinstance(x, int | float))
    ends = (f"{x:,.0f}" if x >= 1 and x % 1 == 0 else f"{x:g}" for x in numbers[:1] + numbers[-1:])
    return " to ".join(dict.fromkeys(ends)) or "not recorded"


def _table(saved: Saved, parsed: list[Any]) -> list[str]:
    """A row for each key at each width."""
    rows: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    progress = tqdm(saved.states, "Reading", unit=" tensors", delay=2, leave=False)
    for (_, key, state), found in zip(progress, parsed, strict=True):
        counts = _count_decoded(found, saved.params[key]) if isinstance(found, StoredState) else _count(state)
        for name, bits, size, bad in counts:
            rows[name, bits].update(dict(zip(_COLUMNS, (1, size, bad), strict=True)))
    width = max((len(name) for name, _ in rows), default=0) + 2
    lines = ["", f"{'Key':<{width}}Bits" + "".join(f"{column:>16}" for column in _COLUMNS)] if rows else []
    for (name, bits), row in sorted(rows.items()):
        lines.append(f"{name:<{width}}{bits:>4}" + "".join(f"{row[column]:>16,}" for column in _COLUMNS))
    return lines


def _count(state: survey.State) -> Iterator[tuple[str, int, int, int]]:
    """The key, the bits, the number of values and of non-finite values of each tensor, as it is stored."""
    for name, tensor in survey.tensors(state):
        if name != "step" and tensors.is_plain(tensor) and tensors.has_memory(tensor):
            flat = tensor.reshape(-1)
            wide = torch.float32 if flat.itemsize == 1 else flat.dtype  # float8 has no isfinite
            bad = sum(int((~flat[span].to(wide).isfinite()).sum()) for span in spans(flat))
            yield name, 8 * tensor.itemsize, len(flat), bad


def _count_decoded(found: StoredState, param: Tensor) -> Iterator[tuple[str, int, int, int]]:
    """As `_count`, but for the values that the codes stand for."""
    bad: Counter[str] = Counter()
    for span, values in found.read(param) if found.layout else ():
        for name in found.layout.codecs:
            bad[name] += int((~values[name].view(-1)[: span.stop - span.start].isfinite()).sum())
    for name, codec in found.layout.codecs.items():
        bits = 8 * found.tensors[name].itemsize * codec.codes_per_block // BLOCK
        yield name, bits, local_real_view(param).numel(), bad[name]
    yield from _count(found.arrays | found.extras)
