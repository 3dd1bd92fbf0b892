"""What ten times the edges cost Graph SAC.

Each figure is the median of three processes. Memory is the peak beyond that of the same work on a
tiny image. Neither time nor memory may grow more than 15 times.
"""

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Table, column, median, span

TAKES = "10 minutes"
NEEDS = "the `segmentation` extra and 3 GB of memory"
QUICK = {"works": ["reinforcement"], "repeats": 1}
TINY, MOST_GROWTH = 16, 15
# The title, and the sides of two images, of which the second has ten times the edges.
WORKS = {
    "warm_start": ("An epoch of the warm start, on 7 tiles", 128, 404),
    "reinforcement": ("An iteration of SAC, with the environments", 128, 404),
    "predict": ("Predicting one image", 512, 1620),
}
LAYOUTS = {"edges": ",.0f", "seconds": ".3g", "memory": ",.0f"}


def add_options(parser):
    flags.add_subset(parser, "--works", WORKS)
    flags.add_repeats(parser)


def run(options):
    rows = []
    for work in options.works:
        title, *sides = WORKS[work]
        rounds = [
            [measure("graph_scaling.cost", work, side, TINY) for side in (TINY, *sides)]
            for _ in range(options.repeats)
        ]
        cells = [title]
        for key, layout in LAYOUTS.items():
            tiny, low, high = (median(runs, key) for runs in zip(*rounds))
            if key == "memory":
                low, high = low - tiny, high - tiny
            cells.append(f"{low:{layout}} to {high:{layout}}")
            if key != "edges":
                cells.append(f"{high / low:.1f}")
            if high > MOST_GROWTH * low:
                yield f"{work}: the {key} grow {high / low:.1f} times"
        rows.append(cells)
    header = ["Work", "Edges", "CPU seconds", "Growth in time", "MB", "Growth in memory"]
    yield Table("growth", header, rows)


def findings(tables):
    time, memory = (span(column(tables["growth"], f"Growth in {k}")) for k in ("time", "memory"))
    return [f"Ten times as many edges take {time} times as long, and {memory} times the memory."]
