"""What environment workers and vector backends gain.

Both tables train the `ppo` workload, compiled, and their settings take turns. The first times the
unrolls alone, acting included, on an environment whose step takes 1 ms of CPU time. Two workers
must be 1.6 times as fast as none. The second times the whole loop on eight CartPoles with one
thread, which is too small a batch for a vector backend to gain.
"""

import importlib.util

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Ratio, Table, column, figures, median, span
from benchmarks.workloads import BUSY_CART_POLE

TAKES = "3 minutes"
NEEDS = "two cores; it includes EnvPool if the `envpool` extra is there"
QUICK = {"repeats": 1}
TARGET = 1.6


def add_options(parser):
    flags.add_repeats(parser)


def race(settings, num_iterations, repeats):
    """The runs with each of `settings`, which are arguments of `create_environment`."""
    rounds = [
        [measure("collection.speeds", num_iterations, each) for each in settings]
        for _ in range(repeats)
    ]
    return list(zip(*rounds))


def workers(repeats):
    rows = []
    for size in (8, 2):
        busy = {"env_name": BUSY_CART_POLE, "num_parallel_environments": size}
        sides = race([busy | {"num_workers": count} for count in (0, 2)], 16 // size, repeats)
        ratio = Ratio(sides[1], sides[0], "unrolls")
        rows.append([size, *(f"{median(runs, 'unrolls'):,.0f}" for runs in sides), ratio])
        if ratio.value < TARGET:
            yield f"{size} environments give {ratio}, below {TARGET}"
    yield Table("workers", ["Environments", "Steps/s, no workers", "2 workers", "Ratio"], rows)


def backends(repeats):
    settings = [{"backend": "gymnasium"}, {"backend": "native"}]
    if importlib.util.find_spec("envpool"):
        settings.append({"backend": "envpool", "env_kwargs": {"num_threads": 1}})
    sides = race(settings, 40, repeats)
    rows = [
        [f"`'{each['backend']}'`", f"{median(runs, 'loop'):,.0f}", Ratio(runs, sides[0], "loop")]
        for each, runs in zip(settings, sides)
    ]
    return Table("backends", ["Backend", "Steps/s", "Ratio"], rows)


def run(options):
    yield from workers(options.repeats)
    yield backends(options.repeats)


def findings(tables):
    gain = span(column(tables["workers"], "Ratio"))
    others = (f"{figures(r['Ratio'])[0]} with {r['Backend']}" for r in tables["backends"][1:])
    return [
        f"When an environment step costs 1 ms, two workers collect {gain} times as fast as none.",
        f"On `ppo`'s 8 CartPoles, the speed relative to `'gymnasium'` is {' and '.join(others)}.",
    ]
