"""Workers and backends: `python benchmarks/collection.py`, with two otherwise idle cores.

Both tables train the `ppo` workload, compiled, and their settings take turns. The first times the
unrolls alone, acting included, on an environment whose step takes 1 ms of CPU time. The second
times the whole loop. Exits with 1 if workers miss their target. EnvPool needs its extra.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

from harness import Ratio, median, print_table, verdict

import alf_like
from alf_like.algorithms.ppo import PPOAlgorithm

TARGET = 1.6
WORKLOAD = Path(__file__).parent / "workloads" / "ppo.gin"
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


def measure(num_iterations, **environment):
    """Environment steps per second: of the unrolls, and of the whole loop."""
    bindings = [
        "TrainerConfig.algorithm_ctor = @TimedPPO",
        "TrainerConfig.callbacks = [@note_iteration]",
        f"TrainerConfig.num_iterations = {WARM_UP + num_iterations}",
        "TrainerConfig.compile = True",
        "TrainerConfig.random_seed = 0",
        "TrainerConfig.evaluate = False",
        "TrainerConfig.num_checkpoints = 1",
        *(f"create_environment.{name} = {value!r}" for name, value in environment.items()),
    ]
    unroll_seconds.clear()
    iteration_ends.clear()
    with tempfile.TemporaryDirectory() as root:
        alf_like.train(WORKLOAD, bindings, root)
    seconds, steps = (
        b - a for a, b in zip(iteration_ends[-1 - num_iterations], iteration_ends[-1])
    )
    speeds = steps / sum(unroll_seconds[-num_iterations:]), steps / seconds
    print(environment, *(f"{speed:,.0f}" for speed in speeds), file=sys.stderr)
    return [{"steps_per_second": speed} for speed in speeds]


def race_workers(size, repeats):
    """The speeds of collection with no workers, and with two."""
    settings = {"env_name": "busy:Busy-v0", "num_parallel_environments": size}
    rounds = [
        [measure(16 // size, **settings, num_workers=workers)[0] for workers in (0, 2)]
        for _ in range(repeats)
    ]
    return zip(*rounds)


def race_backends(repeats):
    """The speeds of training with each backend, on one thread."""
    settings = {"gymnasium": {}, "native": {}}
    if importlib.util.find_spec("envpool"):
        settings["envpool"] = {"env_kwargs": {"num_threads": 1}}
    rounds = [
        [measure(40, backend=backend, **more)[1] for backend, more in settings.items()]
        for _ in range(repeats)
    ]
    return dict(zip(settings, zip(*rounds)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, choices=range(2, 21), default=3, metavar="2..20")
    repeats = parser.parse_args().repeats
    ratios, rows = {}, []
    for size in (8, 2):
        alone, shared = race_workers(size, repeats)
        ratios[size] = Ratio(shared, alone)
        rows.append(
            [
                f"{size} environments",
                f"{median(alone):,.0f}",
                f"{median(shared):,.0f}",
                ratios[size],
            ]
        )
    backends = race_backends(repeats)
    print_table(["Steps/s collected, at 1 ms a step", "No workers", "2 workers", "Ratio"], rows)
    print_table(
        ["Backend", "Steps/s of `ppo`", "Against `'gymnasium'`"],
        [
            [f"`'{backend}'`", f"{median(speeds):,.0f}", Ratio(speeds, backends["gymnasium"])]
            for backend, speeds in backends.items()
        ],
    )
    slow = {size: ratio for size, ratio in ratios.items() if ratio.value < TARGET}
    return verdict(f"{size} environments give {slow[size]}, below {TARGET}" for size in slow)


if __name__ == "__main__":
    sys.exit(main())
