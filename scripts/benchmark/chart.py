"""Draws docs/images/benchmarks.png from the table of first commands in docs/benchmarks.md."""

from itertools import takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"


def main() -> None:
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    first = next(number for number, line in enumerate(lines) if line.startswith("| Sweep |"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines[first + 2 :])]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    ratios = [float(row[-1].removesuffix("×")) for row in rows]
    bars = axes.barh([f"{row[0]}, {row[2]} runs" for row in rows], [ratio - 1 for ratio in ratios], left=1)
    axes.bar_label(bars, [row[-1] for row in rows], padding=3)
    axes.set(xscale="log", xlim=(1, 1.4 * max(ratios)), xlabel="the loop's time ÷ the first command's")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "benchmarks.png", dpi=100)


if __name__ == "__main__":
    main()
