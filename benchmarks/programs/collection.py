"""The `ppo` workload with other settings for its environments."""

import time

import alf_like
from alf_like.algorithms.ppo import PPOAlgorithm
from benchmarks.programs.training import train_alf_like

WARM_UP = 2  # Iterations.
unroll_seconds = []
iteration_ends = []


@alf_like.configurable
class TimedPPO(PPOAlgorithm):
    def unroll(self):
        start = time.perf_counter()
        unroll = super().unroll()
        unroll_seconds.append(time.perf_counter() - start)
        return unroll


@alf_like.configurable
def note_iteration(trainer):
    iteration_ends.append((time.perf_counter(), trainer.progress.env_steps))


def speeds(num_iterations, environment):
    """Environment steps per second: of the unrolls, and of the whole loop."""
    train_alf_like(
        "ppo",
        {"num_iterations": WARM_UP + num_iterations, "compile": True},
        "TrainerConfig.algorithm_ctor = @TimedPPO",
        "TrainerConfig.callbacks = [@note_iteration]",
        *(f"create_environment.{name} = {value!r}" for name, value in environment.items()),
    )
    first, last = iteration_ends[-1 - num_iterations], iteration_ends[-1]
    seconds, steps = (b - a for a, b in zip(first, last))
    return {"unrolls": steps / sum(unroll_seconds[-num_iterations:]), "loop": steps / seconds}
