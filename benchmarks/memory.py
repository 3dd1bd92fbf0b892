"""Memory of a compiled CartPole run, before and after its replay buffer fills.

`python benchmarks/memory.py` exits with 1 if the run passes 1 GB, or goes on growing.
"""

import sys
import tempfile
from pathlib import Path

import psutil
from harness import peak_megabytes

import alf_like

BUFFER_STEPS = 20_000
TOTAL_STEPS = 100_000
megabytes = {}


@alf_like.configurable
class NoteMemory(alf_like.Callback):
    interval = 10_000

    def on_iteration(self, trainer):
        megabytes[trainer.progress.iteration] = psutil.Process().memory_info().rss / 2**20


def main():
    bindings = [
        "TrainerConfig.compile = True",
        "TrainerConfig.random_seed = 0",
        f"TrainerConfig.num_iterations = {TOTAL_STEPS}",
        f"TrainerConfig.replay_buffer_length = {BUFFER_STEPS}",
        "TrainerConfig.callbacks = [@NoteMemory()]",
    ]
    with tempfile.TemporaryDirectory() as root:
        alf_like.train(Path(__file__).parent / "workloads" / "dqn.gin", bindings, root)
    for steps, size in megabytes.items():
        print(f"{steps:>8,} steps: {size:.1f} MB")
    full = [size for steps, size in megabytes.items() if steps >= BUFFER_STEPS]
    peak = peak_megabytes()
    growth = max(full) - full[0]
    print(f"Peak {peak:.0f} MB; growth with a full buffer {growth:.1f} MB.")
    return int(peak >= 1000 or growth > 5)


if __name__ == "__main__":
    sys.exit(main())
