"""A killed sweep, and a large report: `python benchmarks/sweeps.py`.

A sweep of 2 x 2 settings and 3 seeds gets SIGKILL half-way and is run again. Then copies of one of
its runs, with made-up curves of 10,000 points for every tag, are reported on. Exits with 1 if the
table differs from an unbroken sweep's, if a trial outlives the kill, or if the report on 100 runs
takes 30 seconds or 1 GB.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import ONE_THREAD, measure, peak_megabytes, print_table, seconds_since_start, verdict

SEARCH = {
    "parameters": {"PPOLoss.gamma": [0.9, 0.98], "PPOLoss.td_lambda": [0.5, 0.9]},
    "repeats": 3,
    "max_worker_num": 2,
}
NUM_RUNS, NUM_GROUPS, NUM_POINTS = 100, 10, 10_000


def sweep(folder, name):
    flags = [f"--search_config={folder / 'search.json'}", f"--root_dir={folder / name}"]
    flags += ["--gin_file=ppo_cart_pole", "--gin_param=TrainerConfig.num_env_steps = 20_000"]
    command = [sys.executable, "-m", "alf_like.bin.grid_search", *flags]
    return subprocess.Popen(command, stdout=sys.stderr, env=os.environ | ONE_THREAD)


def killed_sweep(folder):
    (folder / "search.json").write_text(json.dumps(SEARCH))
    assert sweep(folder, "unbroken").wait() == 0
    process = sweep(folder, "broken")
    while len(list(folder.glob("broken/*/*/checkpoints"))) < 7 and process.poll() is None:
        time.sleep(0.05)
    trials = psutil.Process(process.pid).children()
    process.kill()
    time.sleep(1)
    alive = [t for t in trials if t.is_running() and t.status() != psutil.STATUS_ZOMBIE]
    states = [json.loads(p.read_text())["state"] for p in folder.glob("broken/*/*/status.json")]
    assert sweep(folder, "broken").wait() == 0
    first, second = (
        (folder / name / "results.csv").read_bytes() for name in ("unbroken", "broken")
    )
    row = [states.count("finished"), states.count("running"), len(alive), first == second]
    print_table(["Trials finished at the kill", "In mid-run", "Left alive", "Equal tables"], [row])
    return ["the tables differ"] * (first != second) + ["a trial outlived the sweep"] * bool(alive)


def write_runs(source, folder):
    from alf_like._storage.events import EventWriter, _EventFile
    from alf_like.workflow._report.curves import read_curves

    tags, generator = list(read_curves(source / "train", [""])), np.random.default_rng(0)
    every_tag = EventWriter(folder / "events", 0, 0)
    for step in range(1, NUM_POINTS + 1):
        every_tag.add_metrics(dict.fromkeys(tags, generator.random()), step, step)
    every_tag.write()
    every_tag.close()
    for number in range(NUM_RUNS):
        run = folder / "runs" / str(number)
        shutil.copytree(source, run, ignore=shutil.ignore_patterns("train", "eval", "checkpoints"))
        record = json.loads((run / "run.json").read_text())
        record["run"]["seed"] = number
        record["run"]["bindings"] += f"PPOLoss.td_loss_weight = {number % NUM_GROUPS}\n"
        (run / "run.json").write_text(json.dumps(record))
        for part in ("train", "eval"):
            file = _EventFile(run / part / "env_steps", 0)
            for step, value in enumerate(generator.normal(0.1, 1, NUM_POINTS).cumsum().tolist()):
                for name in ("AverageReturn", "AverageEpisodeLength"):
                    file.add_scalar(step, f"Metrics_vs_EnvironmentSteps/{name}", value)
            file.close()
            for path in (folder / "events").glob("events*"):
                os.link(path, run / part / path.name)
    print(json.dumps(len(tags)))


def report(root):
    from alf_like.workflow._report.page import write_report

    write_report([root], f"{root}.html")
    print(json.dumps({"seconds": seconds_since_start(), "megabytes": peak_megabytes()}))


def main():
    if sys.argv[1:2] == ["write"]:
        return write_runs(*map(Path, sys.argv[2:]))
    if sys.argv[1:2] == ["report"]:
        return report(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        misses = killed_sweep(folder := Path(scratch))
        measure("sweeps.py", "write", next(folder.glob("unbroken/*/seed_0")), folder)
        found = {"100 runs": folder / "runs", "one of them": folder / "runs" / "0"}
        found = {name: measure("sweeps.py", "report", root) for name, root in found.items()}
    rows = [[name, f"{f['seconds']:.1f}", f"{f['megabytes']:,.0f}"] for name, f in found.items()]
    print_table(["Report", "Seconds", "Peak MB"], rows)
    is_heavy = found["100 runs"]["seconds"] >= 30 or found["100 runs"]["megabytes"] >= 1000
    return verdict(misses + ["the report is too slow or too large"] * is_heavy)


if __name__ == "__main__":
    sys.exit(main())
