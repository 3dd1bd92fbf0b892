"""Draws what `speed.py --output` saved: `python benchmarks/plot.py RESULTS.json PICTURE.png`."""

import argparse
import json
from pathlib import Path

import numpy as np
from breakdown import PARTS
from harness import Ratio
from matplotlib.figure import Figure

# The Okabe-Ito colours, which colour-blind readers can tell apart.
CONTESTANTS = {
    "alf_like": ("alf_like", "#0072b2"),
    "alf_like_eager": ("alf_like, eager", "#56b4e9"),
    "sbx": ("SBX", "#e69f00"),
    "sb3": ("SB3", "#999999"),
}
PART_COLOURS = dict(zip(PARTS, ("#009e73", "#f0e442", "#cc79a7", "#d55e00", "#555555")))


def draw_speeds(axes, workloads):
    races = [result["runs"] for result in workloads.values()]
    present = [contestant for contestant in CONTESTANTS if contestant in races[0]]
    height = 0.8 / len(present)
    for place, contestant in enumerate(present):
        label, colour = CONTESTANTS[contestant]
        ratios = [Ratio(runs[contestant], runs["sb3"]) for runs in races]
        rows = np.arange(len(races)) - 0.4 + (place + 0.5) * height
        axes.barh(rows, [ratio.value for ratio in ratios], height, color=colour, label=label)
        for row, ratio in zip(rows, ratios):
            axes.hlines(row, ratio.low, ratio.high, color="black", linewidth=0.8)
            axes.text(ratio.high, row, f" {ratio.value:.1f}", va="center", fontsize=8)
    axes.set_title("Speed beside Stable-Baselines3 (SB3)")
    axes.set_xlabel("Times SB3's steps a second: median, and range over the rounds")
    axes.margins(x=0.08)


def draw_breakdown(axes, workloads):
    for row, result in enumerate(workloads.values()):
        whole = sum(result["microseconds"].values())
        bars = [(-0.18, "", result["microseconds"]), (0.18, "floor ", result["floor_microseconds"])]
        for offset, name, parts in bars:
            left = 0
            for part, microseconds in parts.items():
                share, label = 100 * microseconds / whole, None if row or name else part
                axes.barh(row + offset, share, 0.32, left, color=PART_COLOURS[part], label=label)
                left += share
            total = f" {name}{sum(parts.values()):,.0f} µs"
            axes.text(left, row + offset, total, va="center", fontsize=8)
    axes.set_title("Where alf_like's time goes, beside the floor")
    axes.set_xlabel("Percent of the time of an environment step")
    axes.set_xlim(0, 116)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    workloads = results["workloads"]
    panels = [draw_speeds, draw_breakdown] if "gigaflops" in results else [draw_speeds]
    figure = Figure(figsize=(5.5 * len(panels), 4.2), layout="constrained")
    for draw, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0]):
        draw(axes, workloads)
        axes.set_yticks(range(len(workloads)), list(workloads))
        axes.set_ylim(len(workloads) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)}
        axes.legend(ncols=5, frameon=False, fontsize=8, columnspacing=1.2, **below)
    figure.savefig(options.picture, dpi=100, pil_kwargs={"optimize": True})


if __name__ == "__main__":
    main()
