"""Training speed with `TorchOptimizer(torch.optim.Adam)`, beside our own `Adam`.

The method and the workloads are those of the `speed` suite, with shorter stretches. Every optimizer
of the algorithm is replaced, with the same rate, epsilon and clipping, and the update is compiled
either way. "Fused" passes `fused=True` to torch's Adam. The contestants take turns in one process,
so that their start-up is paid once.
"""

import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure, pin_to_one_core
from benchmarks.harness.tables import Ratio, Table, column, median, span

TAKES = "90 seconds"
NEEDS = "no extra"
QUICK = {"workloads": ["ppo"], "repeats": 1, "seconds": 0.1}
WORKLOADS = ("ppo", "sac_small", "sac_large")
RATIOS = {"torch's / ours": "torch", "torch's, fused / ours": "fused"}


def add_options(parser):
    flags.add_subset(parser, "--workloads", WORKLOADS)
    flags.add_repeats(parser)
    flags.add_seconds(parser, 1)


def run(options):
    pin_to_one_core()
    rows = []
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as cache:
            arguments = workload, options.repeats, options.seconds
            runs = measure("optimizers.race", *arguments, cache=cache)
        speeds = [f"{median(runs[side]):,.0f}" for side in ("ours", "torch")]
        ratios = [Ratio(runs[side], runs["ours"]) for side in RATIOS.values()]
        rows.append([f"`{workload}`", *speeds, *ratios])
    yield Table("training", ["Workload", "Ours, steps/s", "torch's, steps/s", *RATIOS], rows)


def findings(tables):
    plain, fused = (span(column(tables["training"], title)) for title in RATIOS)
    return [
        f"With torch's Adam, training runs at {plain} times its speed with ours, or at {fused} "
        "with `fused=True`."
    ]
