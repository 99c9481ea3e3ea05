"""Plot and tabulate the output files of `cpu.py --json`, with one color and one value per cell for each file."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from timing import print_table

PANELS = {
    ("small", "allocating"): "1,000, allocating",
    ("small", "plan"): "1,000, plan",
    ("medium", "out"): "150,000, out=",
    ("large", "out"): "16 million, out=",
    ("large", "allocating"): "16 million, allocating",
}


def get_ratios(run, panel):
    by_case = {row["case"]: row["ratio"] for row in run["rows"] if (row["size"], row["call"]) == panel}
    return by_case | {"geometric mean": geometric_mean(by_case.values())}


def draw_chart(runs, path):
    figure, axes = plt.subplots(1, len(PANELS), figsize=(11, 5.5), sharex=True, sharey=True, layout="constrained")
    for plot, (panel, title) in zip(axes, PANELS.items(), strict=True):
        for run, marker in zip(runs, "oxs+", strict=False):
            values = get_ratios(run, panel)
            plot.plot(list(values.values()), list(values), marker, label=run["processor"])
        plot.axvline(1, color="black", linewidth=0.8)
        plot.set(title=title, xscale="log")
        plot.set_xticks([1, 2, 4, 10, 30], ["1", "2", "4", "10", "30"])
        plot.grid(alpha=0.3)
    axes[0].invert_yaxis()
    figure.supxlabel("The fastest peer's time over Quantal's, by the number of elements and the interface")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, default="docs/performance.png")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.runs]
    draw_chart(runs, arguments.chart)
    columns = [[get_ratios(run, panel) for run in runs] for panel in PANELS]
    rows = (
        [case, *(" / ".join(f"{values[case]:.2f}" for values in column) for column in columns)]
        for case in columns[0][0]
    )
    print_table(["Case", *PANELS.values()], rows)


if __name__ == "__main__":
    main()
