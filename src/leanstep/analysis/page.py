"""The report as one HTML page that needs no other file and runs no script."""

import base64
import functools
import io
from html import escape

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from leanstep.analysis import advice, files, layout
from leanstep.analysis.saved import Drift, Tables

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">"""
_STYLE = """<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 76rem }
body { margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; line-height: 1.35 } h2 { font-size: 1.1rem; margin-top: 2rem }
img { width: 100% } p { color: #4a5565 } summary { cursor: pointer; margin: .5rem 0 }
pre { background: #f2f4f7; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .15rem .6rem; border-bottom: 1px solid #e3e7ed }
th { position: sticky; top: 0; background: white }
tr > :first-child { text-align: left; overflow-wrap: anywhere }
</style>
"""
_MEANINGS = """<p>Update error is the distance from fp32 Adam's update, over that update's length, in the
later half of each tensor's steps. Bias is how much longer the update is along fp32's. Largest step compares
the two largest single steps. Frozen second moments went under half the way when fp32's last doubled or
halved; zeroed ones are zero where fp32's are not.</p>"""


def _table(rows: layout.Rows) -> str:
    def line(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    return "<table>" + line("th", rows[0]) + "".join(line("td", row) for row in rows[1:]) + "</table>"


def _image(figure: Figure, description: str) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=140)
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'


def _curves(drift: Drift) -> str:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    titles = {"error": "Update error", "frozen": "Frozen second moments"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        lines = axes.plot(drift.step.numpy(), drift.over_time(name).numpy(), ".-")
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)  # codes differ by orders of magnitude
        axes.set(title=title, xlabel="Step", ylim=(0, max(2 * axes.get_ylim()[1], 0.1)))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
    for label in figure.legend(lines, drift.codes, loc="outside right upper").get_texts():
        label.set_parse_math(False)
    return _image(figure, "Update error and frozen second moments over time, for each code")


def _heat_maps(tables: Tables) -> str:
    figure = Figure(figsize=(10, 3), layout="constrained")
    absolute, relative, n = functools.reduce(torch.add, tables.values())
    maps = {"Elements": n, "Mean absolute error": absolute / n, "Mean relative error": relative / n}
    for axes, (title, values) in zip(figure.subplots(1, 3), maps.items(), strict=True):
        norm = LogNorm() if (values > 0).any() else None
        figure.colorbar(axes.imshow(values.numpy(), norm=norm, origin="lower", interpolation="nearest"))
        axes.set(title=title, xlabel="Code of v", ylabel="Code of m")
    return _image(figure, "Heat maps of the code tables")


def render(verdict: str, drift: Drift | None, widths: list[int], tables: Tables, notes: list[str]) -> str:
    parts = [_HEAD, files.PAGE_TITLE, _STYLE, f"<h1>{escape(verdict)}</h1>"]
    parts += [f"<p>{escape(note)}</p>" for note in notes]
    if drift:
        parts.append(f"<pre>{escape(advice.recipe(drift, widths))}</pre>")
        parts += ["<h2>Error over time</h2>", _curves(drift), _table(layout.by_code(drift)), _MEANINGS]
        parts += ["<h2>Update error by layer</h2>", _table(layout.by_layer(drift, widths))]
        for number, code in enumerate(drift.codes):
            table = _table(layout.all_measures(drift, number))
            parts.append(f"<details><summary>All measures of {escape(code)}</summary>{table}</details>")
    if tables:
        parts += ["<h2>One step's error, by the codes of the two moments</h2>"]
        parts += [_heat_maps(tables), _table(layout.by_table(tables))]
    return "\n".join(parts)
