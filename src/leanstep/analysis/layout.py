"""The report's tables, and its form for a terminal."""

import math
from collections.abc import Sequence

from torch import Tensor

from leanstep.analysis import advice
from leanstep.analysis.saved import Drift

Table = list[list[str]]
"""The first row is the header."""

_WORST = 8


def _share(value: float, signed: bool = False) -> str:
    return "-" if math.isnan(value) else f"{value:{'+' if signed else ''}.1%}"


def _factor(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}×"


def by_code(drift: Drift) -> Table:
    errors = drift.overall_error().tolist()
    largest = drift.by_tensor("largest").nan_to_num(0.0).amax(1).tolist()
    frozen, zeroed = (drift.over_time(name)[-1].tolist() for name in ("frozen", "zeroed"))
    rows = zip(drift.codes, errors, largest, frozen, zeroed, strict=True)
    header = ["code", "update error", "largest step", "frozen", "zeroed"]
    return [
        header,
        *([code, _share(e), _factor(peak), _share(f), _share(z)] for code, e, peak, f, z in rows),
    ]


def by_layer(drift: Drift, widths: Sequence[int], detail: int | None = None) -> Table:
    """Each code's error, or all the measures of the code with the number `detail`."""
    values = {name: drift.by_tensor(name).T.tolist() for name in drift.measures}
    lost = drift.lost_by_tensor().tolist()
    if detail is not None:
        table = [["tensor", "error", "bias", "largest step", "frozen", "zeroed"]]
        for k, name in enumerate(drift.names):
            error, bias, largest, frozen, zeroed = (column[k][detail] for column in values.values())
            table.append(
                [name, _share(error), _share(bias, True), _factor(largest), _share(frozen), _share(zeroed)]
            )
        return table
    table = [["tensor", "elements", "bits", *drift.codes, *["lost to nearest"] * any(drift.halves)]]
    for k, (name, measured) in enumerate(zip(drift.names, drift.measured, strict=True)):
        rounding = [_share(lost[k]) if drift.halves[k] else "-"] * any(drift.halves)
        bits = str(widths[k]) if measured else "-"
        table.append([name, f"{drift.sizes[k]:,}", bits, *map(_share, values["error"][k]), *rounding])
    return table


def by_table(tables: dict[str, Tensor]) -> Table:
    """AnalysisAdam's tensors, the worst first."""
    means = {
        name: (table.sum((1, 2)) / table[2].sum().clamp(min=1)).tolist() for name, table in tables.items()
    }
    rows = [
        [
            name,
            f"{means[name][0]:.3g}",
            _share(means[name][1]),
            _share(float((tables[name][2] > 0).double().mean())),
        ]
        for name in sorted(means, key=lambda name: -means[name][0])
    ]
    return [["tensor", "mean absolute error", "mean relative error", "code pairs used"], *rows]


def _printable(text: str) -> str:
    """A name must not be able to send commands to the terminal."""
    return text if text.isprintable() else repr(text)


def _aligned(table: Table) -> str:
    table = [list(map(_printable, row)) for row in table]
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in table)


def as_text(
    verdict: str,
    drift: Drift | None,
    widths: list[int],
    tables: dict[str, Tensor],
    notes: list[str],
) -> str:
    parts = ["\n".join(map(_printable, [verdict, *notes]))]
    if drift and any(drift.measured):
        header, *rows = by_layer(drift, widths)
        order = drift.by_tensor("error")[0].nan_to_num(-1.0).argsort(descending=True)
        worst = order[: min(_WORST, sum(drift.measured))].tolist()
        parts += [
            _aligned(by_code(drift)),
            "The largest errors at 8 bits:\n" + _aligned([header, *(rows[k] for k in worst)]),
        ]
    if drift:
        parts.append(advice.recipe(drift, widths))
    if tables:
        parts.append(_aligned(by_table(tables)[: 1 + _WORST]))
    return "\n\n".join(parts)
