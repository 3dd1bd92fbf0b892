"""Speed beside Stable-Baselines3 and SBX: `python benchmarks/speed.py`, on an idle machine.

The contestants take turns, each in a new process with one thread on one core. Exits with 1 if a
target is missed. It needs the `benchmark` extra, and SBX's environment from `make sbx`.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from breakdown import PARTS
from contestants import WORKLOADS
from harness import FOLDER, Ratio, measure, median, pin_to_one_core, print_table, verdict

# (Ours, theirs): the lowest acceptable ratio of median speeds on each workload.
TARGETS = {
    ("alf_like", "sb3"): {"ppo": 5, "dqn": 5, "sac_small": 7, "sac_large": 2.5},
    ("alf_like", "sbx"): {"ppo": 2, "dqn": 2, "sac_small": 2, "sac_large": 1.05},
    ("alf_like_eager", "sb3"): dict.fromkeys(WORKLOADS, 1),
}
MAX_WARM_START_DELAY = 5  # Seconds, beyond an eager start.
AMP_WORKLOAD = "sac_large"  # The only one that is bound by matrix products.
NAMES = {"alf_like": "Compiled", "alf_like_eager": "Eager", "sb3": "SB3", "sbx": "SBX"}


def race(workload, options):
    """The raw results of a workload. The first compiled run starts with an empty graph cache."""
    on_cpu = options.device == "cpu"
    contestants = ["alf_like", "sb3", "alf_like_eager", *["sbx"] * on_cpu]
    contestants += ["alf_like_amp"] * (workload == AMP_WORKLOAD)
    runs = {contestant: [] for contestant in contestants}
    arguments = [workload, f"--seconds={options.seconds}", f"--device={options.device}"]
    with tempfile.TemporaryDirectory() as cache:
        for contestant in contestants * options.repeats:
            python = options.sbx_python if contestant == "sbx" else sys.executable
            run = measure("contestants.py", contestant, *arguments, cache=cache, python=python)
            runs[contestant].append(run)
        if not on_cpu:  # The instruments would time a GPU's queue, not its work.
            return {"runs": runs}
        parts = measure("breakdown.py", "alf_like", *arguments, cache=cache)
    return {"runs": runs, "microseconds": parts}


def add_floors(results):
    measured = measure("floor.py", *results["workloads"])
    results["gigaflops"] = measured["gigaflops"]
    flops_per_microsecond = max(measured["gigaflops"].values()) * 1e3
    for workload, result in results["workloads"].items():
        work = measured["workloads"][workload]
        flops = work["update_flops"] * median(result["runs"]["alf_like"], "updates_per_step")
        result["update_flops"] = work["update_flops"]
        result["floor_microseconds"] = {
            "environment": work["step_microseconds"],
            "update": flops / flops_per_microsecond,
        }


def start_ups(runs):
    """Seconds to the first update. Only the first compiled run finds the graph cache empty."""
    cold, *warm = runs["alf_like"]
    kinds = {"Cold": [cold], "Warm": warm}
    kinds |= {name: runs[c] for c, name in NAMES.items() if c in runs and c != "alf_like"}
    return {kind: median(some, "start_up_seconds") for kind, some in kinds.items()}


def speed_row(runs):
    speeds = {name: f"{median(runs[c]):,.0f}" for c, name in NAMES.items() if c in runs}
    pairs = [(ours, theirs) for ours, theirs in TARGETS if theirs in runs]
    return speeds | {f"{NAMES[a]} / {NAMES[b]}": Ratio(runs[a], runs[b]) for a, b in pairs}


def amp_row(runs):
    return {
        "Steps/s": f"{median(runs['alf_like_amp']):,.0f}",
        "To our float32": Ratio(runs["alf_like_amp"], runs["alf_like"]),
        "To SB3's float32": Ratio(runs["alf_like_amp"], runs["sb3"]),
    }


def breakdown_row(result):
    spent, floor = result["microseconds"], result["floor_microseconds"]
    return {part.capitalize(): f"{spent[part]:,.1f}" for part in PARTS} | {
        "In all": f"{sum(spent.values()):,.1f}",
        "Floor": f"{sum(floor.values()):,.1f}",
        "Bare environment": f"{floor['environment']:,.1f}",
        "MFLOP an update": f"{result['update_flops'] / 1e6:,.1f}",
    }


def print_rows(title, rows):
    """`rows` has a dictionary of cells for each workload."""
    header = [title, *next(iter(rows.values()))]
    print_table(header, [[f"`{workload}`", *row.values()] for workload, row in rows.items()])


def report(results):
    workloads = results["workloads"]
    races = {workload: result["runs"] for workload, result in workloads.items()}
    print_rows("Steps/s", {workload: speed_row(runs) for workload, runs in races.items()})
    seconds = {w: {k: f"{s:.1f}" for k, s in start_ups(runs).items()} for w, runs in races.items()}
    print_rows("Seconds to the first update", seconds)
    if AMP_WORKLOAD in races:
        print_rows("With `enable_amp`", {AMP_WORKLOAD: amp_row(races[AMP_WORKLOAD])})
    if "gigaflops" in results:
        print_rows("Microseconds a step", {w: breakdown_row(r) for w, r in workloads.items()})
        rates = results["gigaflops"]
        print_table(["Matrix products", *rates], [["GFLOP/s", *map(round, rates.values())]])


def unfairness(workload, runs):
    # A filler step at the end of an episode earns an update too, so we make slightly more.
    theirs = median(runs["sb3"], "updates_per_step")
    for contestant, some in runs.items():
        updates = median(some, "updates_per_step")
        if updates < 0.995 * theirs or (contestant == "sbx" and updates > 1.005 * theirs):
            yield f"{workload}: {contestant} makes {updates:.4f} updates a step, sb3 {theirs:.4f}"
        if (cores := median(some, "cores_used")) > 1.05:
            yield f"{workload}: {contestant} uses {cores:.2f} cores"


def missed_targets(workload, runs):
    for (ours, theirs), lowest in TARGETS.items():
        if (ratio := Ratio(runs[ours], runs[theirs]).value) < lowest[workload]:
            yield f"{workload}: {ours} / {theirs} is {ratio:.2f}, below {lowest[workload]}"
    seconds = start_ups(runs)
    if (delay := seconds["Warm"] - seconds["Eager"]) > MAX_WARM_START_DELAY:
        yield f"{workload}: a warm start takes {delay:.1f} s longer than an eager one"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, choices=range(2, 21), default=3, metavar="2..20")
    parser.add_argument("--seconds", type=float, default=5, help="the least to time in each run")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda: no SBX, floor or targets"
    )
    parser.add_argument("--sbx_python", default=str(FOLDER.parent / ".venv-sbx/bin/python"))
    parser.add_argument("--output", type=Path, help="a JSON file for the raw results")
    options = parser.parse_args()
    if options.device == "cpu" and not shutil.which(options.sbx_python):
        parser.error(f"there is no {options.sbx_python}. Run `make sbx`, or give --sbx_python.")
    return options


def main():
    options = parse_options()
    pin_to_one_core()
    workloads = {workload: race(workload, options) for workload in options.workloads}
    results = {"device": options.device, "workloads": workloads}
    checks = [unfairness]
    try:
        if options.device == "cpu":
            add_floors(results)
            checks.append(missed_targets)
    finally:  # The races are too slow to lose.
        if options.output:
            options.output.parent.mkdir(parents=True, exist_ok=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    report(results)
    return verdict(miss for w, r in workloads.items() for c in checks for miss in c(w, r["runs"]))


if __name__ == "__main__":
    sys.exit(main())
