"""A callback that reads the clocks at two iterations. Ranks import it by name."""

import collections
import time

import psutil

import alf_like

readings = []


def _role(process):
    command = " ".join(process.cmdline())
    roles = {"RayActor": "actors", "_local_main": "actors", "_ray_main": "driver"}
    return next((role for word, role in roles.items() if word in command), "rest of Ray")


@alf_like.configurable
class Laps(alf_like.Callback):
    def __init__(self, first, last):
        self._marks = first, last

    def on_iteration(self, trainer):
        if trainer.progress.iteration in self._marks:
            cpu = collections.Counter(learner=time.process_time())
            for child in psutil.Process().children(recursive=True):
                cpu[_role(child)] += sum(child.cpu_times()[:2])
            steps = trainer.progress.env_steps + trainer.progress.samples
            readings.append({"seconds": time.perf_counter(), "steps": steps, **cpu})
            self.trainer = trainer
            Laps.latest = self
