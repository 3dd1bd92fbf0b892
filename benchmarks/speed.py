"""Speed beside Stable-Baselines3: `python benchmarks/speed.py`, on an otherwise idle machine.

The contestants take turns, one at a time, each in a new process with one thread. Exits with 1 if a
ratio misses its target. It needs the `benchmark` extra.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# The lowest acceptable ratio of alf_like's median speed to Stable-Baselines3's.
TARGETS = {"ppo": 2.0, "dqn": 2.0, "sac_small": 3.0, "sac_large": 1.2}
CONTESTANTS = ("alf_like", "sb3", "alf_like_eager")


def measure(contestant, workload, cache):
    variables = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": cache}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("contestants.py"), contestant, workload],
        capture_output=True,
        text=True,
        env=os.environ | variables,
        timeout=1800,
    )
    if result.returncode:
        raise RuntimeError(f"{contestant} failed on {workload}:\n{result.stderr}")
    print(workload, contestant, result.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def race(workload, repeats):
    """Each contestant's results. The first compiled run starts with an empty graph cache."""
    runs = {contestant: [] for contestant in CONTESTANTS}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(repeats):
            for contestant in CONTESTANTS:
                runs[contestant].append(measure(contestant, workload, cache))
    # A filler step at the end of an episode earns an update too, so we make slightly more.
    ours, theirs = (runs[name][0]["updates_per_step"] for name in ("alf_like", "sb3"))
    if ours < 0.995 * theirs:
        raise RuntimeError(f"{workload}: {ours} updates a step against the peer's {theirs}")
    return runs


def column(runs, name):
    return [run[name] for run in runs]


def ratio(runs, contestant):
    """The ratio of medians, and as text with the range of the ratios within each round."""
    ours, theirs = (column(runs[name], "steps_per_second") for name in (contestant, "sb3"))
    rounds = [a / b for a, b in zip(ours, theirs)]
    of_medians = statistics.median(ours) / statistics.median(theirs)
    return of_medians, f"{of_medians:.2f} ({min(rounds):.2f} to {max(rounds):.2f})"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--repeats", type=int, choices=range(2, 21), default=3, metavar="2..20")
    options = parser.parse_args()
    results = {workload: race(workload, options.repeats) for workload in options.workloads}
    speeds, start_ups = [], []
    for workload, runs in results.items():
        medians = [statistics.median(column(runs[c], "steps_per_second")) for c in CONTESTANTS]
        ratios = [ratio(runs, contestant)[1] for contestant in ("alf_like", "alf_like_eager")]
        speeds.append([f"`{workload}`", *(f"{m:,.0f}" for m in medians), *ratios])
        cold, *warm = column(runs["alf_like"], "start_up_seconds")
        others = (column(runs[c], "start_up_seconds") for c in ("alf_like_eager", "sb3"))
        seconds = (cold, *map(statistics.median, (warm, *others)))
        start_ups.append([f"`{workload}`", *(f"{s:.1f}" for s in seconds)])
    print_table(["Steps/s", "Compiled", "SB3", "Eager", "Compiled / SB3", "Eager / SB3"], speeds)
    print_table(["Seconds to the first update", "Cold", "Warm", "Eager", "SB3"], start_ups)
    return int(any(ratio(runs, "alf_like")[0] < TARGETS[w] for w, runs in results.items()))


if __name__ == "__main__":
    sys.exit(main())
