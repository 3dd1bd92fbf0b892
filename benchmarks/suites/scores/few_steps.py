"""TQC, DroQ and CrossQ beside SAC, after 3,000 steps of Pendulum.

Each is its example, but for the budget, of which the first 500 steps are random. The scores are
measured as on the scoreboard, on ten seeds. One beats another if its mean is higher by more than
two standard errors of their difference.
"""

import math
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness.processes import bindings_of
from benchmarks.harness.tables import Table
from benchmarks.suites.scores import scoreboard
from benchmarks.workloads.scoreboard import Entry

TAKES = "4 minutes"
NEEDS = "nothing more"
QUICK = {"num_seeds": 2, "first_seed": 0}
METHODS = "SAC", "TQC", "DroQ", "CrossQ"


def add_options(parser):
    parser.add_argument("--first_seed", type=int, default=scoreboard.FIRST_FRESH_SEED)
    parser.add_argument("--num_seeds", type=int, default=10)
    parser.set_defaults(
        jobs=1, gin_param=bindings_of({"num_env_steps": 3000, "initial_collect_steps": 500})
    )


def run(options):
    rows, results = [], {}
    for method in METHODS:
        entry = Entry(f"{method.lower()}_pendulum", -180, options.num_seeds)
        with tempfile.TemporaryDirectory() as folder:
            scores = entry.scores(scoreboard.measure(entry, options, Path(folder)))
        mean, error = statistics.mean(scores), statistics.stdev(scores) / math.sqrt(len(scores))
        sac, sac_error = results.setdefault("SAC", (mean, error))
        is_apart = abs(mean - sac) > 2 * math.hypot(error, sac_error)
        verdict = ("better" if mean > sac else "worse") if is_apart else "no clear difference"
        rows.append([method, f"{mean:,.0f} ± {error:,.0f}", verdict * (method != "SAC")])
    yield Table("returns", ["Method", "Return, with its standard error", "Against SAC"], rows)
