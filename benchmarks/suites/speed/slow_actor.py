"""Whether one slow actor holds up `impala_cart_pole`.

Each round times one of its two actors alone, with its half of the environments. Then both collect,
and one sleeps for nine times as long as a step took alone. Together they must keep 90% of the speed
of the one alone. Waiting for both would keep about 20%.
"""

import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Ratio, Table, median, sentences

TAKES = "2 minutes"
NEEDS = "two cores, and the `ray` extra"
QUICK = {"repeats": 1, "steps": 5000}
LEAST_SHARE, SLOWER = 0.9, 10
STEPS_IN_AN_UNROLL = 16


def add_options(parser):
    flags.add_repeats(parser)
    parser.add_argument("--steps", type=flags.count, default=150_000, help="to time in a run")


def stretch(num_actors, seconds, steps):
    size, wrapper = 8 * num_actors, "benchmarks.workloads.wrappers.SlowInOneProcess"
    with tempfile.TemporaryDirectory() as folder:
        bindings = [
            f"TrainerConfig.num_actors = {num_actors}",
            f"create_environment.num_parallel_environments = {size}",
            f"create_environment.gym_env_wrappers = [@{wrapper}]",
            f"{wrapper}.claim = '{folder}/claim'",
            f"{wrapper}.seconds = {seconds:.9f}",
        ]
        count = steps // (size * STEPS_IN_AN_UNROLL)
        return measure("scaling.stretch", "impala_cart_pole", bindings, count // 2, count * 3 // 2)


def run(options):
    alone, both = [], []
    for _ in range(options.repeats):
        alone.append(stretch(1, 0, options.steps))
        both.append(stretch(2, (SLOWER - 1) / alone[-1]["steps_per_second"], options.steps))
    ratio, rates = Ratio(both, alone), [f"{median(runs):,.0f}" for runs in (alone, both)]
    yield Table("speed", ["Alone, steps/s", "With a slow one", "Share"], [[*rates, ratio]])
    if ratio.value < LEAST_SHARE:
        yield f"with a slow actor, it keeps {ratio.value:.2f} of the speed"


def findings(tables):
    return sentences(
        tables,
        speed="With one of its two actors ten times slower, `impala_cart_pole` runs at {Share} "
        "times the speed of the other one alone.",
    )
