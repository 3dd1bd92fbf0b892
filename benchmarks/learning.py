"""The learning table, beside Stable-Baselines3: `python benchmarks/learning.py`.

Trains each example with `compile=True`, and plays the final checkpoint greedily for 100 fresh
episodes. On both sides it times the run from the start of its process to the first periodic
evaluation that reaches the target, less the time spent evaluating. Exits with 1 if the median of
our final scores misses its target, or that of a control reaches it. It needs the `benchmark` extra.
"""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import measure, print_table, verdict
from learners import EXAMPLES, LEARNERS

SHARE_OF_PEER = 0.8  # Of its final return: the target of an example without a fixed one.
NAMES = {"alf_like": "alf_like", "sb3": "SB3"}


def result_path(folder, contestant, example, seed):
    return folder / f"{contestant}_{example}_{seed}.json"


def run_missing(folder, contestant, example, seeds):
    """One seed after another, so that the first fills the graph cache for the others."""
    paths = {seed: result_path(folder, contestant, example, seed) for seed in seeds}
    missing = [seed for seed, path in paths.items() if not path.exists()]
    with tempfile.TemporaryDirectory() as cache:
        for seed in missing:
            result = measure("learners.py", contestant, example, seed, cache=cache, timeout=10_800)
            if contestant == "alf_like":
                result["cache"] = "cold" if seed == missing[0] else "warm"
            partial = paths[seed].with_suffix(".partial")
            partial.write_text(json.dumps(result, indent=1) + "\n")
            partial.replace(paths[seed])


class Row:
    """What a folder holds of one example. `results[contestant]` has None for a run not yet made."""

    def __init__(self, folder, example, seeds):
        self.example = example
        self.results = {}
        for contestant in LEARNERS:
            paths = [result_path(folder, contestant, example, seed) for seed in seeds]
            found = [json.loads(path.read_text()) if path.exists() else None for path in paths]
            self.results[contestant] = found
        self.target = EXAMPLES[example].target
        peer_returns = self.final_returns("sb3")
        if self.target is None and peer_returns:
            self.target = round(SHARE_OF_PEER * sum(peer_returns) / len(peer_returns), 1)

    def final_returns(self, contestant):
        return [result["final_return"] for result in self.results[contestant] if result]

    def cell(self, contestant, describe):
        """One entry for each seed."""
        return " / ".join(describe(r) if r else "-" for r in self.results[contestant])

    def seconds_to_target(self, result):
        if self.target is None or not result["curve"]:
            return "-"
        point = next((p for p in result["curve"] if p["mean_return"] >= self.target), None)
        if point is None:
            return "never"
        return f"{point['wall_seconds']:,.0f}" + " (cold)" * (result.get("cache") == "cold")

    def cells(self):
        example = EXAMPLES[self.example]
        target = "-" if self.target is None else f"{'under ' * example.is_control}{self.target:,}"
        digits = 2 if self.target and abs(self.target) < 1 else 1
        returns = self.cell("alf_like", lambda result: f"{result['final_return']:,.{digits}f}")
        times = [self.cell(contestant, self.seconds_to_target) for contestant in LEARNERS]
        times = [cell if cell.strip("-/ ") else "" for cell in times]
        return [f"`{self.example}`", f"{example.steps:,}", target, returns, *times]

    def whole_runs(self):
        """Rows for an example that both sides train to its end."""
        for contestant, results in self.results.items():
            for result in filter(None, results):
                end = result["curve"][-1]
                figures = result["final_return"], end["wall_seconds"], end["cpu_seconds"]
                yield [f"`{self.example}`", NAMES[contestant], *(f"{x:,.0f}" for x in figures)]

    def misses(self):
        if not (scores := self.final_returns("alf_like")):
            return
        score = statistics.median(scores)
        if self.target is None:
            yield f"{self.example}: there is no result of SB3 to compare with"
        elif (score < self.target) != EXAMPLES[self.example].is_control:
            yield f"{self.example}: the median return is {score:.2f}, against {self.target}"


def report(rows):
    times = [f"Seconds to the target, {name}" for name in NAMES.values()]
    header = ["Example", "Steps", "Target", "Final return, by seed", *times]
    print_table(header, [row.cells() for row in rows])
    whole = [r for row in rows if EXAMPLES[row.example].target is None for r in row.whole_runs()]
    if whole:
        print_table(["Whole run", "Library", "Final return", "Seconds", "CPU seconds"], whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each example's own")
    parser.add_argument(
        "--contestants", nargs="*", choices=LEARNERS, default=list(LEARNERS), help="sides to run"
    )
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; more disturb timings")
    parser.add_argument("--root_dir", type=Path, help="keep results here, and reuse those it has")
    options = parser.parse_args()
    seeds = {example: options.seeds or EXAMPLES[example].seeds for example in options.examples}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = options.root_dir or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        jobs = [
            pool.submit(run_missing, folder, contestant, example, seeds[example])
            for example in seeds
            for contestant in options.contestants
            if contestant == "alf_like" or EXAMPLES[example].eval_interval
        ]
        for job in jobs:
            job.result()
        rows = [Row(folder, example, seeds[example]) for example in seeds]
    report(rows)
    return verdict(miss for row in rows for miss in row.misses())


if __name__ == "__main__":
    sys.exit(main())
