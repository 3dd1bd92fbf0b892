"""Makes up many long runs from one real one, and times the `report` command on them."""

import json
import os
import shutil
import time
from pathlib import Path

from benchmarks.harness.processes import peak_megabytes, seconds_since_start

NUM_GROUPS = 10
EVENTS = "events.out.tfevents.000000.0"


def write_events(folder, scalars):
    """`scalars` gives a step, a tag and a value for each point."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(parents=True)
    with (folder / EVENTS).open("wb") as file:
        records = RecordWriter(file)
        records.write(
            Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )
        for step, tag, value in scalars:
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            event = Event(wall_time=time.time(), step=step, summary=summary)
            records.write(event.SerializeToString())


def write_runs(source, root, num_runs, num_points):
    """Copies of the run in `source`, with made-up curves for all its tags."""
    import numpy as np
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, generator = Path(root), np.random.default_rng(0)
    tags = EventAccumulator(f"{source}/train").Reload().Tags()["scalars"]
    values = enumerate(generator.random(num_points).tolist(), 1)
    write_events(folder / "events", ((step, tag, value) for step, value in values for tag in tags))
    returns = [f"Metrics_vs_EnvironmentSteps/Average{name}" for name in ("Return", "EpisodeLength")]
    for number in range(num_runs):
        run = folder / "runs" / str(number)
        shutil.copytree(source, run, ignore=shutil.ignore_patterns("train", "eval", "checkpoints"))
        record = json.loads((run / "run.json").read_text())
        record["run"]["seed"] = number
        record["run"]["bindings"] += f"PPOLoss.td_loss_weight = {number % NUM_GROUPS}\n"
        (run / "run.json").write_text(json.dumps(record))
        for part in ("train", "eval"):
            walk = enumerate(generator.normal(0.1, 1, num_points).cumsum().tolist())
            write_events(run / part / "env_steps", ((s, t, v) for s, v in walk for t in returns))
            os.link(folder / "events" / EVENTS, run / part / EVENTS)
    return len(tags)


def report(root):
    from alf_like.bin.report import main

    try:
        main([f"--root_dir={root}", f"--output={root}.html"])
    except SystemExit as end:
        if end.code:
            raise
    return {"seconds": seconds_since_start(), "megabytes": peak_megabytes()}
