"""Cloning, IQL and TD3+BC on recorded episodes, beside d3rlpy's IQL and TD3+BC.

An online example is trained once for each task. A poor, early checkpoint and the last one then play
the data, with the noise of training. Every method learns from the same two files, with
hidden layers of 256 x 256, batches of 256, normalised observations and the same number of updates.
All policies then play the same fresh greedy episodes. A normalised score is 0 for random actions
and 100 for the good half of the data. By the medians of three seeds, IQL and TD3+BC must beat
cloning and reach 95% of d3rlpy's score.

`speed` times updates on Hopper's data, in turns, and ours must be twice as fast. `loading` reads a
million steps of Hopper's shapes, and gives the seconds and the memory beyond those of 1,000 steps.
"""

import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import options as flags
from benchmarks.harness.processes import bindings_of, command, in_turns, measure, output_of, program
from benchmarks.harness.tables import ExampleRows, Ratio, Table, median, sentences, span

TAKES = "30 minutes"
NEEDS = "two cores, the `mujoco` extra and `make d3rlpy`"
QUICK = {"tasks": ["Pendulum-v1"], "seeds": [0], "updates": 50, "parts": ["scores"]}
LEAST_SHARE, LEAST_RATIO = 0.95, 2
NAMES = {"bc": "Cloning", "iql": "IQL", "td3_bc": "TD3+BC"}
RACED = "iql", "td3_bc"


class Task(NamedTuple):
    example: str
    episodes: tuple[int, int]  # Of the poor policy and of the good one.
    updates: int
    num_played: int
    bound: float  # Of its actions.


TASKS = {
    "Pendulum-v1": Task("ppo_pendulum", (250, 250), 10_000, 50, 2),
    "Hopper-v5": Task("ppo_mujoco", (500, 100), 20_000, 20, 1),
}


def add_options(parser):
    flags.add_subset(parser, "--parts", PARTS)
    flags.add_subset(parser, "--tasks", TASKS)
    flags.add_subset(parser, "--methods", [*NAMES, *(f"d3rlpy_{method}" for method in RACED)])
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--updates", type=flags.count, help="in place of each task's own number")
    flags.add_bindings(parser)
    flags.add_root_dir(parser)
    flags.add_python(parser, "d3rlpy")
    flags.add_jobs(parser, 2)


def recorded(task, folder):
    """The files of the poor policy, after a tenth of its training, and of the good one."""
    root, paths = folder / task, [folder / f"{task}.{kind}.npz" for kind in ("poor", "good")]
    if not all(path.exists() for path in paths):
        settings = {"random_seed": 1, "epsilon_greedy": 1, "evaluate": False}
        bindings = [f"create_environment.env_name = {task!r}", *bindings_of(settings)]
        output_of(command("train", bindings, gin_file=TASKS[task].example, root_dir=root))
        saved = [int(each.name.split("-")[1]) for each in root.glob("checkpoints/ckpt-*")]
        for path, step, count in zip(paths, (min(saved), max(saved)), TASKS[task].episodes):
            path.unlink(missing_ok=True)
            given = {"checkpoint_step": step, "num_episodes": count, "save_demonstrations": path}
            output_of(command("play", root_dir=root, **given))
    return list(map(str, paths))


def final_return(method, task, seed, paths, options, folder):
    known = TASKS[task]
    updates, name = options.updates or known.updates, method.removeprefix("d3rlpy_")
    kept = folder / f"{task}.{method}.{seed}.{updates}.json"
    if kept.exists() and not options.gin_param:
        return json.loads(kept.read_text())
    if name == method:
        given = seed, updates, known.num_played, options.gin_param
        found = measure("offline.our_return", name, task, paths, *given)
    else:
        policy, python = kept.with_suffix(".pt"), flags.python_of("d3rlpy", options)
        measure(
            "offline.peer_policy", name, paths, seed, known.bound, updates, policy, python=python
        )
        found = measure("offline.peer_return", policy, task, known.num_played)
    if not options.gin_param:
        kept.write_text(json.dumps(found))
    return found


def scores(options, folder):
    rows, data = [], []
    for task in options.tasks:
        facts = measure("offline.facts", task, paths := recorded(task, folder))
        low, (poor, good) = facts["random"], facts["returns"]
        data.append([task, f"{sum(facts['steps']):,}", *(f"{r:,.0f}" for r in (low, poor, good))])
        with ThreadPoolExecutor(options.jobs) as pool:
            jobs = {
                method: [
                    pool.submit(final_return, method, task, seed, paths, options, folder)
                    for seed in options.seeds
                ]
                for method in options.methods
            }
        each = {m: [100 * (job.result() - low) / (good - low) for job in jobs[m]] for m in jobs}
        medians = {method: statistics.median(found) for method, found in each.items()}
        cells = {m: f"{medians[m]:.0f} ({', '.join(f'{s:.0f}' for s in each[m])})" for m in each}
        updates = f"{options.updates or TASKS[task].updates:,}"
        rows.append([task, updates, *cells.values()])
        yield from misses(task, medians)
        if task == "Hopper-v5":
            returns = {m: statistics.median(job.result() for job in jobs[m]) for m in jobs}
            yield ExampleRows([f"`{m}`", f"{returns[m]:,.0f}", ""] for m in NAMES if m in returns)
    titles = [NAMES.get(m) or f"d3rlpy's {NAMES[m.partition('_')[2]]}" for m in options.methods]
    yield Table("scores", ["Task", "Updates", *titles], rows)
    yield Table("data", ["Task", "Steps", "Random", "Poor", "Good"], data)


def misses(task, medians):
    for method in (method for method in RACED if method in medians):
        ours = f"{task}: {NAMES[method]} scores {medians[method]:.1f}"
        if "bc" in medians and medians[method] <= medians["bc"]:
            yield f"{ours}, and cloning {medians['bc']:.1f}"
        if medians[method] < LEAST_SHARE * (theirs := medians.get(f"d3rlpy_{method}", 0)):
            yield f"{ours}, and d3rlpy's {theirs:.1f}"


def speed(options, folder):
    task, rows, key = "Hopper-v5", [], "updates_per_second"
    paths, python = recorded(task, folder), flags.python_of("d3rlpy", options)
    for method in RACED:
        calls = {
            "ours": program("offline.our_turns", method, task, paths, 400),
            "theirs": program("offline.peer_turns", method, paths, 1, 200, python=python),
        }
        ours, theirs = (runs[1:] for runs in in_turns(calls, 6).values())
        rates = (f"{median(runs, key):,.0f}" for runs in (ours, theirs))
        rows.append([NAMES[method], *rates, ratio := Ratio(ours, theirs, key)])
        if ratio.value < LEAST_RATIO:
            yield f"{NAMES[method]} updates {ratio.value:.2f} times as fast as d3rlpy's"
    yield Table("speed", ["Method", "Updates/s", "d3rlpy's", "Times as fast"], rows)


def loading(options, folder):
    def load(num_steps, length):
        measure("offline.write_large", path := folder / "large.npz", num_steps, length)
        return measure("offline.load", path)

    rows, base = [], load(1000, 1000)
    for length in (1000, 20):
        more = {name: value - base[name] for name, value in load(10**6, length).items()}
        rows.append(
            [f"{length:,}", f"{more['seconds']:.1f}", *(f"{more[n]:.0f}" for n in ("held", "peak"))]
        )
    yield Table("loading", ["Episode length", "Seconds", "Held MB", "Peak MB"], rows)


PARTS = {"scores": scores, "speed": speed, "loading": loading}


def run(options):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(options.root_dir or scratch)).mkdir(parents=True, exist_ok=True)
        for part in options.parts:
            yield from PARTS[part](options, folder)


def findings(tables):
    found = sentences(
        tables,
        data="{Task} has {Steps} steps, with returns of {Poor} and {Good}. Random is {Random}.",
        speed="{Method} updates {Times as fast} times as fast as d3rlpy's.",
    )
    if rows := tables.get("loading"):
        seconds, held = (span(row[title] for row in rows) for title in ("Seconds", "Held MB"))
        found.append(f"A million steps of Hopper load in {seconds} s, and hold {held} MB.")
    return found
