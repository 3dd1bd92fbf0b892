"""Whether a long run's memory stops growing once its replay buffer is full.

The run is the compiled `dqn` workload, whose buffer is full after a fifth of the steps. It must
stay under 1 GB, and grow by at most 5 MB from then on.
"""

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Table, sentences

TAKES = "a minute"
NEEDS = "no extra"
QUICK = {"steps": 5000}


def add_options(parser):
    parser.add_argument("--steps", type=flags.count, default=100_000)


def run(options):
    found = measure("memory.growth", options.steps)
    row = [f"{options.steps:,}", f"{found['peak']:.0f}", f"{found['growth']:.1f} MB of growth"]
    yield Table("memory", ["Steps", "Peak MB", "With a full buffer"], [row])
    if found["peak"] >= 1000 or found["growth"] > 5:
        yield "the run is too large, or goes on growing"


def findings(tables):
    return sentences(
        tables,
        memory="DQN peaks at {Peak MB} MB in {Steps} steps, with {With a full buffer} once its "
        "replay is full.",
    )
