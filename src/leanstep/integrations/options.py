"""Read an optimizer's keyword arguments as people write them on a command line or in a configuration."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

TRAINERS_OWN = {"lr": "learning_rate", "weight_decay": "weight_decay"}
"""The options that trainers write into their groups and schedules, and TrainingArguments' names for them."""


def parse_options(assignments: Iterable[str]) -> dict[str, Any]:
    """Options from texts of the form key=value."""
    pairs = []
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        if not (key.strip() and value.strip()):
            raise ValueError(f"{assignment!r} is not of the form key=value. Write it as in state_bits=4.")
        pairs.append((key, _literal(value.strip())))
    return clean_options(pairs)


def _literal(text: str) -> Any:
    """The value of a Python literal. Anything else is a string, which so needs no quotes."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return text


def clean_options(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The options under their keywords: "State-Bits" becomes "state_bits"."""
    options = {}
    for key, value in pairs:
        name = key.strip().lower().replace("-", "_")
        if name in options:
            raise ValueError(f"{name} is given twice. Keep one.")
        options[name] = value
    return options


def refuse_trainers_own(options: Mapping[str, Any]) -> None:
    """Raise ValueError for an option that the trainer's groups would override."""
    for name, theirs in TRAINERS_OWN.items():
        if name in options:
            raise ValueError(f"{name} comes from the trainer. Set the trainer's own {theirs} instead.")
