"""MuZero's tree search beside mctx.

Both sides have one core, the same `MlpModel` and weights, 7 actions and 50 simulations, and take
turns. mctx runs under `jax.jit`. The default network has layers of 64, and the large one of 256.
Rates are simulations a second. At the largest batch we must have half of mctx's rate. Without
noise, the two must find the same visit counts in 90% of 64 trees. A compiled search's memory must
grow no faster than its trees.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure, pin_to_one_core
from benchmarks.harness.tables import Ratio, Table, column, grouped, median, span
from benchmarks.workloads.search import NETWORKS, SEARCHES

TAKES = "10 minutes"
NEEDS = "`make sbx`, whose environment has mctx"
QUICK = {"networks": ["default"], "batch_sizes": [16], "repeats": 1, "seconds": 0.1}
SIDES = ("compiled", "eager", "mctx")
SEARCH_NAMES = {"puct": "pUCT", "gumbel": "Gumbel"}
LEAST_RATIO, LEAST_AGREEMENT = 0.5, 0.9
SHAPES = [(16, 50), (256, 50), (256, 200), (256, 800)]  # Trees, and simulations of each.


def add_options(parser):
    flags.add_subset(parser, "--networks", NETWORKS)
    parser.add_argument("--batch_sizes", nargs="+", type=flags.count, default=[1, 16, 256])
    flags.add_repeats(parser)
    flags.add_seconds(parser, 1)
    flags.add_python(parser, "sbx")


def race(network, options):
    runs = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "network.npz"
        measure("search.write_inputs", file, network, max(64, *options.batch_sizes))
        for side in SIDES * options.repeats:
            python = options.sbx_python if side == "mctx" else sys.executable
            arguments = side, file, options.batch_sizes, options.seconds
            runs[side].append(measure("search.rates", *arguments, python=python))
    return runs


def run(options):
    flags.python_of("sbx", options)
    pin_to_one_core()
    rows, agreements = [], []
    for network in options.networks:
        runs = race(network, options)
        for search in SEARCHES:
            for size in options.batch_sizes:
                ratio = Ratio(runs["compiled"], runs["mctx"], f"{search} {size}")
                rates = (f"{median(runs[side], f'{search} {size}'):,.0f}" for side in SIDES)
                rows.append([network, SEARCH_NAMES[search], size, *rates, ratio])
                if size == max(options.batch_sizes) and ratio.value < LEAST_RATIO:
                    yield f"{network}, {search}: the ratio is {ratio.value:.2f}"
            visits = (np.array(runs[side][0][search]) for side in ("compiled", "mctx"))
            share = np.equal(*visits).all(1).mean()
            agreements.append([network, SEARCH_NAMES[search], f"{share:.0%}"])
            if share < LEAST_AGREEMENT:
                yield f"{network}, {search}: the visits differ"
    header = ["Network", "Search", "Batch", "Compiled", "Eager", "mctx", "Compiled / mctx"]
    yield Table("rates", header, rows)
    yield Table("visits", ["Network", "Search", "Trees with mctx's visits"], agreements)
    sizes = [measure("search.bytes_per_simulation", *shape) for shape in SHAPES]
    rows = [[*shape, f"{size:.0f}"] for shape, size in zip(SHAPES, sizes)]
    yield Table("memory", ["Batch", "Simulations", "Bytes a simulation"], rows)
    if max(sizes) > 1.1 * sizes[0]:
        yield "memory grows faster than the trees"


def findings(tables):
    by_size = grouped(tables["rates"], "Batch", "Compiled / mctx")
    size = max(by_size, key=int)
    every = span(column(tables["rates"], "Compiled / mctx"))
    agreement = span(column(tables["visits"], "Trees with mctx's visits"))
    memory = span(column(tables["memory"], "Bytes a simulation"))
    return [
        f"With the same network, the compiled search is {every} times as fast as mctx's "
        f"({span(by_size[size])} in batches of {size}). Without noise, {agreement} of its trees "
        f"have mctx's visit counts. It holds {memory} bytes for each simulation."
    ]
