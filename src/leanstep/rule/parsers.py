"""Parsers for option values, which take them as people write them: "1e-4" from YAML, a list for a tuple.

Each takes the option's name and value, and returns the clean value or raises ValueError.
"""

import math
import os
from collections.abc import Callable, Iterable, Sized
from typing import Any

import torch
from torch import Tensor

Parser = Callable[[str, Any], Any]


def _refuse(name: str, value: Any, wanted: str) -> ValueError:
    return ValueError(f"{name} must be {wanted}, not {value!r:.80}.")


def finite(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise _refuse(name, value, "one finite number")
    return number


def non_negative(name: str, value: Any) -> float:
    if (number := finite(name, value)) < 0:
        raise _refuse(name, value, "0 or more")
    return number


def positive(name: str, value: Any) -> float:
    if (number := finite(name, value)) <= 0:
        raise _refuse(name, value, "above 0, or None to turn it off")
    return number


def above_zero(name: str, value: Any) -> float:
    if (number := finite(name, value)) <= 0:
        raise _refuse(name, value, "above 0")
    return number


def fraction(name: str, value: Any) -> float:
    if not 0 <= (number := finite(name, value)) < 1:
        raise _refuse(name, value, "at least 0 and below 1")
    return number


def count(name: str, value: Any) -> int:
    if not (number := non_negative(name, value)).is_integer():
        raise _refuse(name, value, "a whole number")
    return int(number)


def rate(name: str, value: Any) -> float | Tensor:
    """A learning rate. A tensor stays unread, since that would wait for its device.

    The sign is checked only at construction: a schedule may end a rounding error below zero.
    """
    if not isinstance(value, Tensor):
        return finite(name, value)
    if value.numel() != 1 or value.is_complex() or value.is_meta or value.layout != torch.strided:
        raise _refuse(name, value, "a number, or a real tensor with one element")
    return value


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    word = str(value).strip().lower()
    if word not in ("true", "1", "false", "0", "none"):
        raise _refuse(name, value, "True or False")
    return word in ("true", "1")


def folder(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise _refuse(name, value, "the path of a folder")
    return os.path.abspath(os.path.expanduser(value))


def optional(parse: Parser) -> Parser:
    """Also take None."""

    def parse_optional(name: str, value: Any) -> Any:
        absent = value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
        return None if absent else parse(name, value)

    return parse_optional


def one_of(*choices: str | int) -> Parser:
    """Take one of these, in any letter case."""
    by_text = {str(choice): choice for choice in choices}

    def parse_choice(name: str, value: Any) -> str | int:
        choice = by_text.get(str(value).strip().lower().removesuffix(".0"))
        if choice is None:
            raise _refuse(name, value, f"one of {', '.join(map(repr, choices))}")
        return choice

    return parse_choice


def several(length: int, parse: Parser) -> Parser:
    """Take so many numbers, also as one string. Tensors among them stay, so they can change in place."""

    def parse_several(name: str, value: Any) -> tuple[float | Tensor, ...]:
        items = value.strip("()[] ").split(",") if isinstance(value, str) else value
        try:
            is_short = not isinstance(items, Sized) or len(items) == length  # a tensor may claim to be huge
            items = list(items) if isinstance(items, Iterable) and is_short else []
        except TypeError:  # a 0-dim tensor claims to be iterable
            items = []
        if len(items) != length:
            raise _refuse(name, value, f"{length} numbers")
        numbers = [parse(f"{name}[{index}]", item) for index, item in enumerate(items)]
        return tuple(a if isinstance(a, Tensor) else b for a, b in zip(items, numbers, strict=True))

    return parse_several


def unsupported(reason: str) -> Parser:
    """Take only False."""

    def parse_unsupported(name: str, value: Any) -> bool:
        if flag(name, value):
            raise ValueError(f"{name}=True is not supported: {reason}.")
        return False

    return parse_unsupported


def torch_hints(*names: str) -> dict[str, Parser]:
    """These arguments, which choose among torch's implementations, and `differentiable`."""
    hints: dict[str, Parser] = {"foreach": optional(flag), "fused": optional(flag), "capturable": flag}
    reason = "autograd cannot see through a fused step. Use torch.optim for that"
    return {name: hints[name] for name in names} | {"differentiable": unsupported(reason)}


any_bits = one_of(32, 16, 8, 4)


def wide_bits(name: str, value: Any) -> str | int:
    """The width of state that has no 4-bit codec."""
    if str(value).strip().removesuffix(".0") == "4":
        raise ValueError(
            f"{name} cannot be 4 here: only Adam and AdamW have a 4-bit codec, as has FairseqAdam. Use 8."
        )
    return one_of(32, 16, 8)(name, value)
