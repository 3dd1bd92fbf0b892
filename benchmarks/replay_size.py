"""What a large, full replay buffer costs: `python benchmarks/replay_size.py`, on an idle machine.

Compiled runs that hold 100,000 and 1,000,000 steps take turns. Exits with 1 if the larger buffer is
over 15% slower, or needs over 1.5 times the memory of Stable-Baselines3 with one as full.
"""

import argparse
import sys
import tempfile

from harness import Ratio, measure, median, pin_to_one_core, print_table, verdict

WORKLOADS = ("dqn", "sac_small")
SMALL, LARGE = 100_000, 1_000_000
MIN_SPEED_RATIO = 0.85
MAX_MEMORY_RATIO = 1.5


def compare(workload, options):
    """A row of the table, and the targets that it misses."""
    runs = {SMALL: [], LARGE: []}
    with tempfile.TemporaryDirectory() as cache:

        def run(contestant, steps):
            flags = [f"--steps={steps}", f"--seconds={options.seconds}"]
            return measure("full_replay.py", contestant, workload, *flags, cache=cache)

        for steps in [SMALL, LARGE] * options.repeats:
            runs[steps].append(run("alf_like", steps))
        theirs = run("sb3", LARGE)["peak_megabytes"]  # Memory, unlike speed, is steady.
    ours = max(run["peak_megabytes"] for run in runs[LARGE])  # The run that compiles counts too.
    speed, misses = Ratio(runs[LARGE], runs[SMALL]), []
    if speed.value < MIN_SPEED_RATIO:
        misses.append(f"{workload}: the larger buffer has {speed.value:.0%} of the speed")
    if ours > MAX_MEMORY_RATIO * theirs:
        misses.append(f"{workload}: peak memory is {ours / theirs:.2f} times SB3's")
    speeds = [f"{median(some):,.0f}" for some in runs.values()]
    megabytes = [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
    return [f"`{workload}`", *speeds, speed, *megabytes], misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, choices=range(1, 21), default=3, metavar="1..20")
    parser.add_argument("--seconds", type=float, default=3, help="the least to time in each run")
    options = parser.parse_args()
    pin_to_one_core()
    rows, misses = zip(*(compare(workload, options) for workload in options.workloads))
    speeds = [f"Steps/s with {SMALL:,}", f"With {LARGE:,}", "Ratio"]
    print_table(["Workload", *speeds, f"Peak MB with {LARGE:,}", "SB3's", "Ratio"], rows)
    return verdict(miss for some in misses for miss in some)


if __name__ == "__main__":
    sys.exit(main())
