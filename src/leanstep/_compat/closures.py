"""The variables that a function shares with the functions around it."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any


def closure_readers(function: FunctionType) -> list[Callable[[], Any]]:
    """For each such variable, a function that gives its present value, or None while it has none."""
    return [functools.partial(_read, cell) for cell in function.__closure__ or ()]


def _read(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
