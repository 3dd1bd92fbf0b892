"""Training speed with priorities, QR-DQN and TD3.

The method is that of the `speed` suite. `dqn_prioritized`, `qr_dqn` and `qr_dqn_large` are its
`dqn` workload with priorities, with 10 quantiles and with 200. `td3` has the sizes of `sac_small`,
and `td3_large` has Stable-Baselines3's defaults: layers of 400 and 300, and a batch of 256.
"""

import sys
import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure, pin_to_one_core
from benchmarks.harness.tables import Ratio, Table, grouped, median, span

TAKES = "10 minutes"
NEEDS = "the `benchmark` extra"
QUICK = {"workloads": ["qr_dqn"], "repeats": 1, "seconds": 0.2}
# Our workload: the contestant and workload that it is held against, and the lowest ratio.
RACES = {
    "dqn_prioritized": ("alf_like", "dqn", 0.6),
    "qr_dqn": ("sb3_contrib", "qr_dqn", 2),
    "qr_dqn_large": ("sb3_contrib", "qr_dqn_large", 2),
    "td3": ("sb3", "td3", 2),
    "td3_large": ("sb3", "td3_large", 2),
}
WITH_SBX = {name: ("sbx", name, 1.2) for name in ("tqc", "droq", "crossq")}
NAMES = {"alf_like": "our `dqn`", "sb3_contrib": "sb3-contrib", "sb3": "SB3", "sbx": "SBX"}


def add_options(parser):
    flags.add_subset(parser, "--workloads", RACES)
    flags.add_repeats(parser)
    flags.add_seconds(parser)


def race(workload, options):
    sides = [("alf_like", workload), (RACES | WITH_SBX)[workload][:2]]
    pythons = {"sbx": flags.python_of("sbx", options)} if sides[1][0] == "sbx" else {}
    with tempfile.TemporaryDirectory() as cache:
        runs = [
            measure(
                "training.speed",
                *side,
                options.seconds,
                cache=cache,
                python=pythons.get(side[0], sys.executable),
            )
            for side in sides * options.repeats
        ]
    return runs[::2], runs[1::2]


def run(options):
    pin_to_one_core()
    rows = []
    for workload in options.workloads:
        (ours, theirs), (rival, _, lowest) = race(workload, options), (RACES | WITH_SBX)[workload]
        ratio, speeds = Ratio(ours, theirs), [f"{median(runs):,.0f}" for runs in (ours, theirs)]
        rows.append([f"`{workload}`", speeds[0], NAMES[rival], speeds[1], ratio, lowest])
        if ratio.value < lowest:
            yield f"{workload}: the ratio is {ratio.value:.2f}, below {lowest}"
        if median(ours, "updates_per_step") < 0.995 * median(theirs, "updates_per_step"):
            yield f"{workload}: it makes fewer updates a step than {rival}"
    header = ["Workload", "Steps/s", "Against", "Its steps/s", "Ratio", "Target"]
    yield Table("training", header, rows)


def findings(tables):
    words = {
        "our `dqn`": "With prioritised replay, DQN runs at {} times its usual speed.",
        "sb3-contrib": "QR-DQN is {} times as fast as sb3-contrib's.",
        "SB3": "TD3 is {} times as fast as SB3's.",
        "SBX": "TQC, DroQ and CrossQ are {} times as fast as SBX's.",
    }
    ratios = grouped(tables["training"], "Against", "Ratio")
    return [words[rival].format(span(cells)) for rival, cells in ratios.items()]
