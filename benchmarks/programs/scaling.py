"""A stretch of training with ranks or actors, and the CPU time of each kind of process in it."""

import collections
import statistics
import tempfile
import time

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alf_like
from benchmarks import internals
from benchmarks.harness.processes import bindings_of

readings = []


@alf_like.configurable
class Laps(alf_like.Callback):
    """Reads the clocks at two iterations. Ranks import it by name."""

    def __init__(self, first, last):
        self._marks = first, last

    def on_iteration(self, trainer):
        if trainer.progress.iteration in self._marks:
            cpu = collections.Counter(learner=time.process_time())
            for child in psutil.Process().children(recursive=True):
                cpu[internals.role_of(" ".join(child.cmdline()))] += sum(child.cpu_times()[:2])
            steps = trainer.progress.env_steps + trainer.progress.samples
            readings.append({"seconds": time.perf_counter(), "steps": steps, **cpu})
            Laps.trainer = trainer


def stretch(example, bindings, first, last, nproc=1):
    """From iteration `first` to `last`."""
    settings = {"num_iterations": last, "evaluate": False, "random_seed": 0, "num_checkpoints": 1}
    bindings += [*bindings_of(settings | {"compile": True}), "TrainerConfig.callbacks = [@Laps()]"]
    bindings += [f"Laps.first = {first}", f"Laps.last = {last}"]
    with tempfile.TemporaryDirectory() as root:
        alf_like.train(example, bindings, root, nproc)
        events = EventAccumulator(f"{root}/train").Reload()
    start, end = readings
    found = {name: end[name] - start[name] for name in end}
    found["steps_per_second"] = found["steps"] / found["seconds"]
    for tag in {"time/unroll", "time/train"} & {*events.Tags()["scalars"]}:
        found[tag] = statistics.median(event.value for event in events.Scalars(tag))
    if Laps.trainer.config.num_actors:
        unrolls, found["weight_bytes"], found["step_bytes"] = internals.actor_traffic(Laps.trainer)
        found["rounds"] = (last - first) / unrolls
    return found
