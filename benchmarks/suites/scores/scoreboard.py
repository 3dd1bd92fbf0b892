"""Trains examples on fresh seeds, and stores their curves in examples/baselines/.

Each runs as it is, through `train --seeds`, and `report` writes its file. The score is that of the
last weights, over 100 fresh greedy episodes, or 20 for the long examples and 10 for Pong. Nothing
else is evaluated, so the curves are of training returns. The core-minutes are the CPU time of the
whole command for each seed, with start-up and the evaluation. A short example is compiled ahead, so
that its first seed's curve against time is like the others.

Tune on seeds 0 to 9, with `train --seeds`. Then run this once. If you tune again, give it a
`--first_seed` that the example has not had. `--gin_param`, or a first seed below 100, makes a
trial, whose files go to runs/benchmarks/.
"""

import json
import resource
import statistics
import sys
import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness import store
from benchmarks.harness.processes import bindings_of, command, output_of
from benchmarks.harness.tables import Table
from benchmarks.workloads.scoreboard import ENTRIES, FOLDER

TAKES = "3 hours"
NEEDS = "the `mujoco`, `minatar`, `atari` and `digits` extras"
QUICK = {"examples": ["ppo_cart_pole"], "first_seed": 0}
IS_PUBLISHED = False  # In results/, that is. Each example has a file of its own.
FIRST_FRESH_SEED = 100


def add_options(parser):
    names = list(dict.fromkeys([*(entry.example for entry in ENTRIES.values()), *ENTRIES]))
    words = "examples, or one task of an example, such as ppo_mujoco.Hopper-v5"
    parser.add_argument(
        "--examples", nargs="+", choices=names, default=list(ENTRIES), metavar="NAME", help=words
    )
    parser.add_argument("--first_seed", type=int, default=FIRST_FRESH_SEED)
    flags.add_bindings(parser)
    flags.add_jobs(parser, 2)


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(entry, options, folder):
    settings = {"eval_interval": 10**9, "num_eval_episodes": entry.episodes}
    bindings = bindings_of(settings) if entry.episodes else []
    bindings += [f"create_environment.env_name = {entry.task!r}"] * bool(entry.task)
    seeds = f"{options.first_seed}-{options.first_seed + entry.num_seeds - 1}"
    path, origin = folder / f"{entry.name}.json", store.new_result("")
    with tempfile.TemporaryDirectory() as scratch:
        if entry.least:
            brief = bindings_of({"num_iterations": 2, "evaluate": False, "random_seed": 0})
            warm_up = {"gin_file": entry.example, "root_dir": f"{scratch}/warm_up"}
            output_of(command("train", options.gin_param + brief, **warm_up))
        root = f"{scratch}/seeds"
        given = {"gin_file": entry.example, "seeds": seeds, "max_worker_num": options.jobs}
        before = cpu_seconds_of_children()
        output_of(command("train", bindings + options.gin_param, root_dir=root, **given), 10**5)
        minutes = (cpu_seconds_of_children() - before) / 60 / entry.num_seeds
        output_of(command("report", root_dir=root, output=path))
    facts = {key: origin[key] for key in ("processor", "commit", "date", "software")}
    facts["core_minutes"] = round(minutes, 2)
    lines = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in facts.items())
    text = path.read_text().replace(f'"{entry.name}"', f'"{entry.example}"', 1)
    path.write_text(text.replace("{\n", f"{{\n{lines}", 1))
    return entry.stored(folder)


def run(options):
    is_trial = options.gin_param or options.first_seed < FIRST_FRESH_SEED
    folder, rows = store.TRIALS if is_trial else FOLDER, []
    for entry in ENTRIES.values():
        if entry.name in options.examples or entry.example in options.examples:
            stored = measure(entry, options, folder)
            scores = entry.scores(stored)
            cells = " / ".join(f"{score:,.1f}" for score in scores), stored["core_minutes"]
            rows.append([entry.name, entry.target, f"{statistics.median(scores):,.1f}", *cells])
            print(*rows[-1], sep="   ", file=sys.stderr, flush=True)
            yield from entry.misses(stored)
    yield Table("scores", ["Example", "Target", "Median", "By seed", "Core-minutes"], rows)
