"""Whether a killed sweep continues exactly, and what a report on 100 long runs costs.

A sweep of 2 x 2 settings and 3 seeds gets SIGKILL once 6 trials have finished, and is run again. No
trial may outlive it, and it must write the `results.csv` of an unbroken sweep, byte for byte. Then
100 copies of one of its runs, in 10 groups, get made-up curves of 10,000 points for every tag. The
report on them must take under 30 seconds and 1 GB.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import options as flags
from benchmarks.harness.processes import command, environment, measure
from benchmarks.harness.tables import Table, sentences

TAKES = "3 minutes"
NEEDS = "the `report` extra"
QUICK = {"steps": 2000, "runs": 10, "points": 100}
SEARCH = {
    "parameters": {"PPOLoss.gamma": [0.9, 0.98], "PPOLoss.td_lambda": [0.5, 0.9]},
    "repeats": 3,
    "max_worker_num": 2,
}


def add_options(parser):
    parser.add_argument("--steps", type=flags.count, default=20_000, help="of each trial")
    parser.add_argument("--runs", type=flags.count, default=100, help="in the report")
    parser.add_argument("--points", type=flags.count, default=10_000, help="in each curve")


def killed_sweep(folder, steps):
    def sweep(name):
        given = {"search_config": folder / "search.json", "root_dir": folder / name}
        # On the tensor twin a trial is too short for the kill to find one in mid-run.
        bindings = [
            f"TrainerConfig.num_env_steps = {steps}",
            "create_environment.backend = 'gymnasium'",
        ]
        call = command("grid_search", bindings, gin_file="ppo_cart_pole", **given)
        return subprocess.Popen(call, stdout=sys.stderr, env=environment())

    (folder / "search.json").write_text(json.dumps(SEARCH))
    assert sweep("unbroken").wait() == 0
    process = sweep("broken")
    while len(list(folder.glob("broken/*/*/checkpoints"))) < 7 and process.poll() is None:
        time.sleep(0.05)
    trials = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    time.sleep(1)
    alive = [t for t in trials if t.is_running() and t.status() != psutil.STATUS_ZOMBIE]
    states = [json.loads(p.read_text())["state"] for p in folder.glob("broken/*/*/status.json")]
    assert sweep("broken").wait() == 0
    first, second = (
        (folder / name / "results.csv").read_bytes() for name in ("unbroken", "broken")
    )
    outcome = "the same" if first == second else "another"
    row = [states.count("finished"), states.count("running"), len(alive), outcome]
    yield Table("kill", ["Finished at the kill", "In mid-run", "Left alive", "Results"], [row])
    yield from ["the tables differ"] * (first != second)
    yield from ["a trial outlived the sweep"] * bool(alive)


def run(options):
    with tempfile.TemporaryDirectory() as scratch:
        yield from killed_sweep(folder := Path(scratch), options.steps)
        source = next(folder.glob("unbroken/*/seed_0"))
        measure("report.write_runs", source, folder, options.runs, options.points)
        every, one = (measure("report.report", folder / runs) for runs in ("runs", "runs/0"))
    rows = [
        [count, f"{options.points:,}", f"{found['seconds']:.1f}", f"{found['megabytes']:,.0f}"]
        for count, found in [(options.runs, every), (1, one)]
    ]
    yield Table("report", ["Runs", "Points", "Seconds", "Peak MB"], rows)
    if every["seconds"] >= 30 or every["megabytes"] >= 1000:
        yield "the report is too slow or too large"


def findings(tables):
    return sentences(
        tables | {"report": tables["report"][:1]},
        kill="A sweep that is killed and run again writes {Results} `results.csv`.",
        report="A report on {Runs} runs, with {Points} points in each curve, takes {Seconds} s and "
        "{Peak MB} MB.",
    )
