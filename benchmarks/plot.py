"""Draws the docs' plot from the figures that `benchmarks.refit --save` kept. It needs matplotlib.

python -m benchmarks.plot docs/benchmarks.json docs/benchmarks.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "sglang": "SGLang on an H100: Qwen3-8B, 16 GB",
    "sglang-moe": "SGLang on an H100: 4,719 tensors, 16 GB",
    "nixl": "NIXL on two CPU cores: Qwen2.5-0.5B, 988 MB",
    "nixl-small": "NIXL on two CPU cores: 20,000 tensors, 82 MB",
}
MEASURES = {"stall": ("Stall", "#1f5fa8"), "whole": ("Publish to serving", "#b9c7d8")}
ROUTES = {
    "Pitstop": "Pitstop",
    "SGLang's buckets": "SGLang's best buckets",
    "verl, as shipped": "verl as shipped, at its best",
    "verl, calmed": "verl calmed, at its best",
    "one flat copy": "One flat copy",
}


def draw(axes, title, rows):
    kinds = {label: [row for row in rows if row["route"].startswith(start)] for start, label in ROUTES.items()}
    best = {label: min(alike, key=lambda row: row["stall"][0]) for label, alike in kinds.items() if alike}
    for shift, (measure, (label, colour)) in zip((-0.2, 0.2), MEASURES.items(), strict=True):
        found = {place + shift: row[measure] for place, row in enumerate(best.values()) if measure in row}
        medians = [median for median, *_ in found.values()]
        spread = zip(*((median - least, most - median) for median, least, most in found.values()), strict=True)
        bars = axes.barh(list(found), medians, 0.4, xerr=list(spread), color=colour, ecolor="#555555", label=label)
        axes.bar_label(bars, fmt="%.0f", padding=4, fontsize=9)
    axes.set_yticks(range(len(best)), best)
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_xlabel("ms")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main():
    results, picture = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
    figure, grid = plt.subplots(2, 2, figsize=(11, 5.5), layout="constrained")
    for axes, (case, title) in zip(grid.flat, PANELS.items(), strict=True):
        draw(axes, title, results[case])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
