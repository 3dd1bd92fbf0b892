"""Training speed and start-up beside Stable-Baselines3 (SB3) and SBX.

It counts environment steps a second over the whole loop, in float32 and with our default summaries;
the peers log nothing. The contestants take turns, each in a new process with one thread on one
core. After the same warm-up each is timed for at least 5 seconds, and never while JAX compiles.
alf_like also updates on the reset step between episodes, so it makes up to 5% more updates than the
peers. A race in which it makes fewer, or anybody uses more than one core, counts as a miss.

Start-up runs from the start of the process to the end of the first update. Cold is the one run that
finds the cache of compiled code empty.

The breakdown comes from a separate, instrumented run. Sampling is part of the update's graph, so
replay is only storing and preprocessing, and the loop includes the instruments. The floor is the
bare Gymnasium step plus the dense matrix products of acting and updating, at the best rate that any
back end reaches on square matrices. A step costs more between large updates than by itself.

The targets are 5, 5, 7 and 2.5 times SB3; 2, 2, 2 and 1.05 times SBX; eager code no slower than
SB3; and a warm start within 5 seconds of an eager one.
"""

import sys
import tempfile

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure, pin_to_one_core
from benchmarks.harness.store import cpu_info
from benchmarks.harness.tables import Ratio, Table, column, median, sentences, span
from benchmarks.workloads import WORKLOADS

TAKES = "17 minutes"
NEEDS = "the `benchmark` extra and `make sbx`"
QUICK = {"workloads": ["dqn"], "repeats": 2, "seconds": 0.2}
# (Ours, theirs): the lowest acceptable ratio of median speeds on each workload.
TARGETS = {
    ("alf_like", "sb3"): {"ppo": 5, "dqn": 5, "sac_small": 7, "sac_large": 2.5},
    ("alf_like", "sbx"): {"ppo": 2, "dqn": 2, "sac_small": 2, "sac_large": 1.05},
    ("alf_like_eager", "sb3"): dict.fromkeys(WORKLOADS, 1),
}
MAX_WARM_START_DELAY = 5  # Seconds, beyond an eager start.
AMP_WORKLOAD = "sac_large"  # The only one that is bound by matrix products.
NAMES = {"alf_like": "Compiled", "alf_like_eager": "Eager", "sb3": "SB3", "sbx": "SBX"}


def add_options(parser):
    flags.add_subset(parser, "--workloads", WORKLOADS)
    parser.add_argument("--repeats", type=int, choices=range(2, 21), default=3, metavar="2..20")
    flags.add_seconds(parser)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda: no SBX, floor or targets"
    )
    flags.add_python(parser, "sbx")


def race(workload, cache, options):
    """Each contestant's runs."""
    contestants = ["alf_like", "sb3", "alf_like_eager", *["sbx"] * (options.device == "cpu")]
    contestants += ["alf_like_amp"] * (workload == AMP_WORKLOAD)
    runs = {contestant: [] for contestant in contestants}
    for contestant in contestants * options.repeats:
        python = options.sbx_python if contestant == "sbx" else sys.executable
        arguments = contestant, workload, options.seconds, options.device
        runs[contestant].append(measure("training.speed", *arguments, cache=cache, python=python))
    return runs


def start_ups(runs):
    """Seconds to the first update. Only the first compiled run finds the cache empty."""
    cold, *warm = runs["alf_like"]
    kinds = {"Cold": [cold], "Warm": warm}
    kinds |= {name: runs[c] for c, name in NAMES.items() if c in runs and c != "alf_like"}
    return {kind: median(some, "start_up_seconds") for kind, some in kinds.items()}


def training_table(races):
    def cells(runs):
        speeds = {f"{n}, steps/s": f"{median(runs[c]):,.0f}" for c, n in NAMES.items() if c in runs}
        pairs = [(ours, theirs) for ours, theirs in TARGETS if theirs in runs]
        return speeds | {f"{NAMES[a]} / {NAMES[b]}": Ratio(runs[a], runs[b]) for a, b in pairs}

    columns = list(map(cells, races.values()))
    rows = [[figure, *(each[figure] for each in columns)] for figure in columns[0]]
    return Table("training", ["Figure", *(f"`{workload}`" for workload in races)], rows)


def by_workload(name, cells):
    """`cells` has a dictionary for each workload."""
    header = ["Workload", *next(iter(cells.values()))]
    return Table(
        name, header, [[f"`{workload}`", *row.values()] for workload, row in cells.items()]
    )


def amp_cells(runs):
    has_bfloat16 = "bf16" in " ".join(cpu_info().get(key, "") for key in ("flags", "Features"))
    return {
        "Steps/s": f"{median(runs['alf_like_amp']):,.0f}",
        "To our float32": Ratio(runs["alf_like_amp"], runs["alf_like"]),
        "To SB3's float32": Ratio(runs["alf_like_amp"], runs["sb3"]),
        "The processor has": f"{'' if has_bfloat16 else 'no '}bfloat16 instructions",
    }


def breakdown_cells(spent, work, gigaflops, runs):
    """In microseconds for each environment step."""
    flops = work["update_flops"] * median(runs["alf_like"], "updates_per_step")
    return {part.capitalize(): f"{microseconds:,.1f}" for part, microseconds in spent.items()} | {
        "In all": f"{sum(spent.values()):,.1f}",
        "Floor": f"{work['step_microseconds'] + flops / gigaflops / 1e3:,.1f}",
        "Bare environment": f"{work['step_microseconds']:,.1f}",
        "MFLOP an update": f"{work['update_flops'] / 1e6:,.1f}",
    }


def unfairness(workload, runs):
    theirs = median(runs["sb3"], "updates_per_step")
    for contestant, some in runs.items():
        updates = median(some, "updates_per_step")
        if updates < 0.995 * theirs or (contestant == "sbx" and updates > 1.005 * theirs):
            yield f"{workload}: {contestant} makes {updates:.4f} updates a step, sb3 {theirs:.4f}"
        if (cores := median(some, "cores_used")) > 1.05:
            yield f"{workload}: {contestant} uses {cores:.2f} cores"


def missed_targets(workload, runs):
    for (ours, theirs), lowest in TARGETS.items():
        if (ratio := Ratio(runs[ours], runs[theirs]).value) < lowest[workload]:
            yield f"{workload}: {ours} / {theirs} is {ratio:.2f}, below {lowest[workload]}"
    seconds = start_ups(runs)
    if (delay := seconds["Warm"] - seconds["Eager"]) > MAX_WARM_START_DELAY:
        yield f"{workload}: a warm start takes {delay:.1f} s longer than an eager one"


def run(options):
    on_cpu = options.device == "cpu"  # The instruments would time a GPU's queue, not its work.
    pin_to_one_core()
    if on_cpu:
        flags.python_of("sbx", options)
        floors = measure("floor.floors", options.workloads)
        rates = floors["gigaflops"]
        yield Table("matrix_products", ["Unit", *rates], [["GFLOP/s", *map(round, rates.values())]])
    races, breakdowns = {}, {}
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as cache:
            runs = races[workload] = race(workload, cache, options)
            yield from unfairness(workload, runs)
            if on_cpu:
                yield from missed_targets(workload, runs)
                spent = measure("breakdown.microseconds", workload, options.seconds, cache=cache)
                work = floors["workloads"][workload]
                breakdowns[workload] = breakdown_cells(spent, work, max(rates.values()), runs)
    yield training_table(races)
    seconds = {w: {k: f"{s:.1f}" for k, s in start_ups(runs).items()} for w, runs in races.items()}
    yield by_workload("start_up", seconds)
    if AMP_WORKLOAD in races:
        yield by_workload("bfloat16", {AMP_WORKLOAD: amp_cells(races[AMP_WORKLOAD])})
    if on_cpu:
        yield by_workload("breakdown", breakdowns)


def findings(tables):
    rows = tables.get("start_up")
    if not rows or "SBX" not in rows[0]:
        return []
    cold, warm, eager, sb3, sbx = (span(column(rows, kind)) for kind in list(rows[0])[1:])
    start_up = (
        f"The first update ends {cold} s after the process starts, or {warm} s once the compiled "
        f"code is cached. Eager code takes {eager} s, SB3 {sb3} s and SBX {sbx} s."
    )
    amp = (
        "On this processor, which has {The processor has}, {Workload} with `enable_amp` runs at "
        "{To our float32} times its float32 speed."
    )
    return [start_up, *sentences(tables, bfloat16=amp)]
