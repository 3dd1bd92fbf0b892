"""Draws docs/speed.png from the stored results of the `speed` suite, and docs/scoreboard.png."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import internals
from benchmarks.harness import store
from benchmarks.harness.pages import by_processor, newest
from benchmarks.harness.processes import ROOT
from benchmarks.harness.tables import Row, Tables, figures, number
from benchmarks.workloads import WORKLOADS, scoreboard

PATH = ROOT / "docs" / "speed.png"
SCOREBOARD = ROOT / "docs" / "scoreboard.png"
# The Okabe-Ito colours, which colour-blind readers can tell apart. A peer has one for each maker.
PEER_COLOURS = {"SB3": ("#0072b2", "#56b4e9", "#999999"), "SBX": ("#d55e00", "#e69f00", "#555555")}
PART_COLOURS = {
    "Environment": "#009e73",
    "Acting": "#f0e442",
    "Replay": "#000000",
    "Update": "#cc79a7",
    "Loop": "#999999",
}


def draw_ratios(axes: Axes, measured: dict[str, Tables]) -> None:
    bars = [
        (f"alf_like / {peer}, {processor}", colours[place % len(colours)], row)
        for peer, colours in PEER_COLOURS.items()
        for place, (processor, tables) in enumerate(measured.items())
        for row in tables["training"]
        if row["Figure"] == f"Compiled / {peer}"
    ]
    height = 0.8 / len(bars)
    for place, (label, colour, row) in enumerate(bars):
        cells = [figures(row[f"`{workload}`"]) for workload in WORKLOADS]
        ratios = [list(map(number, cell)) for cell in cells]
        heights = np.arange(len(ratios)) - 0.4 + (place + 0.5) * height
        axes.barh(heights, [ratio[0] for ratio in ratios], height, color=colour, label=label)
        for y, ratio, cell in zip(heights, ratios, cells):
            axes.hlines(y, min(ratio), max(ratio), color="black", linewidth=0.8)
            axes.text(max(ratio), y, f" {cell[0]}", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_title("Speed beside Stable-Baselines3 (SB3) and SBX")
    axes.set_xlabel("Times the peer's steps a second; lines span the rounds, if recorded")
    axes.margins(x=0.1)


def draw_breakdown(axes: Axes, processor: str, rows: list[Row]) -> None:
    for y, row in enumerate(rows):
        spent = {part: number(row[part]) for part in PART_COLOURS}
        bare = number(row["Bare environment"])
        floor = {"Environment": bare, "Update": number(row["Floor"]) - bare}
        for offset, name, parts in [(-0.18, "", spent), (0.18, "floor ", floor)]:
            left = 0
            for part, microseconds in parts.items():
                share = 100 * microseconds / sum(spent.values())
                label = None if y or name else part.lower()
                axes.barh(y + offset, share, 0.32, left, color=PART_COLOURS[part], label=label)
                left += share
            total = f" {name}{number(row['Floor' if name else 'In all']):,.0f} µs"
            axes.text(left, y + offset, total, va="center", fontsize=8)
    axes.set_title("Where alf_like's time goes, beside the floor")
    axes.set_xlabel(f"Percent of a step's time, on {processor}")
    axes.set_xlim(0, 116)


def draw(path: Path = PATH) -> Path:
    results = store.read("speed")
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_ratios(left, by_processor(results))
    for processor, tables in newest(results).items():
        if "breakdown" in tables:
            draw_breakdown(right, processor, tables["breakdown"])
    for axes, columns in [(left, 2), (right, 5)]:
        axes.set_yticks(range(len(WORKLOADS)), list(WORKLOADS))
        axes.set_ylim(len(WORKLOADS) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)}
        axes.legend(ncols=columns, frameon=False, fontsize=8, columnspacing=1.2, **below)
    figure.savefig(path, dpi=100, pil_kwargs={"optimize": True})
    return path


def draw_scoreboard(path: Path = SCOREBOARD) -> Path:
    entries = {scoreboard.FOLDER / f"{e.name}.json": e for e in scoreboard.LONG if e.stored()}

    def add_published(axes: Axes, files: set[Path]) -> None:
        for entry in (entries[file] for file in sorted(files)):
            axes.axhline(entry.published, color="0.3", linestyle=":", linewidth=1)
            place = {"xycoords": ("axes fraction", "data"), "va": "bottom"}
            axes.annotate(entry.source, (0.14, entry.published), color="0.3", **place)

    internals.draw_baselines(entries, path, add_published)
    return path
