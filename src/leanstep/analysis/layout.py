"""The report's tables, and its form for a terminal."""

import math
from collections.abc import Sequence

from leanstep.analysis import advice
from leanstep.analysis.saved import Drift, Tables

Rows = list[list[str]]
"""The first row is the header."""

_MOST_ROWS = 8


def _percent(value: float, signed: bool = False) -> str:
    return "-" if math.isnan(value) else f"{value:{'+' if signed else ''}.1%}"


def _factor(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}×"


def by_code(drift: Drift) -> Rows:
    errors = drift.overall_error().tolist()
    largest = drift.by_tensor("largest").nan_to_num(0.0).amax(1).tolist()
    frozen, zeroed = (drift.over_time(name)[-1].tolist() for name in ("frozen", "zeroed"))
    rows = [["code", "update error", "largest step", "frozen", "zeroed"]]
    for code, error, peak, *shares in zip(drift.codes, errors, largest, frozen, zeroed, strict=True):
        rows.append([code, _percent(error), _factor(peak), *map(_percent, shares)])
    return rows


def by_layer(drift: Drift, widths: Sequence[int]) -> Rows:
    """Each tensor's bits, and its error under each code."""
    errors = drift.by_tensor("error").T.tolist()
    lost = drift.lost_by_tensor().tolist()
    rows = [["tensor", "elements", "bits", *drift.codes, "lost to nearest"]]
    for k, measured in enumerate(drift.measured):
        bits = str(widths[k]) if measured else "-"
        rounding = _percent(lost[k]) if drift.halves[k] else "-"
        rows.append([drift.names[k], f"{drift.sizes[k]:,}", bits, *map(_percent, errors[k]), rounding])
    return rows if any(drift.halves) else [row[:-1] for row in rows]


def all_measures(drift: Drift, code: int) -> Rows:
    """Each tensor's measures under the code with this number."""
    columns = (drift.by_tensor(name)[code].tolist() for name in drift.measures)
    rows = [["tensor", "error", "bias", "largest step", "frozen", "zeroed"]]
    for name, error, bias, largest, *shares in zip(drift.names, *columns, strict=True):
        rows.append([name, _percent(error), _percent(bias, True), _factor(largest), *map(_percent, shares)])
    return rows


def mean_errors(tables: Tables) -> dict[str, list[float]]:
    """Each tensor's mean absolute error and mean relative error."""
    return {name: (x[:2].sum((1, 2)) / x[2].sum().clamp(min=1)).tolist() for name, x in tables.items()}


def by_table(tables: Tables) -> Rows:
    """AnalysisAdam's tensors, the largest error first."""
    rows = [["tensor", "mean absolute error", "mean relative error", "code pairs used"]]
    for name, (absolute, relative) in sorted(mean_errors(tables).items(), key=lambda item: -item[1][0]):
        used = float((tables[name][2] > 0).double().mean())
        rows.append([name, f"{absolute:.3g}", _percent(relative), _percent(used)])
    return rows


def _printable(text: str) -> str:
    """A name must not be able to send commands to the terminal."""
    return text if text.isprintable() else repr(text)


def _aligned(table: Rows) -> str:
    table = [list(map(_printable, row)) for row in table]
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in table)


def as_text(verdict: str, drift: Drift | None, widths: list[int], tables: Tables, notes: list[str]) -> str:
    parts = ["\n".join(map(_printable, [verdict, *notes]))]
    if drift and any(drift.measured):
        header, *rows = by_layer(drift, widths)
        order = drift.by_tensor("error")[0].nan_to_num(-1.0).argsort(descending=True)
        worst = order[: min(_MOST_ROWS, sum(drift.measured))].tolist()
        parts.append(_aligned(by_code(drift)))
        parts.append("The largest errors at 8 bits:\n" + _aligned([header, *(rows[k] for k in worst)]))
    if drift:
        parts.append(advice.recipe(drift, widths))
    if tables:
        parts.append(_aligned(by_table(tables)[: 1 + _MOST_ROWS]))
    return "\n\n".join(parts)
