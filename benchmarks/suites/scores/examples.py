"""The last evaluation and the seconds of the quick examples that the scoreboard lacks.

Each runs as it is, on seed 0, with one thread, and the seconds are those of the whole command. Two
run at a time, except that an example with actors has the machine to itself. The others run only if
named: their rows in the docs come from the suites that score them.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import options as flags
from benchmarks.harness.processes import ROOT, command, output_of
from benchmarks.harness.tables import ExampleRows
from benchmarks.workloads.scoreboard import ENTRIES

TAKES = "4 minutes"
NEEDS = "two cores, and the `minatar` and `ray` extras"
QUICK = {"examples": ["hypernet_regression", "reinforce_cart_pole"]}
ELSEWHERE = {
    *(entry.example for entry in ENTRIES.values()),
    *("sac_half_cheetah", "rainbow_atari", "muzero_connect_four"),
    *("muzero_tic_tac_toe", "ray_muzero_tic_tac_toe", "graph_sac_discs", "graph_sac_folder"),
    *("feature_extractor_folder", "image_classifier", "text_classifier"),
    *("bc", "iql", "td3_bc", "her_bit_flipping", "rnd_minigrid", "mappo_simple_spread"),
}
WITH_ACTORS = ("async_", "ray_")
SCORES = {
    "Metrics/WinRate": "win rate {:.2f}",
    "Metrics/AverageReturn": "{:,.1f}",
    "eval/test_acc": "{:.1f}%",
    "eval/test_loss": "test loss {:.3g}",
    "eval/validation_acc": "validation accuracy {:.1f}%",
}


def add_options(parser):
    every = sorted(path.stem for path in (ROOT / "examples").glob("*.gin"))
    usual = [name for name in every if name not in ELSEWHERE]
    parser.add_argument("--examples", nargs="+", choices=every, default=usual, metavar="NAME")
    flags.add_bindings(parser)
    flags.add_jobs(parser, 2)


def row(example, bindings):
    with tempfile.TemporaryDirectory() as root:
        bindings, start = ["TrainerConfig.random_seed = 0", *bindings], time.monotonic()
        output_of(command("train", bindings, gin_file=example, root_dir=root), timeout=7200)
        seconds = time.monotonic() - start
        results = json.loads(Path(root, "status.json").read_text())["eval"]
    print(example, seconds, results, file=sys.stderr, flush=True)
    score = next((text.format(results[tag]) for tag, text in SCORES.items() if tag in results), "")
    return [f"`{example}`", score, f"{seconds:,.0f}"]


def run(options):
    alone = [name for name in options.examples if name.startswith(WITH_ACTORS)]
    together = [name for name in options.examples if name not in alone]
    with ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(lambda name: row(name, options.gin_param), together))
    yield ExampleRows(rows + [row(name, options.gin_param) for name in alone])
