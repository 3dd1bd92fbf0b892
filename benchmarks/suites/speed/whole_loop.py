"""Whole trainings beside RLtools and rejax, which compile the environment too.

Each side has one process with one thread on one core, and trains in float32. The two take turns,
seed by seed. We write our default summaries, and the peers log nothing. On the `tensor` rows we use
the environment's twin, RLtools its C++ Pendulum and rejax gymnax. On the `gymnasium` rows both
sides step `gymnasium.make`'s environment. `peers/rltools_loop.py` and `peers/rejax_loop.py` list
what differs between the algorithms. RLtools multiplies with MKL, which was the fastest of its
choices on an AMD Zen 3 too. Its first run compiles for some minutes, into a cache of its own.

The clock runs from the first environment step to the end of the last update, warm-up included.
Imports, building the agent and compiling come before it. The peers compile everything ahead. We
trace and compile some graphs when they are first needed, and the clock stands still for that, but
not for their first run or for the guard's checks. It also stands still for our final checkpoint,
since the peers save nothing. Nobody evaluates during training. alf_like also spends a row of its
unroll on each reset, so for the same steps it makes a few more updates. Fewer count as a miss.

The return is the mean over the seeds, with its standard error, of the same 20 greedy episodes of
Gymnasium's environment. Ours is a miss if it is lower by over twice the difference's standard
error. Tune on seeds 0 to 9, and leave those from 100 on for the published figures.

The floor is the time of the dense matrix products of acting and updating, at the best rate that any
back end reaches on square matrices. On the `gymnasium` rows it includes the bare environment steps.

The ratio is the peer's seconds over ours. The targets are 1 for `pendulum_ppo`, 1.2 for
`pendulum_sac` and 2 for `cart_pole_ppo`, and 1 on Gymnasium.
"""

import math
import statistics

from benchmarks.harness import options as flags
from benchmarks.harness.processes import in_turns, measure, pin_to_one_core, program
from benchmarks.harness.tables import Ratio, Table, column, median
from benchmarks.workloads.whole_loop import TRAININGS

TAKES = "5 minutes"
NEEDS = "`make rltools rejax`"
QUICK = {"workloads": ["pendulum_ppo"], "backends": ["tensor"], "seeds": [0]}
# (Workload, backend): the lowest acceptable ratio.
TARGETS = {
    ("pendulum_ppo", "tensor"): 1,
    ("pendulum_sac", "tensor"): 1.2,
    ("cart_pole_ppo", "tensor"): 2,
    ("pendulum_ppo", "gymnasium"): 1,
    ("pendulum_sac", "gymnasium"): 1,
}
SEEDS = list(range(100, 105))
NAMES = {"rltools": "RLtools", "rejax": "rejax"}
ENVIRONMENTS = {"tensor": "Compiled", "gymnasium": "Gymnasium"}
HEADER = ["Workload", "Environment", "Peer", "Its seconds", "Ours", "Floor", "Times as fast"]
HEADER += ["Its return", "Our return"]


def add_options(parser):
    flags.add_subset(parser, "--workloads", TRAININGS)
    flags.add_subset(parser, "--backends", ENVIRONMENTS)
    flags.add_seeds(parser)
    flags.add_bindings(parser)
    flags.add_clock(parser)
    parser.add_argument(
        "--rltools_products",
        choices=["mkl", "blas", "loops"],
        default="mkl",
        help="how RLtools multiplies: with MKL, the system's BLAS or its own loops",
    )
    for peer in NAMES:
        flags.add_python(parser, peer)


def race(name, backend, options):
    """Our runs and the peer's."""
    peer, seeds = TRAININGS[name].peer, options.seeds or SEEDS
    arguments = (backend, seeds, options.rltools_products) if peer == "rltools" else (seeds,)
    python = flags.python_of(peer, options)
    calls = {
        "ours": program("compiled.whole_loop.ours", name, backend, seeds, options.gin_param),
        peer: program(f"compiled.whole_loop.{peer}", name, *arguments, python=python),
    }
    return in_turns(calls, len(seeds)).values()


def mean_return(runs):
    """With its standard error, which one seed does not give."""
    returns = column(runs, "final_return")
    deviation = statistics.stdev(returns) if len(returns) > 1 else math.nan
    return statistics.fmean(returns), deviation / math.sqrt(len(returns))


def misses(name, backend, ours, theirs, clock):
    training, target = TRAININGS[name], TARGETS[name, backend]
    if (ratio := Ratio(theirs, ours, clock).value) < target:
        yield f"the ratio is {ratio:.2f}, below {target}"
    (our_return, our_error), (their_return, their_error) = mean_return(ours), mean_return(theirs)
    if their_return - our_return > 2 * math.hypot(our_error, their_error):
        yield f"our return is {our_return:.0f}, and the peer's {their_return:.0f}"
    for work in ("env_steps", "updates"):
        if (done := min(column(ours, work))) < getattr(training, work):
            yield f"we make {done:,} {work}, and the peer {getattr(training, work):,}"
    if any(each["cpu_seconds"] > 1.05 * each["seconds"] for each in ours + theirs):
        yield "a contestant uses more than one core"


def run(options):
    pairs = [(n, b) for n, b in TARGETS if n in options.workloads and b in options.backends]
    names = sorted({name for name, _ in pairs})
    for name in names:
        flags.python_of(TRAININGS[name].peer, options)
    pin_to_one_core()
    floors, rows, more_updates = measure("floor.whole_loops", names), [], []
    for name, backend in pairs:
        training, least = TRAININGS[name], floors["seconds"][name]
        ours, theirs = race(name, backend, options)
        for miss in misses(name, backend, ours, theirs, options.clock):
            yield f"{name}, {backend}: {miss}"
        floor = least["products"] + least["steps"] * (backend == "gymnasium")
        seconds = median(theirs, options.clock), median(ours, options.clock), floor
        rows.append(
            [f"`{name}`", ENVIRONMENTS[backend], NAMES[training.peer]]
            + [*(f"{each:.2f}" for each in seconds), Ratio(theirs, ours, options.clock)]
            + ["{:.0f} ± {:.0f}".format(*mean_return(runs)) for runs in (theirs, ours)]
        )
        more_updates.append(median(ours, "updates") / training.updates - 1)
    if rows:
        yield Table("races", HEADER, rows)
        cells = [f"{floors['gigaflops']:.0f}", f"{max(more_updates):.1%}"]
        yield Table("work", ["GFLOP/s", "More updates"], [cells])


def findings(tables):
    return [
        f"The floor has matrix products at {row['GFLOP/s']} GFLOP/s. alf_like makes up to "
        f"{row['More updates']} more updates than the peer."
        for row in tables.get("work", [])
    ]
