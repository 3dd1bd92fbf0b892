"""Speed and memory with a full replay buffer of a million steps.

Each run copies 5,000 collected steps until every row of its buffer is written, and is then timed as
in the `speed` suite. Compiled runs that hold 100,000 and 1,000,000 steps take turns. The larger
buffer must keep 85% of the speed, and need at most 1.5 times the memory of Stable-Baselines3 with
one as full.
"""

import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure, pin_to_one_core
from benchmarks.harness.tables import Ratio, Table, column, median, span

TAKES = "4 minutes"
NEEDS = "the `benchmark` extra"
QUICK = {"workloads": ["dqn"], "repeats": 1, "seconds": 0.2}
WORKLOADS = ("dqn", "sac_small")
SMALL, LARGE = 100_000, 1_000_000
MIN_SPEED_RATIO = 0.85
MAX_MEMORY_RATIO = 1.5


def add_options(parser):
    flags.add_subset(parser, "--workloads", WORKLOADS)
    flags.add_repeats(parser)
    flags.add_seconds(parser, 3)


def race(workload, options):
    """Our runs with each size, and one of Stable-Baselines3: memory, unlike speed, is steady."""
    runs = {SMALL: [], LARGE: []}
    with tempfile.TemporaryDirectory() as cache:
        for steps in [SMALL, LARGE] * options.repeats:
            arguments = "alf_like", workload, options.seconds, steps
            runs[steps].append(measure("full_replay.speed", *arguments, cache=cache))
    return runs, measure("full_replay.speed", "sb3", workload, options.seconds, LARGE)


def run(options):
    pin_to_one_core()
    rows = []
    for workload in options.workloads:
        runs, peer = race(workload, options)
        ours = max(each["peak_megabytes"] for each in runs[LARGE])  # Compiling counts too.
        speed, theirs = Ratio(runs[LARGE], runs[SMALL]), peer["peak_megabytes"]
        if speed.value < MIN_SPEED_RATIO:
            yield f"{workload}: the larger buffer has {speed.value:.0%} of the speed"
        if ours > MAX_MEMORY_RATIO * theirs:
            yield f"{workload}: peak memory is {ours / theirs:.2f} times SB3's"
        speeds = [f"{median(some):,.0f}" for some in runs.values()]
        megabytes = [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
        rows.append([f"`{workload}`", *speeds, speed, *megabytes])
    speeds = [f"Steps/s with {SMALL:,}", f"With {LARGE:,}", "Speed ratio"]
    yield Table("full_buffer", ["Workload", *speeds, "Peak MB", "SB3's", "Memory ratio"], rows)


def findings(tables):
    rows = tables["full_buffer"]
    speed, ours, theirs = (span(column(rows, name)) for name in ("Speed ratio", "Peak MB", "SB3's"))
    return [
        f"With {LARGE:,} steps in replay, training is {speed} times as fast as with {SMALL:,}. "
        f"It peaks at {ours} MB, and SB3 at {theirs}."
    ]
