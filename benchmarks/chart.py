"""Draw the README's chart, docs/chart.png, from the tables in benchmarks/results/."""

from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
LABELS = {
    "torch": "torch fused",
    "leanstep": "leanstep, 8 bits",
    "leanstep-4": "leanstep, 4 bits",
    "bitsandbytes": "bitsandbytes, 8 bits",
    "torchao": "torchao, 8 bits",
    "torchao-4": "torchao, 4 bits",
}
PANELS = [
    (
        "peers-cpu.md",
        "llama-fp32",
        2,
        "CPU step time, fp32 weights\n(torch fused = 1, logarithmic)",
        "{:.2f}",
    ),
    ("error-gpt.md", "gpt-0.9m: update error", 1, "Update error against fp32", "{:.1f}%"),
]


def column(file: str, heading: str, index: int) -> dict[str, float]:
    """One column of the first table under this heading, by optimizer."""
    text = (ROOT / "benchmarks" / "results" / file).read_text(encoding="utf-8")
    table = text.split(f"## {heading}")[1].split("\n\n")[1]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    if rows[0][0] == "tensors":  # the optimizers are its columns
        rows = list(map(list, zip(rows[0], rows[2], strict=True)))
    return {row[0]: float(row[index].rstrip("%")) for row in rows if row[0] in LABELS}


def main() -> None:
    figure = Figure(figsize=(1.5 + 3.6 * len(PANELS), 2.9), dpi=120, layout="constrained")
    for axes, (*place, title, form) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        found = {"torch": 0.0, **column(*place)}  # torch is the reference for the error
        values = [found[name] for name in LABELS]
        colors = ["#1f6fb2" if name.startswith("leanstep") else "#a5a5a5" for name in LABELS]
        bars = axes.barh(list(LABELS.values()), values, color=colors, log=min(values) > 0)
        axes.bar_label(bars, list(map(form.format, values)), padding=3)
        axes.set(title=title, xlim=(0.3, 3 * max(values)) if min(values) > 0 else (0, 1.25 * max(values)))
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(ROOT / "docs" / "chart.png")


if __name__ == "__main__":
    main()
