"""The RL examples' returns on three seeds, and their time to a target beside Stable-Baselines3.

It trains each example with `compile=True`, and plays the final checkpoint greedily for 100 fresh
episodes. The median of those returns must reach the target. A control is an example without its
memory or its demonstrations, and must stay below. DeepChain's return is its success rate, which for
random play is 2^-24; R2D3 has 10 demonstrations.

Stable-Baselines3 gets the same settings, as near as it allows; `peers/sb3_examples.py` lists the
differences. In these races we too step Gymnasium's environment, and not its tensor twin. On both
sides the time runs from the start of the process to the first periodic greedy evaluation (20
episodes) whose mean reaches the target, less the time spent evaluating. A policy may fall below the
target again after that. Our first seed starts with an empty cache.

Both sides train `sac_half_cheetah` to its end, and the target is 80% of the peer's return. Its
times are CPU seconds, which other work on the machine disturbs less.
"""

import functools
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.store import remembered
from benchmarks.harness.tables import (
    ExampleRows,
    Table,
    by_seed,
    figures,
    median,
    number,
    sentences,
)
from benchmarks.workloads.learning import EXAMPLES

TAKES = "2 hours"
NEEDS = "the `benchmark` extra"
QUICK = {
    "examples": ["ppo_cart_pole", "ppo_without_memory"],
    "seeds": [0],
    "most_steps": 10_500,
}
SHARE_OF_PEER = 0.8  # Of its final return: the target of an example without a fixed one.
CONTESTANTS = ("alf_like", "sb3")


def add_options(parser):
    flags.add_subset(parser, "--examples", EXAMPLES)
    flags.add_subset(parser, "--contestants", CONTESTANTS)
    flags.add_seeds(parser)
    parser.add_argument("--most_steps", type=flags.count, default=10**9, help="cuts budgets short")
    flags.add_jobs(parser)
    flags.add_root_dir(parser)


def steps_of(name, options):
    return min(EXAMPLES[name].steps, options.most_steps)


def runs_of(contestant, name, options):
    """One seed after another, so that the first fills the cache for the others."""
    if contestant not in options.contestants:
        return []
    if contestant == "sb3" and not EXAMPLES[name].eval_interval:
        return []
    seeds, made = options.seeds or EXAMPLES[name].seeds, []

    def make(*call):
        made.append(measure(*call, cache=cache, timeout=10_800))
        return made[-1] | {"is_cold": contestant == "alf_like" and len(made) == 1}

    with tempfile.TemporaryDirectory() as cache:
        calls = [(f"learning.{contestant}", name, seed, steps_of(name, options)) for seed in seeds]
        return [remembered(options.root_dir, c, functools.partial(make, *c)) for c in calls]


def seconds_to_target(runs, target):
    def cell(curve, is_cold):
        point = next((point for point in curve if point["mean_return"] >= target), None)
        return f"{point['wall_seconds']:,.0f}" + " (cold)" * is_cold if point else "never"

    return " / ".join(cell(each["curve"], each["is_cold"]) for each in runs if each["curve"])


def whole_run(runs):
    """The final return and the CPU seconds, of runs that have had an evaluation."""
    ends = [each["curve"][-1] | each for each in runs if each["curve"]]
    return [by_seed(ends, figure, ",.0f") for figure in ("final_return", "cpu_seconds")]


def misses(name, ours, theirs):
    example, target = EXAMPLES[name], EXAMPLES[name].target
    if target is None and theirs:
        target = round(SHARE_OF_PEER * statistics.fmean(r["final_return"] for r in theirs), 1)
    if not ours:
        return
    if target is None:
        yield f"{name}: there is no result of SB3 to compare with"
    elif ((score := median(ours, "final_return")) < target) != example.is_control:
        yield f"{name}: the median return is {score:.2f}, against {target}"


def run(options):
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            name: [pool.submit(runs_of, contestant, name, options) for contestant in CONTESTANTS]
            for name in options.examples
        }
    races, returns, controls, whole_runs = [], [], [], []
    for name, futures in jobs.items():
        example, (ours, theirs) = EXAMPLES[name], (future.result() for future in futures)
        yield from misses(name, ours, theirs)
        start = [f"`{example.gin_file or name}`", f"{steps_of(name, options):,}"]
        if example.target is None:
            whole_runs.append([*start, *whole_run(ours), *whole_run(theirs)])
            continue
        scores = by_seed(ours, "final_return", ",.2f" if abs(example.target) < 1 else ",.1f")
        if example.is_control:
            controls.append([*start, f"under {example.target}", scores])
        elif example.eval_interval:
            times = (seconds_to_target(runs, example.target) for runs in (ours, theirs))
            races.append([*start, example.target, scores, *times])
        else:
            returns.append([*start, example.target, scores])
    header = ["Example", "Steps", "Target", "Final return, by seed"]
    if races:
        yield Table("races", [*header, "Seconds to the target", "SB3's seconds"], races)
    if returns:
        yield Table("returns", header, returns)
    if controls:
        yield Table("controls", header, controls)
    if whole_runs:
        sides = ["Return", "CPU seconds", "SB3's return", "SB3's CPU seconds"]
        yield Table("whole_runs", [*header[:2], *sides], whole_runs)
        yield ExampleRows([name, score, seconds] for name, _, score, seconds, *_ in whole_runs)


def count_reaching_target(rows):
    """How many of the rows have a median return that reaches their target."""
    return sum(
        statistics.median(map(number, figures(cell))) >= number(row["Target"])
        for row in rows
        if (cell := row["Final return, by seed"])
    )


def findings(tables):
    found = sentences(
        tables,
        whole_runs="After {Steps} steps, {Example} scores {Return} in {CPU seconds} CPU seconds, "
        "and SB3 scores {SB3's return} in {SB3's CPU seconds}.",
    )
    if controls := tables.get("controls"):
        found.append(
            f"Of {len(controls)} examples run again without their memory or demonstrations, "
            f"{count_reaching_target(controls) or 'none'} learned the task."
        )
    return found
