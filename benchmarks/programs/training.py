"""One timed run of one workload, by alf_like or a peer.

It uses only public names, so that `against_commit` can run it with an older alf_like. Libraries
are imported late, so that each contestant's start-up has only its own.
"""

import contextlib
import sys
import tempfile

from benchmarks.harness.processes import bindings_of
from benchmarks.harness.stopwatch import Stopwatch, TimeIsUp
from benchmarks.workloads import ALL_WORKLOADS, ENDLESS, gin_file

READINGS_PER_SUMMARY = 20
# Other contestants are peers. With `compile=True`, an update that would run eagerly is an error.
OURS = {
    "alf_like": {"compile": True},
    "alf_like_eager": {"compile": False},
    "alf_like_amp": {"compile": True, "enable_amp": True},
}


def train_alf_like(name, settings, *bindings):
    """Train on a workload in a temporary folder, without evaluations or periodic checkpoints."""
    import alf_like

    settings = {"random_seed": 0, "evaluate": False, "num_checkpoints": 1} | settings
    with tempfile.TemporaryDirectory() as root:
        return alf_like.train(gin_file(name), [*bindings_of(settings), *bindings], root)


def run_alf_like(name, watch, *bindings, **settings):
    import alf_like

    workload = ALL_WORKLOADS[name]
    watch.period = workload.iterations_per_summary * workload.updates_per_iteration

    @alf_like.configurable
    class NoteTime(alf_like.Callback):
        def on_iteration(self, trainer):
            progress = trainer.progress
            assert progress.iteration % self.interval == 0, "the stopwatch is read too often"
            # Only the first iteration, which ends the start-up, has to be seen at once.
            self.interval = max(1, workload.iterations_per_summary // READINGS_PER_SUMMARY)
            watch.note(trainer, progress.env_steps, progress.updates)

    callbacks = "TrainerConfig.callbacks = [@NoteTime()]"
    train_alf_like(name, {"num_env_steps": ENDLESS} | settings, callbacks, *bindings)


def stopwatch(workload, seconds):
    return Stopwatch(ALL_WORKLOADS[workload].warm_up_updates, seconds)


def run_until_timed(contestant, workload, watch, device="cpu", **settings):
    """`settings` go to the contestant's library."""
    if device == "cuda":
        import torch

        watch.settle = torch.cuda.synchronize
    with contextlib.suppress(TimeIsUp):
        if contestant in OURS:
            run_alf_like(workload, watch, device=device, **OURS[contestant], **settings)
        else:
            from benchmarks.peers import sb3

            sb3.train(contestant, workload, watch, device=device, **settings)


def speed(contestant, workload, seconds, device="cpu"):
    """The stopwatch's results, and for alf_like the file that it was imported from."""
    watch = stopwatch(workload, seconds)
    run_until_timed(contestant, workload, watch, device)
    package = {"package": sys.modules["alf_like"].__file__} if contestant in OURS else {}
    return watch.results() | package
